"""What differs between the versions of Spark, behind functions that work on all of them."""

import re
from contextlib import suppress
from typing import Any

import pyspark
from py4j.protocol import Py4JError
from pyspark import StorageLevel
from pyspark.sql import DataFrame

IS_SPARK_3 = pyspark.__version__.startswith("3.")


def local_checkpoint(frame: DataFrame, level: StorageLevel) -> DataFrame:
    """Evaluates the frame now, and returns its rows as the executors have stored them."""
    if not IS_SPARK_3:
        return frame.localCheckpoint(eager=True, storageLevel=level)
    # Spark 3.5 takes no level here, but lets one be set until the rows are computed.
    stored = frame.localCheckpoint(eager=False)
    context: Any = frame.sparkSession.sparkContext
    rdd = stored._jdf.queryExecution().logical().rdd()
    rdd.persist(context._getJavaStorageLevel(level))
    # A job on the RDD itself would run without the session's SQL settings.
    stored.count()
    rdd.doCheckpoint()
    return stored


def is_cancellation(java_exception: Any) -> bool:
    """Whether the exception says that a job was cancelled."""
    if IS_SPARK_3:
        # Spark 3.5 gives this error no condition.
        return re.match(r"Job \d+ cancelled", str(java_exception.getMessage())) is not None
    # Only Spark's own exceptions have a condition.
    with suppress(Py4JError):
        return bool(java_exception.getCondition() == "SPARK_JOB_CANCELLED")
    return False
