"""What the executors have: their packages, and which of the driver's files."""

import os
import socket
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from pyspark import SparkContext

from sparkdl.engine.versions import check_torch
from sparkdl.errors import SparkdlError, format_names
from sparkdl.gang.packages import INSTALL_ADVICE, NO_PACKAGES, Packages
from sparkdl.logs import warn_once
from sparkdl.spark import survey
from sparkdl.spark.session import is_local, prepare_workers, scala_context, session_of, task_slots
from sparkdl.spark.settings import SparkSettings
from sparkdl.spark.stages import run_within

DEFAULT_TIMEOUT_S = 300


class _Survey(NamedTuple):
    executors: str
    packages: Packages
    #: The path and the size of each file that was asked about.
    files: tuple[tuple[str, int], ...]


#: For each application, what the executors have answered to each survey so far.
_answers: "weakref.WeakKeyDictionary[SparkContext, dict[_Survey, list[survey.Report]]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


def check_executors(
    context: SparkContext, packages: Packages, timeout_s: float = DEFAULT_TIMEOUT_S
) -> None:
    """Raises if an executor lacks a package. The same executors are asked only once."""
    _survey(context, packages, (), timeout_s)


def missing_files(context: SparkContext, paths: Iterable[str]) -> set[str]:
    """Those of `paths` that some executor is known to lack."""
    reports = _survey(context, NO_PACKAGES, paths, DEFAULT_TIMEOUT_S)
    return {path for each in reports for path in each.unseen}


def unseen_files(
    context: SparkContext,
    paths: Iterable[str],
    timeout_s: float = DEFAULT_TIMEOUT_S,
    packages: Packages = NO_PACKAGES,
) -> set[str]:
    """Those of `paths` that an executor may lack. Raises if one lacks any of `packages`."""
    paths = set(paths)
    reports = _survey(context, packages, sorted(paths), timeout_s)
    only_here = all(each.host == socket.gethostname() for each in reports)
    if only_here and SparkSettings.of(session_of(context)).is_dynamic:
        # Executors on the driver's own host tell nothing of those that Spark may start later.
        return paths
    return {path for each in reports for path in each.unseen}


def _survey(
    context: SparkContext, packages: Packages, paths: Iterable[str], timeout_s: float
) -> list[survey.Report]:
    if is_local(context):
        return []
    prepare_workers(context)
    sizes = {path: os.path.getsize(path) for path in paths}
    asked = _Survey(
        scala_context(context).getExecutorIds().toString(), packages, tuple(sizes.items())
    )
    with _lock:
        known = _answers.setdefault(context, {})
        if asked not in known:
            count = max(1, task_slots(context))
            job = context.parallelize(range(count), count).map(
                partial(survey.report, packages, sizes)
            )
            reports = run_within(session_of(context), timeout_s, "check the executors", job.collect)
            _check_packages(reports)
            # A launched script may need another version of torch, or none.
            if "torch" in packages.needed:
                check_torch({f"{it.host} ({it.python})": it.torch for it in reports if it.torch})
            known[asked] = reports
            known[asked._replace(files=())] = [each._replace(unseen=[]) for each in reports]
        return known[asked]


def _check_packages(reports: list[survey.Report]) -> None:
    hosts_that_lack: dict[tuple[str, Packages], set[str]] = defaultdict(set)
    for each in reports:
        if each.missing != NO_PACKAGES:
            hosts_that_lack[each.python, each.missing].add(each.host)
    sentences = [
        missing.describe(f"{python} on {format_names(sorted(hosts))}")
        for (python, missing), hosts in hosts_that_lack.items()
    ]
    message = " ".join([*sentences, INSTALL_ADVICE])
    if any(each.missing.needed for each in reports):
        raise SparkdlError(message)
    if sentences:
        warn_once(message)
