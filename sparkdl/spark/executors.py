"""What the executors have: their packages, and which of the driver's files."""

import os
import socket
import threading
import weakref
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from pyspark import SparkContext

from sparkdl.engine.versions import INSTALL_ADVICE, check_torch
from sparkdl.errors import SparkdlError, format_names
from sparkdl.spark import survey
from sparkdl.spark.session import is_local, prepare_workers, scala_context, session_of, task_slots
from sparkdl.spark.settings import SparkSettings
from sparkdl.spark.stages import run_within

DEFAULT_TIMEOUT_S = 300


class _Survey(NamedTuple):
    executors: str
    #: The path and the size of each file that was asked about.
    files: tuple[tuple[str, int], ...]


#: For each application, what the executors have answered to each survey so far.
_answers: "weakref.WeakKeyDictionary[SparkContext, dict[_Survey, list[survey.Report]]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


def check_executors(context: SparkContext, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
    """Raises if an executor lacks a package. The same executors are asked only once."""
    _survey(context, (), timeout_s)


def missing_files(context: SparkContext, paths: Iterable[str]) -> set[str]:
    """Those of `paths` that some executor is known to lack."""
    return {path for each in _survey(context, paths, DEFAULT_TIMEOUT_S) for path in each.unseen}


def unseen_files(
    context: SparkContext, paths: Iterable[str], timeout_s: float = DEFAULT_TIMEOUT_S
) -> set[str]:
    """Those of `paths` that an executor may lack. Raises if an executor lacks a package."""
    paths = set(paths)
    reports = _survey(context, sorted(paths), timeout_s)
    only_here = all(each.host == socket.gethostname() for each in reports)
    if only_here and SparkSettings.of(session_of(context)).is_dynamic:
        # Executors on the driver's own host tell nothing of those that Spark may start later.
        return paths
    return {path for each in reports for path in each.unseen}


def _survey(context: SparkContext, paths: Iterable[str], timeout_s: float) -> list[survey.Report]:
    if is_local(context):
        return []
    prepare_workers(context)
    sizes = {path: os.path.getsize(path) for path in paths}
    asked = _Survey(scala_context(context).getExecutorIds().toString(), tuple(sizes.items()))
    with _lock:
        known = _answers.setdefault(context, {})
        if asked not in known:
            count = max(1, task_slots(context))
            job = context.parallelize(range(count), count).map(partial(survey.report, sizes))
            reports = run_within(session_of(context), timeout_s, "check the executors", job.collect)
            _check_packages(reports)
            known[asked] = reports
            known[asked._replace(files=())] = [each._replace(unseen=[]) for each in reports]
        return known[asked]


def _check_packages(reports: list[survey.Report]) -> None:
    for each in reports:
        if each.missing:
            raise SparkdlError(
                f"{each.python} on {each.host} lacks {format_names(each.missing)}, which the "
                f"driver has. {INSTALL_ADVICE}"
            )
    check_torch({f"{each.host} ({each.python})": each.torch for each in reports if each.torch})
