"""Finds the files that a file's path, a folder or a pattern stands for."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from pyarrow import fs

from sparkdl.data.splits import find_split
from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.data.streams.stored_files import StoredFile, in_parallel, modification_time, retried
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.storage.paths import absolute

#: Gives the access for a URI.
AccessOf = Callable[[str], FileAccess]

_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")
#: The folders of table formats, whose logs say which of the files are current.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


def list_files(
    paths: Sequence[str], access_of: AccessOf, is_data: Callable[[str], bool], kind: str
) -> list[StoredFile]:
    """The files of each path in turn, by name. Hidden files and those of no bytes are left out.

    `is_data` chooses by name among the files of a folder or a pattern. `kind` is for messages.
    """
    places = []
    accesses: dict[str, FileAccess] = {}
    for uri in (absolute(each) for path in paths for each in expand_braces(path)):
        # Asking Spark is slow, and one answer serves a whole bucket or cluster.
        server = "/".join(uri.split("/")[:3])
        if server not in accesses:
            accesses[server] = access_of(uri)
        places.append((uri, accesses[server]))
    found = in_parallel(lambda place: _files_at(*place, is_data, kind), places)
    files: dict[str, StoredFile] = {}
    for file in (each for of_place in found for each in of_place):
        if file.uri in files:
            raise SparkdlError(f"{file.uri} is named twice among the paths. Name each file once.")
        files[file.uri] = file
    return [file for file in files.values() if file.size]


def expand_braces(path: str) -> list[str]:
    """Expands "{08..10}" and "{a,b}", as a shell does."""
    if match := _RANGE.search(path):
        numbers = range(int(match[1]), int(match[2]) + 1)
        choices = [str(number).zfill(len(match[1])) for number in numbers]
    elif match := _CHOICES.search(path):
        choices = match[1].split(",")
    else:
        return [path]
    if not choices:
        raise SparkdlError(f"the range in {path} is empty. Put the lower number first.")
    expanded = [path[: match.start()] + choice + path[match.end() :] for choice in choices]
    return [each for one in expanded for each in expand_braces(one)]


def find_file(uri: str, access: FileAccess) -> StoredFile | None:
    info = _info(uri, access)
    return _stored(info, uri, info.base_name, access) if info.is_file else None


def _files_at(
    uri: str, access: FileAccess, is_data: Callable[[str], bool], kind: str
) -> list[StoredFile]:
    info = _info(uri, access)
    if info.is_file:
        return [_stored(info, uri, info.base_name, access)]
    if info.type == fs.FileType.Directory:
        files = _files_below(uri, access)
    elif _WILDCARD.search(uri):
        files = _matching_files(uri, access)
    else:
        raise SparkdlError(f"there is no file or folder {uri}.")
    for file in files:
        _refuse_table(uri, file)
    files = [file for file in files if not _is_hidden(file.name) and is_data(file.name)]
    if not files:
        raise SparkdlError(f"{uri} has no {kind}. Check the path and the format.")
    _warn_of_splits(uri, files)
    return sorted(files, key=lambda file: file.name)


def _matching_files(pattern: str, access: FileAccess) -> list[StoredFile]:
    """A folder that matches stands for all the files below it."""
    parts = pattern.split("/")
    first = next(place for place, part in enumerate(parts) if _WILDCARD.search(part))
    root = "/".join(parts[:first])
    if _info(root or "/", access).type != fs.FileType.Directory:
        raise SparkdlError(f"there is no folder {root}.")
    return [
        replace(file, name=file.uri.removeprefix(f"{root}/"))
        for file in _matches_below(root, parts[first:], access)
    ]


def _matches_below(folder: str, parts: Sequence[str], access: FileAccess) -> list[StoredFile]:
    """It lists one level at a time, so that folders which cannot match are not searched."""
    if not parts:
        return _files_below(folder, access)
    files = _matches_below(folder, parts[1:], access) if parts[0] == "**" else []
    if list(parts) == ["**"]:
        return files
    for name, info in _entries(folder, access, recursive=False):
        uri = f"{folder}/{name}"
        is_folder = info.type == fs.FileType.Directory
        if parts[0] == "**":
            files += _matches_below(uri, parts, access) if is_folder else []
        elif fnmatch.fnmatchcase(name, parts[0]) and is_folder:
            files += _matches_below(uri, parts[1:], access)
        elif fnmatch.fnmatchcase(name, parts[0]) and len(parts) == 1:
            files.append(_stored(info, uri, name, access))
    return list({file.uri: file for file in files}.values())


def _files_below(folder: str, access: FileAccess) -> list[StoredFile]:
    entries = _entries(folder, access, recursive=True)
    return [
        _stored(info, f"{folder}/{name}", name, access) for name, info in entries if info.is_file
    ]


def _entries(folder: str, access: FileAccess, recursive: bool) -> list[tuple[str, fs.FileInfo]]:
    """What the folder holds, each with its path below the folder."""
    system, path = access.resolve(folder or "/")
    selector = fs.FileSelector(path, recursive=recursive)
    infos = retried(lambda: system.get_file_info(selector), folder)
    return [(info.path.partition(f"{path.rstrip('/')}/")[2], info) for info in infos]


def _info(uri: str, access: FileAccess) -> fs.FileInfo:
    system, path = access.resolve(uri)
    return retried(lambda: system.get_file_info(path), uri)


def _stored(info: fs.FileInfo, uri: str, name: str, access: FileAccess) -> StoredFile:
    return StoredFile(uri, name, info.size, modification_time(info, uri), access)


def _is_hidden(name: str) -> bool:
    """As in Spark, a folder such as "_year=2020" is a partition and is not hidden."""
    return any(
        part.startswith(".") or (part.startswith("_") and "=" not in part)
        for part in name.split("/")
    )


def _warn_of_splits(uri: str, files: Sequence[StoredFile]) -> None:
    """Data sets are often published with their parts in one folder."""
    by_stem = {re.sub(r"\d+", "", file.name): file.name for file in files}
    if split := find_split(by_stem):
        log.warning(
            "%s has both %s and %s, and all its files are read as one set of rows. To keep the "
            "parts apart, name each by its own folder or by a pattern.",
            uri,
            by_stem[split.training],
            by_stem[split.test],
        )


def _refuse_table(uri: str, file: StoredFile) -> None:
    for part in file.name.split("/"):
        if part in _TABLE_LOGS:
            raise SparkdlError(
                f"{uri} holds a {_TABLE_LOGS[part]} table, whose files may have rows that are "
                "deleted or outdated. Read it as a DataFrame, and fit on that or write it as "
                "plain parquet."
            )
