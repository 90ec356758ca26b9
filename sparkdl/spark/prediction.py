"""The answers of `sparkdl predict`, as a DataFrame."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl.data.labels import Classes
from sparkdl.models.caffe.locating.locator import Row
from sparkdl.models.caffe.prediction import best_classes
from sparkdl.spark.inference import Inference
from sparkdl.spark.outputs import in_small_partitions

_SPARK_SCHEMA = "path string, classes array<string>, scores array<float>"
_ARROW_SCHEMA = pa.schema(
    {"path": pa.string(), "classes": pa.list_(pa.string()), "scores": pa.list_(pa.float32())}
)


def predictions(inference: Inference, count: int) -> DataFrame:
    """Returns each image's path, its `count` best classes, and their scores."""
    rank = partial(_ranked, count, inference.job.net_with_inputs.classes)
    return inference.features(then=(rank, _SPARK_SCHEMA))


def located_rows(frame: DataFrame, with_masks: bool) -> Iterator[Row]:
    """Brings the rows of `Inference.located` to the driver. With masks, their order is lost."""
    if with_masks:
        return (row.asDict() for row in in_small_partitions(frame).toLocalIterator())
    return (row.asDict() for row in frame.drop("mask").collect())


def _ranked(count: int, classes: Classes, features: Iterable[Any]) -> Iterator[Any]:
    for batch in features:
        scores = batch.column(1).flatten().to_numpy().reshape(len(batch), -1)
        best, values = zip(*best_classes(scores, count, classes), strict=True)
        names = [[classes[each] if classes else str(each) for each in row] for row in best]
        yield pa.record_batch([batch.column(0), names, list(values)], schema=_ARROW_SCHEMA)
