"""Tunes how a trainer's process manages its memory."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def huge_pages_environment() -> dict[str, str]:
    """Variables with which a new process uses transparent huge pages, from glibc 2.35 on."""
    return {} if "GLIBC_TUNABLES" in os.environ or _is_tuned() else {"GLIBC_TUNABLES": _HUGE_PAGES}


def keep_freed_memory() -> None:
    """Keep up to 1 GiB of freed memory for reuse, unless the user has tuned malloc.

    By default glibc hands each large tensor back to the kernel, and the next step pays a page
    fault for every 4 KiB of it.
    """
    if _is_tuned() or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Older versions refuse a threshold above 32 MiB.
    if mallopt(_M_MMAP_THRESHOLD, 512 << 20) or mallopt(_M_MMAP_THRESHOLD, 32 << 20):
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """Hand each freed tensor of 1 MiB or more back to the kernel, unless the user has tuned malloc.

    By default glibc learns to keep those of up to 32 MiB, and the gaps among them add up.
    """
    if not _is_tuned() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def trim_heap() -> None:
    """Hand the gaps in the heap back to the kernel."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def share_arenas() -> None:
    """Saves address space. By default glibc reserves 64 MiB of it for each thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


@contextmanager
def importing() -> Iterator[None]:
    """Python's collector pauses inside, and afterwards passes over all that exists.

    Importing torch makes a million objects that live on, and searching them for garbage again and
    again takes a large part of a trainer's start.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _is_tuned() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "").replace(_HUGE_PAGES, "")
    return "glibc.malloc" in tunables or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
