"""Gets a job to the executors: broadcasts it, and sends the files that they cannot see."""

import hashlib
import os
import pickle
import shutil
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyspark import Broadcast, SparkContext, SparkFiles

from sparkdl.data.records import Dataset
from sparkdl.logs import log
from sparkdl.models.caffe.imports import packages_of_payload
from sparkdl.models.caffe.shipping import Payload, datasets, pack, unpack, with_datasets
from sparkdl.spark.executors import DEFAULT_TIMEOUT_S, unseen_files
from sparkdl.spark.session import is_local, prepare_workers, scratch_folder
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import temporary_sibling


@dataclass(frozen=True)
class BroadcastPayload:
    packed: "Broadcast[bytes]"

    def open(self) -> Any:
        """Unpacks the payload. It is called in a task."""
        return unpack(self.packed.value, SparkFiles.getRootDirectory())

    def close(self) -> None:
        with suppress(Exception):  # If the JVM has gone, an earlier error matters more.
            self.packed.destroy()


class _Staged(NamedTuple):
    """A dataset whose files have been handed to Spark."""

    gathered: Dataset
    #: The name by which Spark knows each of the files, by its path on the driver.
    names: dict[str, str]


#: For each application, what has been staged, by the fingerprint of the dataset.
_staged: "weakref.WeakKeyDictionary[SparkContext, dict[str, _Staged]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def ship(
    context: SparkContext, payload: Payload, timeout_s: float = DEFAULT_TIMEOUT_S
) -> BroadcastPayload:
    return BroadcastPayload(context.broadcast(pack_staged(context, payload, timeout_s)))


def pack_staged(context: SparkContext, payload: Payload, timeout_s: float) -> bytes:
    """Sends the files that the executors cannot see, and packs the payload that refers to them."""
    prepare_workers(context)
    names: dict[str, Mapping[str, str]] = {}
    paths = [path for dataset in datasets(payload) for path in dataset.files()]
    unseen = unseen_files(context, paths, timeout_s, packages_of_payload(payload))

    def stage_if_unseen(dataset: Dataset) -> Dataset:
        if not unseen.intersection(dataset.files()):
            return dataset
        staged = _stage_once(context, dataset)
        names[dataset.name] = {**names.get(dataset.name, {}), **staged.names}
        return staged.gathered

    return pack(with_datasets(payload, stage_if_unseen), names)


def shares_folder(context: SparkContext, path: str) -> bool:
    """Returns whether the executors see the driver's folder that has, or will have, `path`."""
    if is_local(context):
        return True
    marker = temporary_sibling(path)
    Storage().publish(marker, b"")
    try:
        return not unseen_files(context, [marker])
    finally:
        os.unlink(marker)


def _stage_once(context: SparkContext, dataset: Dataset) -> _Staged:
    """Stages a dataset, unless this application has done so and the files have not changed."""
    stamps = [(path, os.path.getmtime(path), os.path.getsize(path)) for path in dataset.files()]
    fingerprint = hashlib.sha256(pickle.dumps((stamps, dataset))).hexdigest()[:16]
    with _lock:
        staged = _staged.setdefault(context, {})
        if fingerprint not in staged:
            stem = os.path.join(scratch_folder(context), f"sparkdl-{fingerprint}")
            staged[fingerprint] = _stage(context, dataset, stem)
        return staged[fingerprint]


def _stage(context: SparkContext, dataset: Dataset, stem: str) -> _Staged:
    """Adds the dataset's files to Spark, under local paths that begin with `stem`.

    Spark fetches an added file once for each host, and removes it when the application ends.
    """
    gathered = dataset.gathered(f"{stem}.images")
    size = sum(map(os.path.getsize, gathered.files()))
    log.info(
        "The executors cannot see %s, so it is sent to each host (%s MB).",
        dataset.name,
        f"{size / 1e6:,.0f}",
    )
    names = {}
    for index, path in enumerate(dict.fromkeys(gathered.files())):
        # Spark knows a file by its bare name, and every LMDB's is data.mdb, so each gets a new one.
        renamed = f"{stem}-{index}"
        try:
            os.link(os.path.realpath(path), renamed)
        except OSError:
            shutil.copyfile(path, renamed)
        context.addFile(f"file:{renamed}")
        names[path] = os.path.basename(renamed)
    return _Staged(gathered, names)
