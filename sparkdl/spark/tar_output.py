"""Writes converted records as WebDataset's tar files, from the driver."""

import json
import os
import tempfile
from functools import partial
from typing import Any

from pyspark import StorageLevel
from pyspark.sql import DataFrame

from sparkdl.data.sources.tar_writer import Sample, TarShard, write_tars
from sparkdl.storage.files import Storage, explained_errors
from sparkdl.storage.paths import local_path


def write_tar_files(
    rows: DataFrame, storage: Storage, path: str, ending: str, has_labels: bool, max_bytes: int
) -> list[TarShard]:
    """`rows` are image files of the kind `ending`. The driver holds two partitions at a time."""
    stored = rows.rdd.map(partial(_sample, ending, has_labels)).persist(StorageLevel.DISK_ONLY)
    try:
        # Fetching alone would convert only two partitions at a time.
        stored.count()
        samples = stored.toLocalIterator(prefetchPartitions=True)
        storage.make_folder(path)
        with explained_errors("write", path):
            if local := local_path(path):
                return list(write_tars(samples, local, max_bytes))
            with tempfile.TemporaryDirectory() as folder:
                shards = write_tars(samples, folder, max_bytes)
                return [_uploaded(shard, folder, storage, path) for shard in shards]
    finally:
        stored.unpersist()


def _uploaded(shard: TarShard, folder: str, storage: Storage, path: str) -> TarShard:
    local = os.path.join(folder, shard.name)
    storage.upload(local, f"{path}/{shard.name}")
    os.unlink(local)
    return shard


def _sample(ending: str, has_labels: bool, row: Any) -> Sample:
    sample = {ending: bytes(row.data)}
    if has_labels:
        sample["cls"] = row.label.encode()
    # The webdataset library would take a member KEY.id for a number.
    sample["json"] = json.dumps({"id": row.id}).encode()
    return sample
