"""Gets a model's large files to the Python workers, so that each host maps one copy."""

import os
import socket
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from pyspark.sql import SparkSession

from sparkdl.engine.packing import FileReference
from sparkdl.gang.peers import own_peer
from sparkdl.spark.broadcasts import broadcast_bytes, removed_when_unused
from sparkdl.spark.connect import artifact_path, send_file_artifact
from sparkdl.spark.session import is_connect, is_local, scratch_folder
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents, LargeFile, joined

#: Spark keeps an added file on every executor until the application ends. So a smaller file, of
#: which a search may make hundreds, is broadcast, and each worker has its own copy.
_LEAST_ADDED_BYTES = 128 << 20

#: The keys of the files that each session has been given for good.
_added: "weakref.WeakKeyDictionary[SparkSession, set[str]]" = weakref.WeakKeyDictionary()
_adding = threading.Lock()
#: For each file that this worker was the first on its host to open: its claim, and the file.
_held: list[tuple[socket.socket, IO[bytes]]] = []


@dataclass(frozen=True)
class SentFiles:
    #: By its key, what opens each file in a task.
    openers: Mapping[str, Callable[[], Any]]

    def open(self, reference: FileReference) -> Any:
        return self.openers[reference.key]()

    def opened(self) -> dict[str, Any]:
        """In a task: the contents of each file, by its key."""
        return {key: open_file() for key, open_file in self.openers.items()}

    @staticmethod
    def lent(files: Mapping[str, Contents]) -> "SentFiles":
        """What another process of this host can open, for as long as `files` live."""
        openers: dict[str, Callable[[], Any]] = {}
        for key, contents in files.items():
            if isinstance(contents, LargeFile):
                openers[key] = partial(_open_local, partial(str, contents.path))
            else:
                openers[key] = partial(bytes, contents)
        return SentFiles(openers)


def send_files(session: SparkSession, files: Sequence[LargeFile]) -> SentFiles:
    return SentFiles({file.key: _send(session, file) for file in files})


def _send(session: SparkSession, file: LargeFile) -> Callable[[], Any]:
    name = f"sparkdl-weights-{file.key}"
    if is_connect(session):
        _add_once(session, file, lambda: send_file_artifact(session, name, file))
        return partial(_open_added, name)
    context = session.sparkContext
    if is_local(context):
        path = os.path.join(scratch_folder(context), f"{name}-{os.urandom(4).hex()}")
        Storage().publish(path, file)
        return partial(_open_local, removed_when_unused(context, path))
    if len(file) < _LEAST_ADDED_BYTES:
        return partial(_from_broadcast, broadcast_bytes(context, bytes(file)))
    path = os.path.join(scratch_folder(context), name)

    def add() -> None:
        Storage().publish(path, file)
        context.addFile(f"file:{path}")

    _add_once(session, file, add)
    return partial(_open_added, name)


def _add_once(session: SparkSession, file: LargeFile, add: Callable[[], None]) -> None:
    with _adding:
        keys = _added.setdefault(session, set())
        if file.key not in keys:
            add()
            keys.add(file.key)


def _from_broadcast(read: Callable[[], bytes]) -> Any:
    return joined([read()])


def _open_local(path: Callable[[], str]) -> LargeFile:
    return LargeFile(open(path(), "rb"))


def _open_added(name: str) -> LargeFile:
    """Spark fetches a file once for a host, but gives each executor a copy of its own."""
    file: IO[bytes] = open(artifact_path(name), "rb")  # noqa: SIM115
    # An abstract address leaves no file, and is free again when its process ends.
    address = f"\0{name}"
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(address)
        holder.listen(socket.SOMAXCONN)
    except OSError:
        holder.close()
        if shared := _copy_of_first_worker(address, name):
            file.close()
            file = shared
    else:
        _held.append((holder, open(file.name, "rb")))  # noqa: SIM115
    return LargeFile(file)


def _copy_of_first_worker(address: str, name: str) -> IO[bytes] | None:
    """None if that worker is in another container, or is another user's."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as link:
        link.setblocking(False)
        link.connect(address)
        process = own_peer(link)
        if process is None:
            return None
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):
                if descriptor.readlink().name == name:
                    return descriptor.open("rb")
    return None
