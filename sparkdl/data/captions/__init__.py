"""Captions as LRCN nets read them: COCO's files, words and their ids."""
