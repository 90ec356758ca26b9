"""The storage through which a Config's paths are reached."""

from sparkdl.config import Config, spark_of
from sparkdl.storage.files import Storage


def storage_of_config(conf: Config) -> Storage:
    """Returns Spark's file systems if the Config was given Spark, and else the local disk."""
    spark = spark_of(conf)
    if spark is None:
        return Storage()
    # This imports pyspark, which a Config without Spark must not need.
    from sparkdl.spark.connect import storage_of

    return storage_of(spark)
