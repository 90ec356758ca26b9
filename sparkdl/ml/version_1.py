"""Keeps importable the names that stages of format version 1 were saved with."""

import sys

from sparkdl.ml import estimator


def register_old_names() -> None:
    """Spark loads a pipeline's stage by the module that its metadata names."""
    sys.modules["sparkdl.ml.general"] = estimator
