"""Finds a fitted classifier's confusions and its worst mistakes, for the report."""

from collections import Counter
from collections.abc import Callable

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.task import Task
from sparkdl.ml.params import Stage
from sparkdl.ml.udf import apply_task
from sparkdl.report.run_report import MOST_MISTAKES, Mistake, Review
from sparkdl.spark.compat import to_arrow
from sparkdl.spark.failures import explained

#: What `targets.objective.guesses` gives.
_GUESSES = (
    T.StructType()
    .add("actual", T.LongType())
    .add("guess", T.LongType())
    .add("confidence", T.FloatType())
)


def review_classifier(
    stage: Stage,
    task: Task,
    rows: DataFrame,
    caption: Column,
    images: tuple[Column, Callable[[pa.Array], list[str]]] | None = None,
) -> Review:
    """`rows` are those that validate, with the columns that the task reads.

    `caption` is the text below a mistake. `images` is their column, and what draws them.
    """
    image, draw = images or (F.lit(""), pa.Array.to_pylist)
    columns = {name: name for name in rows.columns}
    applied = apply_task(stage, rows, TaskBundle(task), columns, _GUESSES)
    actual, guess, confidence = map(applied.column, _GUESSES.names)
    guesses = applied.frame.select(
        caption.alias("caption"),
        actual.alias("actual"),
        guess.alias("guess"),
        confidence.alias("confidence"),
        # Only the images of mistakes are needed again.
        F.when(actual != guess, image).alias("image"),
    )
    # A bad row that is kept has no guess. The rest are stored, so that the model runs once.
    guesses = guesses.where(F.col("guess").isNotNull()).persist()
    try:
        with explained("review the validation rows"):
            counts = guesses.groupBy("actual", "guess").count().collect()
            wrong = guesses.where(F.col("actual") != F.col("guess"))
            worst = to_arrow(wrong.orderBy(F.desc("confidence"), "caption").limit(MOST_MISTAKES))
    finally:
        guesses.unpersist()
    confusion = Counter({(actual, guess): count for actual, guess, count in counts})
    return Review(confusion, _mistakes(worst, draw) if len(worst) else [])


def _mistakes(worst: pa.Table, draw: Callable[[pa.Array], list[str]]) -> list[Mistake]:
    pictures = draw(worst.column("image").combine_chunks())
    # Spark's strings may hold bytes that are not UTF-8.
    captions = worst.column("caption").cast(pa.binary()).fill_null(b"").to_pylist()
    rows = worst.select(_GUESSES.names).to_pylist()
    return [
        Mistake(
            confidence=row["confidence"],
            id=caption.decode(errors="replace"),
            label=row["actual"],
            guess=row["guess"],
            picture=picture,
        )
        for row, caption, picture in zip(rows, captions, pictures, strict=True)
    ]
