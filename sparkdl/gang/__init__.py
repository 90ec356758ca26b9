"""Starts a program on several slots, watches it, and starts it again. It needs no Spark."""
