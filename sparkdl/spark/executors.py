"""What the executors have: their packages, and which of the driver's files."""

import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

from pyspark import SparkContext

from sparkdl.errors import SparkdlError, format_names
from sparkdl.logs import warn_once
from sparkdl.spark import survey
from sparkdl.spark.session import is_local, prepare_workers, task_slots
from sparkdl.spark.stages import run_within

DEFAULT_TIMEOUT_S = 300
_OLDEST_TORCH = (2, 9)
_FIX = "Install the same there, or send an environment with --archives (see docs/clusters.md)."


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


def check_torch(versions: Mapping[str, str]) -> None:
    """`versions` is by host. Trainers must agree. The driver only rehearses, so it may differ."""
    series = {_series(each) for each in versions.values()}
    found = format_names(f"{each} on {host}" for host, each in versions.items())
    own = version("torch")
    if len(series) > 1 or min(series, default=_OLDEST_TORCH) < _OLDEST_TORCH:
        raise SparkdlError(
            f"the executors need one version of torch, 2.9 or newer, but have {found}. The driver "
            f"has {own}. {_FIX}"
        )
    if series - {_series(own)}:
        warn_once(f"the driver has torch {own}, but the executors have {found}.")


def _series(torch_version: str) -> tuple[int, ...]:
    """The major and the minor version."""
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2]))


def _check_packages(reports: list[survey.Report]) -> None:
    for each in reports:
        if each.missing:
            raise SparkdlError(
                f"{each.python} on {each.host} lacks {format_names(each.missing)}, which the "
                f"driver has. {_FIX}"
            )
    check_torch({f"{each.host} ({each.python})": each.torch for each in reports if each.torch})
