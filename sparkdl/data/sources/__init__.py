"""The kinds of Dataset."""
