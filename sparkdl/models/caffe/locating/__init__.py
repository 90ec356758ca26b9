"""Turns a net's output into boxes or masks, in the pixels of each image."""
