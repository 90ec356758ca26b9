"""Builds Caffe nets from Python calls, as pycaffe's `NetSpec` does. It needs no torch."""
