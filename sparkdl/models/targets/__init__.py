"""What a classifier or a regressor learns, whatever it reads: labels, losses and metrics."""
