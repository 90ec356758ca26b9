"""What the executors have: their packages, and which of the driver's files."""

import os
import threading
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from pyspark import SparkContext

from sparkdl.engine.versions import INSTALL_ADVICE, check_torch
from sparkdl.errors import SparkdlError, format_names
from sparkdl.spark import survey
from sparkdl.spark.session import is_local, prepare_workers, task_slots
from sparkdl.spark.stages import run_within

DEFAULT_TIMEOUT_S = 300


class _Survey(NamedTuple):
    executors: str
    #: The path and the size of each file that was asked about.
    files: tuple[tuple[str, int], ...]


#: For each application, the files that each survey so far has found some executor to lack.
_unseen: "weakref.WeakKeyDictionary[SparkContext, dict[_Survey, set[str]]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


def check_executors(context: SparkContext, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
    """Raises if an executor lacks a package. The same executors are asked only once."""
    unseen_files(context, (), timeout_s)


def unseen_files(
    context: SparkContext, paths: Iterable[str], timeout_s: float = DEFAULT_TIMEOUT_S
) -> set[str]:
    """Those of `paths` that some executor lacks. Raises if an executor lacks a package."""
    if is_local(context):
        return set()
    prepare_workers(context)
    java: Any = context._jsc
    sizes = {path: os.path.getsize(path) for path in paths}
    asked = _Survey(java.sc().getExecutorIds().toString(), tuple(sizes.items()))
    with _lock:
        known = _unseen.setdefault(context, {})
        if asked not in known:
            count = max(1, task_slots(context))
            job = context.parallelize(range(count), count).map(partial(survey.report, sizes))
            reports = run_within(context, timeout_s, "check the executors", job.collect)
            _check_packages(reports)
            known[asked] = {path for each in reports for path in each.unseen}
            known[asked._replace(files=())] = set()
        return known[asked]


def _check_packages(reports: list[survey.Report]) -> None:
    for each in reports:
        if each.missing:
            raise SparkdlError(
                f"{each.python} on {each.host} lacks {format_names(each.missing)}, which the "
                f"driver has. {INSTALL_ADVICE}"
            )
    check_torch({f"{each.host} ({each.python})": each.torch for each in reports if each.torch})
