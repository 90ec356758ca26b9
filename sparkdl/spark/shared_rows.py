"""One evaluation of a whole DataFrame, which several fits share."""

import hashlib
import operator
import threading

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkdl.spark.hash_order import exact_sum, with_hash
from sparkdl.spark.stored import StoredRows


class SharedRows:
    """Making one evaluates the DataFrame. Its rows stay on the executors' disks until `close`."""

    def __init__(self, frame: DataFrame) -> None:
        self._stored = StoredRows(frame, "the DataFrame", _digest)
        self._lock = threading.Lock()
        #: The same for the same columns and rows, whatever the order of either.
        self.digest = self._stored.summary

    def frame(self) -> DataFrame:
        """Any thread may call this. It fails if rows were lost and cannot be had again."""
        with self._lock:
            return self._stored.frame(operator.eq)

    def close(self) -> None:
        self._stored.close()


def _digest(rows: DataFrame) -> str:
    # The user's names may have dots and repeats, so the columns are numbered.
    numbered = {f"c{index}": field for index, field in enumerate(rows.schema)}
    in_order = sorted(numbered, key=lambda key: numbered[key].name)
    hashed = with_hash(rows.toDF(*numbered), in_order)
    (totals,) = hashed.agg(F.count("*"), exact_sum(F.col("hash"))).collect()
    columns = [numbered[key].simpleString() for key in in_order]
    return hashlib.sha256(repr((columns, tuple(totals))).encode()).hexdigest()
