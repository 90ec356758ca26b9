"""Works out the Params classWeight and weightCol, from a fit's one evaluation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.arrays import Array
from sparkdl.config.training import at_least_zero
from sparkdl.data.labels import class_key, format_label
from sparkdl.errors import SettingError, SparkdlError, suggest_or_list
from sparkdl.ml.label_columns import lists_classes
from sparkdl.models.targets.labels import CLASSIFICATION, LABEL, WEIGHT, Targets
from sparkdl.spark.compat import to_arrow
from sparkdl.spark.failures import explained

BALANCED = "balanced"


def class_weight_choice(value: Any) -> str | dict[str, float]:
    """Checks a value of the Param classWeight. The keys become text, as JSON would make them."""
    if isinstance(value, Mapping):
        return {class_key(format_label(key)): at_least_zero(each) for key, each in value.items()}
    if not (isinstance(value, str) and value == BALANCED):
        raise SettingError(f'must be "{BALANCED}", or a dict of labels and weights, not {value!r}.')
    return BALANCED


def find_class_weights(
    choice: str | Mapping[str, float], targets: Targets, training: DataFrame
) -> tuple[float, ...]:
    if not isinstance(choice, str):
        for name in choice:
            if name not in targets.shown_names:
                hint = suggest_or_list(name, targets.shown_names)
                raise SettingError(f'classWeight has "{name}", which is not a class.{hint}')
        return tuple(choice.get(name, 1.0) for name in targets.shown_names)
    totals = _class_totals(training, targets)
    is_present = totals > 0
    weights = np.ones(targets.count)
    if targets.kind == CLASSIFICATION:
        weights[is_present] = totals.sum() / (is_present.sum() * totals[is_present])
    else:
        # A class's positives together weigh as much as its negatives, if it has both.
        negatives = _total_weight(training)[0] - totals
        has_both = is_present & (negatives > 1e-6 * totals)
        weights[has_both] = negatives[has_both] / totals[has_both]
    return tuple(map(_rounded, weights))


def find_mean_weight(
    rows: DataFrame, targets: Targets, class_weights: tuple[float, ...], side: str
) -> float:
    """`side` says which rows they are: "training" or "validation"."""
    total, count = _total_weight(rows)
    if class_weights and targets.kind == CLASSIFICATION:
        total = float(_class_totals(rows, targets) @ np.array(class_weights))
    if not total:
        raise SparkdlError(
            f"no {side} row has a label and a weight above 0. Check weightCol and classWeight."
        )
    return _rounded(total / count)


def _usable(rows: DataFrame) -> DataFrame:
    """The labels and the weights, without the rows that are bad for either."""
    weight = F.col(WEIGHT) if WEIGHT in rows.columns else F.lit(1.0)
    is_usable = (weight >= 0) & (weight < float("inf")) & F.col(LABEL).isNotNull()
    if isinstance(rows.schema[LABEL].dataType, T.FloatType | T.DoubleType):
        is_usable &= ~F.isnan(LABEL)
    return rows.where(is_usable).select(LABEL, weight.alias(WEIGHT))


def _total_weight(rows: DataFrame) -> tuple[float, int]:
    """The sum of the weights, and the number of rows."""
    with explained("read the weights"):
        ((total, count),) = _usable(rows).agg(F.sum(WEIGHT), F.count(WEIGHT)).collect()
    return total or 0.0, count


def _class_totals(rows: DataFrame, targets: Targets) -> Array:
    """The summed weight of each class's rows."""
    usable = _usable(rows)
    weight: Column = F.col(WEIGHT)
    if targets.kind == CLASSIFICATION:
        classes = usable
    elif lists_classes(usable):
        classes = usable.select(F.explode(F.array_distinct(LABEL)).alias(LABEL), WEIGHT)
    else:
        flags = usable.where(F.size(LABEL) == targets.count)
        classes = flags.select(F.posexplode(LABEL).alias(LABEL, "flag"), WEIGHT)
        weight = weight * F.nanvl(F.col("flag").cast("double"), F.lit(0.0))
    # A blank label is a missing one.
    has_class = F.col(LABEL).cast("string").rlike(r"(?U)\S")
    with explained("read the labels"):
        sums = to_arrow(classes.where(has_class).groupBy(LABEL).agg(F.sum(weight).alias(WEIGHT)))
    labels: pa.Array = sums.column(LABEL).combine_chunks()
    return np.bincount(
        targets.class_numbers(labels), sums.column(WEIGHT).fill_null(0).to_numpy(), targets.count
    )


def _rounded(value: float) -> float:
    """The last digits of a sum depend on the order in which Spark has added it up."""
    return float(f"{value:.9g}")
