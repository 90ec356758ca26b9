"""Builds a model that is too large for one process's memory."""
