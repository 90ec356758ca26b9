"""Tensors whose values lie in a file, and take memory only while they are used."""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, UntypedStorage

from sparkdl.storage.large_files import path_of, scratch_file, writing_scratch

#: A smaller tensor is never mapped. It would save little, and a mapped one cannot be resized.
LEAST_MAPPED_BYTES = 64 << 10
#: Linux's advice to reclaim pages. Unlike MADV_DONTNEED, it never loses a private change.
_MADV_PAGEOUT = 21
#: `releasing_pages` looks this often whether so many more bytes of files have become resident.
_RELEASE_INTERVAL_S = 0.02
_UNRELEASED_BYTES = 64 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
#: The storages that `storage_on_disk` has made.
_on_disk: WeakSet[UntypedStorage] = WeakSet()
#: Those that `mapped_tensor` has made.
_mapped: WeakSet[UntypedStorage] = WeakSet()
_lock = threading.Lock()


def storage_on_disk(size: int) -> UntypedStorage:
    """It is full of zeros, and its file goes with it."""
    with writing_scratch(), scratch_file() as file:
        # A disk that fills up under a mapping would kill the process.
        os.posix_fallocate(file.fileno(), 0, size)
        storage = UntypedStorage.from_file(path_of(file.fileno()), True, size)
    assert isinstance(storage, UntypedStorage)
    with _lock:
        _on_disk.add(storage)
    return storage


def is_on_disk(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _on_disk


def mapped_tensor(mapping: mmap.mmap, dtype: torch.dtype, count: int, offset: int) -> Tensor:
    """A flat view of a private mapping of a file."""
    tensor = torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset)
    _mapped.add(tensor.untyped_storage())
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _mapped


def release_pages(tensor: Tensor, also_foreign: bool = False) -> None:
    """Gives back the memory of a mapped tensor. Its values are read again when they are used.

    `also_foreign` includes memory that torch does not own, such as another library's mapping.
    """
    if not has_plain_storage(tensor):
        return
    storage = tensor.untyped_storage()
    is_foreign = not storage.resizable() and storage.nbytes() >= LEAST_MAPPED_BYTES
    if is_on_disk(tensor):
        _madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
    elif is_mapped(tensor) or (also_foreign and is_foreign):
        into_page = storage.data_ptr() % mmap.PAGESIZE
        _madvise(storage.data_ptr() - into_page, storage.nbytes() + into_page, _MADV_PAGEOUT)


def copied_bytes(values: Tensor) -> bytes:
    """Of a flat tensor of uint8 on any device. After `numpy()`, it could never be resized."""
    data = bytearray(len(values))
    torch.frombuffer(data, dtype=torch.uint8).copy_(values)
    return bytes(data)


@contextmanager
def releasing_pages() -> Iterator[None]:
    """Inside, a thread releases the tensors on the disk that code outside torch has read."""
    done = threading.Event()

    def release() -> None:
        process = psutil.Process()
        least = process.memory_info().shared
        while not done.wait(_RELEASE_INTERVAL_S):
            if process.memory_info().shared < least + _UNRELEASED_BYTES:
                continue
            _release_all_on_disk()
            least = process.memory_info().shared

    thread = threading.Thread(target=release, name="sparkdl-release", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _release_all_on_disk() -> None:
    with _lock:
        storages = list(_on_disk)
    for storage in storages:
        _madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


def has_plain_storage(tensor: object) -> bool:
    """Whether it is an ordinary, dense tensor on the CPU."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    is_special = tensor.is_quantized or tensor.is_nested or not torch._C._has_storage(tensor)
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special
