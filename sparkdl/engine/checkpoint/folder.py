"""One checkpoint of a task on the disk: a folder of files, and a manifest that lists them.

The manifest has each file's checksum, and its own. It is written last, so a folder without one is
unfinished. It does not matter how many files there are, or who wrote them.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.storage import checksums
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents
from sparkdl.storage.paths import display

CHECKPOINT_VERSION = 3
MANIFEST = "checkpoint.json"


class DamagedCheckpoint(Exception):
    """Its text names the file, and says what is wrong with it."""


@dataclass(frozen=True)
class Manifest:
    iteration: int
    #: The checksum of each file, by its name.
    sha256: Mapping[str, str]
    #: The rows of the run's history so far.
    history: list[dict[str, Any]]
    #: The trainers among which the run shares out its rows. Versions 1 and 2 do not say.
    trainers: int | None
    version: int = CHECKPOINT_VERSION

    def serialize(self) -> bytes:
        fields = {"checksum": checksums.BLANK, **vars(self)}
        return checksums.seal(json.dumps(fields).encode())


def read_manifest(storage: Storage, path: str) -> Manifest:
    data = storage.read(path)
    if checksums.is_sealed(data) and not checksums.is_intact(data):
        raise DamagedCheckpoint(f"{MANIFEST} has changed")
    try:
        fields = json.loads(data)
        version = fields["version"]
        if version > CHECKPOINT_VERSION:
            raise SparkdlError(
                f"{display(path)} has format version {version}, and this sparkdl reads up to "
                f"{CHECKPOINT_VERSION}. Upgrade sparkdl, or delete its folder."
            )
        # Version 1 has no checksum of its own.
        if version > 1 and not checksums.is_sealed(data):
            raise DamagedCheckpoint(f"{MANIFEST} has changed")
        return Manifest(
            iteration=fields["iteration"],
            sha256=fields["sha256"],
            history=fields["history"],
            trainers=fields.get("trainers"),
            version=version,
        )
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read") from None


def read_file(storage: Storage, folder: str, name: str, manifest: Manifest) -> Contents:
    path = f"{folder}/{name}"
    if not storage.exists(path):
        raise DamagedCheckpoint(f"{name} is missing")
    data = storage.read_large(path)
    if checksums.sha256(data) != manifest.sha256.get(name):
        raise DamagedCheckpoint(f"{name} has changed")
    return data
