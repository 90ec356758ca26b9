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


def release_pages(tensor: Tensor) -> None:
    """Gives back the memory of a mapped tensor. Its values are read again when they are used."""
    if not has_plain_storage(tensor):
        return
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.nbytes() < LEAST_MAPPED_BYTES:
        return
    start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
    size = storage.data_ptr() + storage.nbytes() - start
    _madvise(start, size, mmap.MADV_DONTNEED if is_on_disk(tensor) else _MADV_PAGEOUT)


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
