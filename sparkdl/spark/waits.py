"""Tells the user what Spark is waited for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

from sparkdl.errors import format_count
from sparkdl.logs import is_hushed
from sparkdl.report.waiting import Reminder
from sparkdl.spark.jobs import TaggedJobs
from sparkdl.spark.session import close_gateway_connection
from sparkdl.spark.turns import ANOTHER_FIT, Turns

_POLL_S = 1


def describe_wait(doing: str, jobs: TaggedJobs, another_fit_is_busy: bool) -> str:
    """`doing` completes the sentence "Waiting for Spark to ..."."""
    counts = jobs.counts()
    if counts.running:
        cause = (
            f"{counts.done:,} of {format_count(counts.total, 'task')} done, "
            f"{counts.running:,} running"
        )
    elif another_fit_is_busy:
        cause = ANOTHER_FIT
    elif jobs.lacks_executors():
        cause = "no executor has started yet"
    elif jobs.others_are_running():
        cause = "other jobs have the task slots"
    elif jobs.may_have_other_clients():
        cause = (
            "none of its tasks is running yet. Other clients may have the task slots, and a "
            "killed one keeps them until its timeout has passed"
        )
    else:
        cause = "none of its tasks is running yet"
    return f"Waiting for Spark to {doing}: {cause}."


@contextmanager
def announced(session: SparkSession, doing: str) -> Iterator[None]:
    """If the block's Spark jobs take long, the user is told how far they are, or what they lack."""
    jobs = TaggedJobs.of(session)
    turns = Turns.of(session)
    waiter = threading.get_ident()
    ended = threading.Event()

    def watch() -> None:
        reminder = Reminder()
        # If Spark has gone, the block's own error says so.
        with suppress(Exception):
            while not ended.wait(_POLL_S):
                reminder.tell(
                    lambda: describe_wait(doing, jobs, bool(turns.busy_others() - {waiter}))
                )
        close_gateway_connection(session)

    if not is_hushed():
        threading.Thread(target=watch, name="sparkdl-waits", daemon=True).start()
    try:
        with jobs.tagging():
            yield
    finally:
        ended.set()
