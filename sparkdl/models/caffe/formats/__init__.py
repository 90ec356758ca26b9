"""Reads and writes Caffe's files, without torch."""
