"""Gets a job to the executors: checks their Python, and sends the files that they cannot see."""

import hashlib
import os
import pickle
import re
import shutil
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

from pyspark import Broadcast, SparkContext, SparkFiles

from sparkdl.data.records import Dataset
from sparkdl.errors import SparkdlError, format_names
from sparkdl.logs import log, warn_once
from sparkdl.models.caffe.shipping import Payload, datasets, pack, unpack, with_datasets
from sparkdl.spark import survey
from sparkdl.spark.session import is_local, prepare_workers, scratch_folder, task_slots
from sparkdl.spark.stages import run_within
from sparkdl.storage.files import Storage, temporary_sibling

_OLDEST_TORCH = (2, 9)
_DEFAULT_TIMEOUT_S = 300
_FIX = "Install the same there, or send an environment with --archives (see docs/clusters.md)."


@dataclass(frozen=True)
class BroadcastPayload:
    packed: "Broadcast[bytes]"

    def open(self) -> Any:
        """In a task."""
        return unpack(self.packed.value, SparkFiles.getRootDirectory())

    def close(self) -> None:
        with suppress(Exception):  # If the JVM has gone, an earlier error matters more.
            self.packed.destroy()


@dataclass
class _Known:
    """What has been found out about one application's executors."""

    #: By the executors and the files that were asked about.
    unseen: dict[object, set[str]] = field(default_factory=dict)
    #: By a dataset's fingerprint: its gathered form, and the names that Spark has its files by.
    staged: dict[str, tuple[Dataset, dict[str, str]]] = field(default_factory=dict)


_known: "weakref.WeakKeyDictionary[SparkContext, _Known]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def ship(
    context: SparkContext, payload: Payload, timeout_s: float = _DEFAULT_TIMEOUT_S
) -> BroadcastPayload:
    prepare_workers(context)
    names: dict[str, Mapping[str, str]] = {}
    unseen = unseen_files(
        context, [path for each in datasets(payload) for path in each.files()], timeout_s
    )

    def sent(dataset: Dataset) -> Dataset:
        if unseen.intersection(dataset.files()):
            dataset, own = _stage(context, dataset)
            names[dataset.name] = {**names.get(dataset.name, {}), **own}
        return dataset

    return BroadcastPayload(context.broadcast(pack(with_datasets(payload, sent), names)))


def shares_folder(context: SparkContext, path: str) -> bool:
    """Whether the executors see the driver's folder that has, or will have, `path`."""
    if is_local(context):
        return True
    Storage().publish(marker := temporary_sibling(path), b"")
    try:
        return not unseen_files(context, [marker])
    finally:
        os.unlink(marker)


def unseen_files(
    context: SparkContext, paths: Iterable[str], timeout_s: float = _DEFAULT_TIMEOUT_S
) -> set[str]:
    """Those that some executor lacks. Raises if one lacks a package."""
    if is_local(context):
        return set()
    prepare_workers(context)
    java: Any = context._jsc
    sizes = {path: os.path.getsize(path) for path in paths}
    key = (java.sc().getExecutorIds().toString(), *sizes.items())
    with _lock:
        known = _known.setdefault(context, _Known())
        if key not in known.unseen:
            count = max(1, task_slots(context))
            asked = context.parallelize(range(count), count).map(partial(survey.report, sizes))
            reports = run_within(context, timeout_s, "check the executors", asked.collect)
            _check_packages(reports)
            known.unseen[key] = {path for each in reports for path in each.unseen}
        return known.unseen[key]


def check_torch(versions: Mapping[str, str]) -> None:
    """`versions` is by host. Trainers must agree. The driver only rehearses, so it may differ."""
    series = {
        host: tuple(map(int, re.findall(r"\d+", each)[:2])) for host, each in versions.items()
    }
    found, own = (
        format_names(f"{each} on {host}" for host, each in versions.items()),
        version("torch"),
    )
    if len(set(series.values())) > 1 or min(series.values(), default=_OLDEST_TORCH) < _OLDEST_TORCH:
        raise SparkdlError(
            f"the executors need one version of torch, 2.9 or newer, but have {found}. The driver "
            f"has {own}. {_FIX}"
        )
    if any(not own.startswith("{}.{}.".format(*each)) for each in series.values()):
        warn_once(f"the driver has torch {own}, but the executors have {found}.")


def _check_packages(reports: list[survey.Report]) -> None:
    for each in reports:
        if each.missing:
            raise SparkdlError(
                f"{each.python} on {each.host} lacks {format_names(each.missing)}, which the "
                f"driver has. {_FIX}"
            )
    check_torch({f"{each.host} ({each.python})": each.torch for each in reports if each.torch})


def _stage(context: SparkContext, dataset: Dataset) -> tuple[Dataset, dict[str, str]]:
    """Spark fetches an added file once for each host, and removes it when the application ends."""
    stamps = [(path, os.path.getmtime(path), os.path.getsize(path)) for path in dataset.files()]
    mark = hashlib.sha256(pickle.dumps((stamps, dataset))).hexdigest()[:16]
    with _lock:
        staged = _known[context].staged
        if mark not in staged:
            stem = os.path.join(scratch_folder(context), f"sparkdl-{mark}")
            gathered, names = dataset.gathered(f"{stem}.images"), {}
            size = sum(map(os.path.getsize, gathered.files()))
            log.info(
                "The executors cannot see %s, so it is sent to each host (%s MB).",
                dataset.name,
                f"{size / 1e6:,.0f}",
            )
            for index, path in enumerate(dict.fromkeys(gathered.files())):
                # Spark knows a file by its bare name, and every LMDB's is data.mdb.
                try:
                    os.link(os.path.realpath(path), copy := f"{stem}-{index}")
                except OSError:
                    shutil.copyfile(path, copy)
                context.addFile(f"file:{copy}")
                names[path] = os.path.basename(copy)
            staged[mark] = gathered, names
        return staged[mark]
