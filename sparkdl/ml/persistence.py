"""Saving and loading stages as Spark ML does, with our own files beside its metadata."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from sparkdl import pickling
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.ml.params import Stage
from sparkdl.spark.connect import storage_of
from sparkdl.spark.session import is_connect
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents
from sparkdl.storage.paths import absolute, display, local_path
from sparkdl.storage.protection import ReadPaths, refuse_to_replace
from sparkdl.storage.stages import (
    MANIFEST,
    METADATA,
    PICKLED_PARAMS,
    SavedStage,
    write_stage,
)


class Persistent(Stage, MLReadable[Any], MLWritable):
    """A stage that can be saved. One that holds more than Params overrides the two state hooks."""

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Any]:
        return _Reader(cls)

    def _saved_params(self) -> dict[str, Any]:
        return {each.name: value for each, value in self._paramMap.items()}

    def _paths_read(self) -> ReadPaths:
        """The files and folders that its Params name, and the working directory."""
        read = ReadPaths([os.getcwd()])
        for name in filter(self.hasParam, ("model", "weights", "checkpointDir")):
            if isinstance(value := self._get(name), str | os.PathLike):
                read.add(os.fspath(value).removeprefix("hf:"))
        return read

    def _saved_state(self) -> tuple[Mapping[str, Contents], Any]:
        """Its own files by name, and JSON values that come back as `SavedStage.entry`."""
        return {}, None

    def _load_state(self, saved: SavedStage) -> None:
        """Take back what `_saved_state` gave, in any version. The Params are back already."""

    def _saved_records(self) -> dict[str, bytes]:
        """Files that tell how the state came about, and that no result depends on."""
        return {}

    def _load_records(self, saved: SavedStage) -> None:
        """Take back what `_saved_records` gave."""


class _Writer(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        """Spark's own deletes the old stage before it has written the new one."""
        storage = storage_of(self.sparkSession)
        target = _places(storage, path)[0]
        if is_connect(self.sparkSession):
            _refuse_pipeline_on_cluster(target)
        clear_drafts(storage, target)
        if storage.exists(target) and not self.shouldOverwrite:
            raise SparkdlError(
                f"{display(target)} exists already. To replace it, use "
                ".write().overwrite().save(path)."
            )
        if storage.exists(target):
            refuse_to_replace(storage, target, self._stage._paths_read(), "save")
        storage.check_writable(target)
        with drafting(storage, target) as draft:
            self._write(storage, draft)
        if is_connect(self.sparkSession):
            _warn_if_apart_from_pipeline(target)

    def _write(self, storage: Storage, folder: str) -> None:
        stage = self._stage
        params = stage._saved_params()
        plain = {name: value for name, value in params.items() if _is_json(value)}
        pickled = {name: value for name, value in params.items() if name not in plain}
        state_files, entry = stage._saved_state()
        # The metadata is written here and not by an executor, whose disk may be another.
        files = {**state_files, **stage._saved_records(), METADATA: self._metadata(plain)}
        if pickled:
            files[PICKLED_PARAMS] = pickling.dumps(pickled, " and ".join(pickled))
        write_stage(storage, folder, files, entry, pickled_params=list(pickled))

    def _metadata(self, params: dict[str, Any]) -> bytes:
        metadata = DefaultParamsWriter._get_metadata_to_save(
            self._stage,
            self.sparkSession,
            extraMetadata={"class": _public_name(type(self._stage))},
            paramMap=params,
        )
        return f"{metadata}\n".encode()


class _Reader(MLReader[Any]):
    def __init__(self, kind: type[Persistent]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Persistent:
        storage = storage_of(self.sparkSession)
        places = _places(storage, path)
        saved_in = (place for place in places if storage.exists(f"{place}/{MANIFEST}"))
        folder = next(saved_in, places[0])
        saved = SavedStage.open(storage, folder)
        if saved.class_name != self._kind.__name__:
            raise SparkdlError(
                f"{display(folder)} holds a {saved.class_name}. Use {saved.class_name}.load."
            )
        stage = self._kind()
        stage._resetUid(saved.metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, saved.metadata)
        if saved.pickled_params:
            stage._set(**pickling.load_pickle(saved, PICKLED_PARAMS))
        stage._load_state(saved)
        stage._load_records(saved)
        return stage


def _public_name(kind: type) -> str:
    """The name by which Spark imports a pipeline's stage. A user's subclass keeps its own."""
    module = "sparkdl.ml" if kind.__module__.startswith("sparkdl.ml.") else kind.__module__
    return f"{module}.{kind.__name__}"


def _places(storage: Storage, path: str) -> list[str]:
    """Where a stage is saved, and then any other place in which it may have been saved.

    Spark takes a relative path from the JVM's working directory, which os.chdir does not move. A
    stage that is part of a pipeline goes where Spark has put the rest of that.
    """
    path = os.fspath(path)
    own_place = storage.spark_path(path)
    if not isinstance(storage, HadoopStorage):
        return [own_place]
    sparks_place = absolute(storage.qualified(path)) if local_path(path) else own_place
    if sparks_place != own_place and _is_part_of_saved_model(storage, path):
        return [sparks_place, own_place]
    return [own_place]


def _is_part_of_saved_model(storage: HadoopStorage, path: str) -> bool:
    """Spark writes a pipeline's or a validator's metadata before the stages below it."""
    parts = PurePath(path)
    # The exception is a stage in a validator's grid of Params, which Spark names so.
    if parts.name.startswith("epm_"):
        return True
    for parent in parts.parents[:-1]:
        names = storage.names(storage.qualified(f"{parent}/metadata"))
        if any(name.startswith("part-") for name in names):
            return True
    return False


def _enclosing_folder(path: str) -> str | None:
    """The folder of the pipeline or the validator that saves a stage there, if any does."""
    match = re.fullmatch(r"(.+)/(stages/[^/]+|bestModel)", path)
    return match[1] if match else None


def _refuse_pipeline_on_cluster(path: str) -> None:
    """Spark has begun to write a pipeline before it asks any stage, so the error must say so."""
    folder = _enclosing_folder(path)
    if folder and local_path(path) is None:
        raise SparkdlError(
            f"cannot save {folder}, since Spark Connect lets a client only read files there. "
            "Spark has left that folder incomplete, and overwrite() has deleted anything that it "
            "held. Keep this process running, and save the model to a path on this machine."
        )


def _warn_if_apart_from_pipeline(path: str) -> None:
    """Over Connect, Spark has written the rest of a pipeline or a validator on the server."""
    folder = _enclosing_folder(path)
    if folder and not Path(folder, "metadata").exists():
        log.warning(
            "%s is saved on this machine, but Spark has saved the rest of %s on the Connect "
            "server. To load it, merge the two folders on the cluster's file system and give that "
            "URI. Or save it to an absolute path on a shared disk, or save the stage by itself.",
            display(path),
            display(folder),
        )


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
