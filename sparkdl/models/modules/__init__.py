"""A plain torch module and a loss, over columns of numbers. This is TorchEstimator's task."""
