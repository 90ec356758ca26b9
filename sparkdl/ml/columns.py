"""What the stages find out about a DataFrame on the driver."""

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.data.streams.source import Shards
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.spark.compat import refuse_old_connect
from sparkdl.spark.connect import require_connect_fit
from sparkdl.spark.fields import require_column


def require_frame(frame: object, verb: str) -> None:
    refuse_old_connect(frame)
    if isinstance(frame, Shards):
        raise SparkdlError(
            f"{verb} takes a Spark DataFrame here, and Shards are only for an estimator's own fit. "
            "Have Spark read the files, as with spark.read.parquet."
        )
    if not isinstance(frame, DataFrame):
        raise SparkdlError(f"{verb} takes a Spark DataFrame, not a {type(frame)}.")


def require_fittable(frame: DataFrame) -> None:
    require_frame(frame, "fit")
    require_connect_fit(frame.sparkSession)
    if frame.isStreaming:
        raise SparkdlError("a streaming DataFrame has no end, so it cannot be fitted on.")


def has_column(schema: T.StructType, name: str) -> bool:
    """Whether `require_column` finds it."""
    try:
        require_column(schema, name)
    except SparkdlError:
        return False
    return True


def warn_of_taken_output(frame: DataFrame, name: str, param: str) -> None:
    """Before a fit. It is no error, since the model may be meant for another DataFrame."""
    if name and name.lower() in map(str.lower, frame.columns):
        log.warning(
            'the data has a column "%s", so the fitted model cannot transform it. Drop that '
            "column, or set %s on the model.",
            name,
            param,
        )
