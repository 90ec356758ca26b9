"""Turns the records of a net's data layers into batches."""
