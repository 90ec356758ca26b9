"""Lets one thread end the Spark jobs of another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from sparkdl.spark.jobs import TaggedJobs

_POLL_S = 0.25


@contextmanager
def jobs_cancelled_by(cancel: threading.Event, session: SparkSession) -> Iterator[None]:
    """Once `cancel` is set, every Spark job that the block has started or starts is cancelled."""
    jobs = TaggedJobs.of(session)
    ended = threading.Event()

    def watch() -> None:
        # Spark cancels only the jobs that are running, so it is asked until the block has ended.
        while not ended.wait(_POLL_S):
            if cancel.is_set():
                jobs.cancel()

    watcher = threading.Thread(target=watch, name="sparkdl-cancel", daemon=True)
    with jobs.tagging():
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
