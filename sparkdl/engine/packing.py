"""Pickles a value for other processes, with its large tensors and files kept apart.

Those travel in pieces, and the receiver maps them and does not read them into its memory.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import TypedStorage, UntypedStorage

from sparkdl import pickling, user_code
from sparkdl.engine.building.pages import (
    LEAST_MAPPED_BYTES,
    copied_bytes,
    mapped_tensor,
    release_pages,
)
from sparkdl.engine.checkpoint.tensor_file import ALIGNMENT
from sparkdl.storage.large_files import PIECE_BYTES, Contents, ContentsWriter, LargeFile, mapped


class FileReference(NamedTuple):
    """What stands for a LargeFile on its way."""

    key: str
    size: int


#: Small contents travel as they are.
Sent = bytes | FileReference
#: Gives the receiver's LargeFile.
Resolver = Callable[[FileReference], LargeFile]


def reference_to(contents: Contents) -> Sent:
    return (
        FileReference(contents.key, len(contents)) if isinstance(contents, LargeFile) else contents
    )


def resolved(sent: Sent, resolve: Resolver) -> Contents:
    return resolve(sent) if isinstance(sent, FileReference) else sent


@dataclass(frozen=True)
class Packed:
    """It holds no large file, so plain pickle can send it."""

    pickle: Sent
    #: The values of the large tensors, end to end.
    tensors: Sent

    @property
    def size(self) -> int:
        """Without the large files."""
        return sum(len(each) for each in (self.pickle, self.tensors) if isinstance(each, bytes))

    def unpack(self, resolve: Resolver) -> Any:
        """Each call gives a value of its own."""
        return _Unpickler(self, resolve).load()


def pack(value: object, what: str) -> tuple[Packed, list[LargeFile]]:
    """Also returns the large files that it refers to. `what` names the value in an error."""
    writer = ContentsWriter()
    pickler = _Pickler(writer)
    with user_code.running(f"pickling {what}"):
        pickler.dump(value)
    pickled = writer.finish()
    tensors = pickler.tensors.finish()
    files = [
        each for each in (pickled, tensors, *pickler.files.values()) if isinstance(each, LargeFile)
    ]
    return Packed(reference_to(pickled), reference_to(tensors)), files


class _Pickler(pickling.CodePickler):
    def __init__(self, writer: ContentsWriter) -> None:
        super().__init__(writer)
        self.files: dict[str, LargeFile] = {}
        self.tensors = ContentsWriter()
        #: Where each storage has been written. Holding it keeps its id from being used again.
        self._written: dict[int, tuple[int, UntypedStorage]] = {}

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if isinstance(value, LargeFile):
            self.files[value.key] = value
            return "file", value.key, len(value)
        if type(value) is not TypedStorage:
            return None
        storage = value._untyped_storage
        if storage.device.type != "cpu" or storage.nbytes() < LEAST_MAPPED_BYTES:
            return None
        if id(storage) not in self._written:
            self._written[id(storage)] = (self._write(storage), storage)
        return "storage", self._written[id(storage)][0], storage.nbytes(), value.dtype

    def _write(self, storage: UntypedStorage) -> int:
        self.tensors.write(bytes(-self.tensors.size % ALIGNMENT))
        start = self.tensors.size
        values = torch.empty(0, dtype=torch.uint8).set_(storage)
        for offset in range(0, len(values), PIECE_BYTES):
            self.tensors.write(copied_bytes(values[offset : offset + PIECE_BYTES]))
        release_pages(values)
        return start


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed, resolve: Resolver) -> None:
        super().__init__(io.BytesIO(bytes(resolved(packed.pickle, resolve))))
        self._resolve = resolve
        self._tensors = mapped(resolved(packed.tensors, resolve))
        self._storages: dict[int, UntypedStorage] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        if reference[0] == "file":
            return self._resolve(FileReference(*reference[1:]))
        _, start, size, dtype = reference
        if start not in self._storages:
            self._storages[start] = self._values(start, size).untyped_storage()
        return TypedStorage(wrap_storage=self._storages[start], dtype=dtype, _internal=True)

    def _values(self, start: int, size: int) -> torch.Tensor:
        if not isinstance(self._tensors, bytearray):
            return mapped_tensor(self._tensors, torch.uint8, size, start)
        # A copy is aligned, and can be resized as the original could.
        return torch.frombuffer(self._tensors, dtype=torch.uint8, count=size, offset=start).clone()
