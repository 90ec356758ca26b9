"""Finds the files that travel with a script."""

import os
from collections import deque
from pathlib import Path

from sparkdl.logs import log
from sparkdl.storage.paths import display

_CODE_ENDINGS = (".py", ".so", ".sh")
_SETTINGS_ENDINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".txt")
#: A larger file with such an ending is taken for data, and so is a subfolder with more entries.
_MOST_SETTINGS_BYTES = 1 << 20
_MOST_FOLDER_ENTRIES = 1000
#: A script may lie in a home folder, so the search has limits.
_MOST_ENTRIES = 100_000
_MOST_BYTES = 100 << 20
#: A folder that has one of these is a Python environment.
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta", ".dist-info")


def source_files(top: Path, left_out: Path | None) -> list[Path]:
    """The code and the small files of settings below a folder, the nearest first.

    Hidden entries, Python environments and the folder `left_out` are passed over.
    """
    found: list[Path] = []
    visited = {left_out.resolve()} if left_out else set()
    waiting = deque([top])
    entry_count = 0
    total_bytes = 0
    while waiting:
        folder = waiting.popleft()
        # Links are followed, and may lead in a circle.
        if folder.resolve() in visited or not os.access(folder, os.R_OK | os.X_OK):
            continue
        visited.add(folder.resolve())
        names = sorted(os.listdir(folder))
        entry_count += len(names)
        if folder != top and not _may_have_sources(names):
            continue
        for path in (folder / name for name in names if not name.startswith(".")):
            if os.path.isdir(path):
                waiting.append(path)
            elif _is_source(path):
                found.append(path)
                total_bytes += path.stat().st_size
        if waiting and (entry_count > _MOST_ENTRIES or total_bytes > _MOST_BYTES):
            log.warning(
                "%s is too large to search, so only the nearest %d of its source files go to the "
                "executors. Give the script a folder of its own, or name the rest in `files`.",
                display(str(top)),
                len(found),
            )
            break
    return found


def _may_have_sources(names: list[str]) -> bool:
    if any(name.endswith(_ENVIRONMENT_SIGNS) for name in names):
        return False
    return len(names) <= _MOST_FOLDER_ENTRIES or "__init__.py" in names


def _is_source(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    if path.suffix in _SETTINGS_ENDINGS:
        return path.stat().st_size <= _MOST_SETTINGS_BYTES
    return path.suffix in _CODE_ENDINGS
