"""Checkpoints: taken on a trainer, and kept by the process that the user started."""
