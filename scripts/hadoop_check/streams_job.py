"""A Spark application that fits on Shards. Its arguments are triples: FORMAT TRAIN VALIDATION."""

import sys

import torch
from pyspark.sql import SparkSession
from torch import nn

from sparkdl import Shards
from sparkdl.ml import ImageClassifier


def fitted_weights(format, training, validation):
    torch.manual_seed(0)
    classifier = ImageClassifier(
        model=nn.Sequential(nn.Flatten(), nn.Linear(3 * 28 * 28, 10)),
        imageSize=28,
        labelCol="label" if format == "parquet" else "cls",
        epochs=3,
        learningRate=0.002,
        clusterSize=2,
        seed=0,
        timeout=900,
    )
    model = classifier.fit(Shards(training, format, validation=validation, cacheSize="1m"))
    accuracy = model.history[-1]["validation"]["accuracy"][0]
    assert accuracy > 0.6, f"the accuracy is only {accuracy}"
    print(f"Checked {format} in {training}, with an accuracy of {accuracy:.3f}.", flush=True)
    return nn.utils.parameters_to_vector(model.module.parameters())


if __name__ == "__main__":
    first_weights = {}
    with SparkSession.builder.getOrCreate():
        for start in range(1, len(sys.argv), 3):
            format, *paths = sys.argv[start : start + 3]
            weights = fitted_weights(format, *paths)
            first = first_weights.setdefault(format, weights)
            assert torch.equal(weights, first), "the weights depend on the file system"
