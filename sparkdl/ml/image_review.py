"""Finds a fitted classifier's confusions and its worst mistakes, for the report."""

from collections import Counter

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.arrays import Shape
from sparkdl.data.records import Encoded
from sparkdl.engine.bundle import TaskBundle
from sparkdl.ml.params import Stage
from sparkdl.ml.udf import apply_task
from sparkdl.models.vision.batches import ID, IMAGE, image_records
from sparkdl.models.vision.tasks import ImageGuesses
from sparkdl.report.run_report import MOST_MISTAKES, Mistake, Review
from sparkdl.report.thumbnails import thumbnail
from sparkdl.spark.failures import explained

_GUESSES = (
    T.StructType()
    .add("actual", T.LongType())
    .add("guess", T.LongType())
    .add("confidence", T.FloatType())
)


def review_classifier(stage: Stage, task: ImageGuesses, rows: DataFrame) -> Review:
    """`rows` are those that validate, with the columns that the task reads."""
    columns = {name: name for name in rows.columns}
    applied = apply_task(stage, rows, TaskBundle(task), columns, _GUESSES)
    actual, guess, confidence = map(applied.column, _GUESSES.names)
    guesses = applied.frame.select(
        (F.col(ID) if ID in rows.columns else F.lit("")).alias(ID),
        actual.alias("actual"),
        guess.alias("guess"),
        confidence.alias("confidence"),
        # Only the images of mistakes are needed again.
        F.when(actual != guess, F.col(IMAGE)).alias(IMAGE),
    )
    # A bad row that is kept has no guess. The rest are stored, so that the model runs once.
    guesses = guesses.where(F.col("guess").isNotNull()).persist()
    try:
        with explained("review the validation rows"):
            counts = guesses.groupBy("actual", "guess").count().collect()
            wrong = guesses.where(F.col("actual") != F.col("guess"))
            worst = wrong.orderBy(F.desc("confidence"), ID).limit(MOST_MISTAKES).toArrow()
    finally:
        guesses.unpersist()
    confusion = Counter({(actual, guess): count for actual, guess, count in counts})
    return Review(confusion, _mistakes(worst, task.backbone.preprocessing.spec().record_shape))


def _mistakes(worst: pa.Table, shape: Shape) -> list[Mistake]:
    if not len(worst):
        return []
    images = image_records(worst.column(IMAGE).combine_chunks(), shape)
    mistakes = []
    for index, row in enumerate(worst.drop_columns(IMAGE).to_pylist()):
        image = images.value(0, index)
        mistake = Mistake(
            confidence=row["confidence"],
            id=row[ID] or "",
            label=row["actual"],
            guess=row["guess"],
            picture=thumbnail(image.data if isinstance(image, Encoded) else image),
        )
        mistakes.append(mistake)
    return mistakes
