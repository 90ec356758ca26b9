"""What can be seen of a script's files from outside its processes."""

import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from stat import S_ISREG
from typing import NamedTuple

import psutil


class Version(NamedTuple):
    """It tells one content of a file from the next."""

    inode: int
    size: int
    changed_ns: int

    @staticmethod
    def of(status: os.stat_result) -> "Version":
        return Version(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass
class Listing:
    """What lies below a folder, by relative paths. A link to a file counts as a copy of it."""

    files: dict[str, Version] = field(default_factory=dict)
    links_to_folders: list[str] = field(default_factory=list)

    @staticmethod
    def of(folder: str) -> "Listing":
        found = Listing()
        for place, subfolders, names in os.walk(folder):
            for path in (os.path.join(place, name) for name in subfolders):
                if os.path.islink(path):
                    found.links_to_folders.append(os.path.relpath(path, folder))
            for path in (os.path.join(place, name) for name in names):
                with suppress(OSError):
                    status = os.stat(path)
                    if S_ISREG(status.st_mode):
                        found.files[os.path.relpath(path, folder)] = Version.of(status)
        return found


@dataclass
class OpenFiles:
    """The files that a script has open for writing, by their paths from a folder."""

    #: For each file, the ids of the guards whose processes are writing it.
    written: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    #: The files that are open only for appending.
    logs: set[str] = field(default_factory=set)

    @staticmethod
    def below(trainer_pids: Iterable[int], folder: str) -> "OpenFiles":
        found = OpenFiles()
        for trainer_pid in trainer_pids:
            for guard in _children(trainer_pid, recursive=False):
                for process in (guard, *_children(guard.pid, recursive=True)):
                    found._add(process, guard.pid, folder)
        return found

    def _add(self, process: psutil.Process, guard_pid: int, folder: str) -> None:
        with suppress(psutil.Error):
            for file in process.open_files():
                path = os.path.relpath(file.path, folder)
                # Only Linux tells the mode.
                mode = getattr(file, "mode", "w")
                if mode.startswith("a"):
                    self.logs.add(path)
                elif mode != "r":
                    self.written[path].add(guard_pid)


def is_whole_zip(path: str, version: Version) -> bool | None:
    """torch, NumPy and Keras write zips, whose end shows that they are whole.

    Returns None for a file that is no zip, or that no longer has this version.
    """
    with suppress(OSError), open(path, "rb") as file:
        if file.read(4) == b"PK\x03\x04":
            has_end = zipfile.is_zipfile(file)
            return has_end if Version.of(os.fstat(file.fileno())) == version else None
    return None


def _children(pid: int, recursive: bool) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=recursive)
    return []
