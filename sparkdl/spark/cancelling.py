"""Lets one thread end the Spark jobs of another."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark import SparkContext

_POLL_S = 0.25


@contextmanager
def jobs_cancelled_by(cancel: threading.Event, context: SparkContext) -> Iterator[None]:
    """Once `cancel` is set, every Spark job that the block has started or starts is cancelled."""
    tag = f"sparkdl-{uuid.uuid4()}"
    ended = threading.Event()

    def watch() -> None:
        # Spark cancels only the jobs that are running, so it is asked until the block has ended.
        while not ended.wait(_POLL_S):
            if cancel.is_set():
                with suppress(Exception):  # If the JVM has gone, so have its jobs.
                    context.cancelJobsWithTag(tag)

    context.addJobTag(tag)
    watcher = threading.Thread(target=watch, name="sparkdl-cancel", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        with suppress(Exception):  # If the JVM has gone, an earlier error matters more.
            context.removeJobTag(tag)
