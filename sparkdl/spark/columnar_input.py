"""Keeps Spark from collecting a whole partition's files on its heap after a Python function.

If a function's rows come straight from parquet or ORC, Spark 4.3 gathers its results into batches
of 10,000 rows. Those hold the input columns too, and have no limit on their bytes.
"""

from pyspark.sql import SparkSession

from sparkdl.logs import log

_COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"


def pass_rows_singly(session: SparkSession) -> None:
    """The setting has to be the session's, since Spark reads it when the user's query runs.

    A value that the user has set is kept, and a Spark that lacks the setting needs none.
    """
    is_set = session.conf.get(_COLUMNAR_INPUT, None) is not None
    if not is_set and session.conf.isModifiable(_COLUMNAR_INPUT):
        session.conf.set(_COLUMNAR_INPUT, "false")
        log.info("Set %s to false, so that large files do not fill the heap.", _COLUMNAR_INPUT)
