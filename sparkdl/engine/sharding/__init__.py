"""Splits a model's weights, gradients and optimizer state over the trainers."""
