"""Image models as tasks: torch modules, models from a hub, and Caffe nets."""
