"""Gets a job to the executors: checks their Python, and sends the files that they cannot see."""

import hashlib
import os
import pickle
import shutil
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pyspark import Broadcast, SparkContext, SparkFiles

from sparkdl.data.records import Dataset
from sparkdl.logs import log
from sparkdl.models.caffe.shipping import Payload, datasets, pack, unpack, with_datasets
from sparkdl.spark.executors import DEFAULT_TIMEOUT_S, unseen_files
from sparkdl.spark.session import is_local, prepare_workers, scratch_folder
from sparkdl.storage.files import Storage, temporary_sibling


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

    #: By a dataset's fingerprint: its gathered form, and the names that Spark has its files by.
    staged: dict[str, tuple[Dataset, dict[str, str]]] = field(default_factory=dict)


_known: "weakref.WeakKeyDictionary[SparkContext, _Known]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def ship(
    context: SparkContext, payload: Payload, timeout_s: float = DEFAULT_TIMEOUT_S
) -> BroadcastPayload:
    return BroadcastPayload(context.broadcast(pack_staged(context, payload, timeout_s)))


def pack_staged(context: SparkContext, payload: Payload, timeout_s: float) -> bytes:
    """Sends the files that the executors cannot see, and packs the payload that refers to them."""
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

    return pack(with_datasets(payload, sent), names)


def shares_folder(context: SparkContext, path: str) -> bool:
    """Whether the executors see the driver's folder that has, or will have, `path`."""
    if is_local(context):
        return True
    Storage().publish(marker := temporary_sibling(path), b"")
    try:
        return not unseen_files(context, [marker])
    finally:
        os.unlink(marker)


def _stage(context: SparkContext, dataset: Dataset) -> tuple[Dataset, dict[str, str]]:
    """Spark fetches an added file once for each host, and removes it when the application ends."""
    stamps = [(path, os.path.getmtime(path), os.path.getsize(path)) for path in dataset.files()]
    mark = hashlib.sha256(pickle.dumps((stamps, dataset))).hexdigest()[:16]
    with _lock:
        staged = _known.setdefault(context, _Known()).staged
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
