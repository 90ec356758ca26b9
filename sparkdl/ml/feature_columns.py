"""The output column of a featurizer."""

from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column

from sparkdl.config.settings import choice
from sparkdl.ml.params import Stage, param


class AddsFeatures(Stage):
    outputCol = param("outputCol", "The features.", default="features")
    outputType = param(
        "outputType",
        "vector, for MLlib, or array, for array<float>.",
        choice("vector", "array"),
        "vector",
    )

    def _feature_column(self, features: Column, width: int) -> tuple[str, Column]:
        """Its name and its values, from an array of `width` floats."""
        if self._get("outputType") == "vector":
            # With the size known, VectorAssembler takes the column on a stream too.
            metadata = {"ml_attr": {"num_attrs": width}}
            features = array_to_vector(features).alias("", metadata=metadata)
        return self._get("outputCol"), features
