"""Saving and loading stages as Spark ML does, with our own files beside its metadata."""

import json
import os
import pickle
from pathlib import PurePath
from typing import Any

from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from sparkdl.errors import SparkdlError
from sparkdl.ml.params import Stage
from sparkdl.models.caffe.formats.stages import (
    CODE,
    MANIFEST,
    METADATA,
    STAGE_VERSION,
    ModelBundle,
    read_manifest,
    read_trained,
)
from sparkdl.models.caffe.net.pickling import dump_code
from sparkdl.spark.connect import storage_of
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.files import Storage, absolute, display, local_path
from sparkdl.storage.protection import ReadPaths, refuse_to_replace


class Persistent(Stage, MLReadable[Any], MLWritable):
    #: What it runs, once it has one.
    _trained: ModelBundle | None = None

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

    def _loaded(self) -> None:
        """Called once its Params and its net are back."""


class _Writer(MLWriter):
    def __init__(self, stage: Persistent) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        """Spark's own deletes the old stage before it has written the new one."""
        storage = storage_of(self.sparkSession)
        target = _places(storage, path)[0]
        clear_drafts(storage, target)
        if storage.exists(target) and not self.shouldOverwrite:
            raise SparkdlError(
                f"{display(target)} exists already. To replace it, use "
                ".write().overwrite().save(path)."
            )
        if storage.exists(target):
            refuse_to_replace(storage, target, self._stage._paths_read(), "save")
        with drafting(storage, target) as draft:
            self._write(storage, draft)

    def _write(self, storage: Storage, folder: str) -> None:
        stage, params = self._stage, self._stage._saved_params()
        code = {name: params.pop(name) for name in list(params) if not _is_json(params[name])}
        files, entry = stage._trained.files() if stage._trained else ({}, None)
        if code:
            files[CODE] = dump_code(code)
        # Written here and not by an executor, whose disk may be another.
        metadata = DefaultParamsWriter._get_metadata_to_save(stage, self.sparkSession, None, params)
        files[METADATA] = f"{metadata}\n".encode()
        files[MANIFEST] = json.dumps(
            {"version": STAGE_VERSION, "trained": entry, "code": list(code)}
        ).encode()
        for name, data in files.items():
            storage.publish(f"{folder}/{name}", data)


class _Reader(MLReader[Any]):
    def __init__(self, kind: type[Persistent]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Persistent:
        storage = storage_of(self.sparkSession)
        places = _places(storage, path)
        saved_in = (place for place in places if storage.exists(f"{place}/{MANIFEST}"))
        folder = next(saved_in, places[0])
        manifest = read_manifest(storage, folder)
        metadata = json.loads(storage.read(f"{folder}/{METADATA}"))
        if (saved := metadata["class"].rpartition(".")[2]) != self._kind.__name__:
            raise SparkdlError(f"{display(folder)} holds a {saved}. Use {saved}.load.")
        stage = self._kind()
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        if manifest["code"]:
            stage._set(**pickle.loads(storage.read(f"{folder}/{CODE}")))
        if manifest["trained"]:
            stage._trained = read_trained(storage, folder, manifest["trained"])
        stage._loaded()
        return stage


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


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
