"""Checkpoints of a task: their content, and their way to storage and back."""
