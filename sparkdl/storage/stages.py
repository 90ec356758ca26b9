"""The folder of a saved Spark ML stage. Reading it needs neither Spark nor torch."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.storage.checksums import sha256
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents
from sparkdl.storage.moving import refuse_incomplete
from sparkdl.storage.paths import display

STAGE_VERSION = 3
MANIFEST = "sparkdl.json"
#: Spark's own record of the stage's class and Params.
METADATA = "metadata/part-00000"
#: The pickle of those Params that JSON cannot hold.
PICKLED_PARAMS = "params.pkl"
WEIGHTS = "weights.safetensors"

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class SavedStage:
    storage: Storage
    folder: str
    #: The version of the format.
    version: int
    #: What the stage put into the manifest. It is None for a stage that has only Params.
    entry: Any
    #: The contents of METADATA.
    metadata: dict[str, Any]
    #: The names of the Params in PICKLED_PARAMS.
    pickled_params: Sequence[str]
    #: The names of its files, without the manifest.
    files: Sequence[str]
    #: The Python that wrote its pickles, such as "3.11". Version 1 does not say.
    python: str | None
    #: The checksums of its files, by name. Stages that older releases saved have none.
    sha256: Mapping[str, str]

    @staticmethod
    def open(storage: Storage, folder: str) -> "SavedStage":
        if not storage.exists(f"{folder}/{MANIFEST}"):
            refuse_incomplete(storage, folder)
            message = f"{display(folder)} is not a saved stage of sparkdl.ml: it has no {MANIFEST}."
            if storage.exists(f"{folder}/config.json"):
                message += ' For a folder of savePretrained, make a stage with model="hf:FOLDER".'
            raise SparkdlError(message)
        try:
            return _parse(storage, folder)
        except (ValueError, KeyError, TypeError):
            raise SparkdlError(
                f"{display(folder)} is damaged: its {MANIFEST} or its metadata cannot be read. "
                "Save or copy the stage again."
            ) from None

    @property
    def class_name(self) -> str:
        """The stage's class without its module, such as "TaskModel"."""
        return str(self.metadata["class"]).rpartition(".")[2]

    def read(self, name: str) -> bytes:
        return bytes(self.read_large(name))

    def read_large(self, name: str) -> Contents:
        data = self.storage.read_large(f"{self.folder}/{name}")
        if name in self.sha256 and sha256(data) != self.sha256[name]:
            raise SparkdlError(
                f"{display(self.folder)} is damaged: {name} has changed since it was saved. Save "
                "or copy the stage again."
            )
        return data

    def paths(self) -> list[str]:
        """The paths of all its files."""
        return [f"{self.folder}/{name}" for name in (MANIFEST, *self.files)]


def write_stage(
    storage: Storage,
    folder: str,
    files: Mapping[str, Contents],
    entry: Any,
    pickled_params: Sequence[str],
) -> None:
    """Write the files, which include METADATA, and then the manifest."""
    manifest = {
        "version": STAGE_VERSION,
        "python": PYTHON_VERSION,
        "state": entry,
        "pickledParams": list(pickled_params),
        "files": list(files),
        "sha256": {name: sha256(data) for name, data in files.items() if name != METADATA},
    }
    for name, data in files.items():
        storage.publish(f"{folder}/{name}", data)
    storage.publish(f"{folder}/{MANIFEST}", json.dumps(manifest).encode())


def _parse(storage: Storage, folder: str) -> SavedStage:
    manifest = json.loads(storage.read(f"{folder}/{MANIFEST}"))
    if manifest["version"] > STAGE_VERSION:
        raise SparkdlError(
            f"{display(folder)} has format version {manifest['version']}, and this sparkdl reads "
            f"up to {STAGE_VERSION}. Upgrade sparkdl."
        )
    if manifest["version"] == 1:
        manifest = _from_version_1(manifest)
    return SavedStage(
        storage=storage,
        folder=folder,
        version=manifest["version"],
        entry=manifest["state"],
        metadata=json.loads(storage.read(f"{folder}/{METADATA}")),
        pickled_params=manifest["pickledParams"],
        files=manifest["files"],
        python=manifest["python"],
        sha256=manifest.get("sha256", {}),
    )


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """The same facts under today's keys. In version 1, every model was a Caffe net."""
    entry = manifest["trained"]
    files = [METADATA]
    if manifest["code"]:
        files.append(PICKLED_PARAMS)
    if entry:
        files += ["net.prototxt", WEIGHTS, *entry["files"]]
    return {
        "version": 1,
        "python": None,
        "state": entry,
        "pickledParams": manifest["code"],
        "files": files,
    }
