"""Runs a user's own script on a gang, as `sparkdl.launch` does. It needs no Spark."""
