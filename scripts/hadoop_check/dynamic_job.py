"""A Spark application that runs the command's job, and has no executor before it or after it."""

import sys
import time

from pyspark.sql import SparkSession

from sparkdl import Config
from sparkdl.cli.job import run_job


def count_executors(spark):
    # Spark lists the driver among them.
    return len(spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) - 1


if __name__ == "__main__":
    with SparkSession.builder.getOrCreate() as session:
        assert count_executors(session) == 0, "the application has started with executors"
        run_job(session, Config(session, sys.argv[1:]))
        deadline = time.monotonic() + 120
        while count_executors(session):
            assert time.monotonic() < deadline, "the executors have not been given back"
            time.sleep(1)
