"""The kinds of task that sparkdl brings."""
