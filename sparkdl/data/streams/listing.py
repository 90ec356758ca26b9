"""Finds the files that a file's path, a folder or a pattern stands for."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from pyarrow import fs

from sparkdl.data.splits import find_split
from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.data.streams.stored_files import StoredFile, in_parallel, modification_time, retried
from sparkdl.data.streams.table_logs import refuse_logs_among, refuse_logs_around
from sparkdl.errors import SparkdlError, format_count, format_names
from sparkdl.logs import log
from sparkdl.storage.paths import absolute, local_path

#: Gives the access for a URI.
AccessOf = Callable[[str], FileAccess]

_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")
#: A character behind a backslash, or a set of characters that may be negated.
_ESCAPE_OR_SET = re.compile(r"\\(.)|\[(\^?)([^]]+)\]")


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
    roots = {file.uri.removesuffix(f"/{file.name}"): file.access for file in files.values()}
    list(in_parallel(lambda root: refuse_logs_around(*root), roots.items()))
    return list(files.values())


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
    if info.is_file and not info.size:
        raise SparkdlError(
            f"{uri} has no bytes, as after a failed download. Write it again, or leave it out."
        )
    if info.is_file:
        return [_stored(info, uri, info.base_name, access)]
    if info.type == fs.FileType.Directory:
        files = _files_below(uri, access)
    elif _WILDCARD.search(uri):
        files = _matching_files(uri, access)
    else:
        _refuse_dangling_link(uri)
        raise SparkdlError(f"there is no file or folder {uri}.")
    files = [file for file in files if not _is_hidden(file.name) and is_data(file.name)]
    files = _without_empty(uri, sorted(files, key=lambda file: file.name))
    if not files:
        raise SparkdlError(f"{uri} has no {kind}. Check the path and the format.")
    _warn_of_splits(uri, files)
    return files


def _without_empty(uri: str, files: Sequence[StoredFile]) -> list[StoredFile]:
    empty = [file for file in files if not file.size]
    for file in empty:
        _refuse_dangling_link(file.uri)
    if empty:
        log.warning(
            "%s has %s of no bytes, which the fit leaves out: %s. If a download or a copy has "
            "failed, repeat it.",
            uri,
            format_count(len(empty), "file"),
            format_names([file.name for file in empty], 3),
        )
    return [file for file in files if file.size]


def _refuse_dangling_link(uri: str) -> None:
    path = local_path(uri)
    if path and _is_dangling(path):
        raise SparkdlError(
            f"{uri} is a link to {os.readlink(path)}, which does not exist. Restore that, or "
            "remove the link."
        )


def _is_dangling(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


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
    entries = _entries(folder, access, recursive=False)
    for name, info in entries:
        if _is_hidden(name):
            continue
        uri = f"{folder}/{name}"
        is_folder = info.type == fs.FileType.Directory
        if parts[0] == "**":
            files += _matches_below(uri, parts, access) if is_folder else []
        elif not _matches(name, parts[0]):
            continue
        elif is_folder:
            files += _matches_below(uri, parts[1:], access)
        elif len(parts) == 1 or info.type == fs.FileType.NotFound:
            files.append(_stored(info, uri, name, access))
    if files:
        refuse_logs_among(folder, [name for name, _ in entries])
    return list({file.uri: file for file in files}.values())


def _matches(name: str, pattern: str) -> bool:
    """As in Hadoop, "[^0]" means the same as "[!0]", and a backslash makes a character literal."""

    def for_fnmatch(match: re.Match[str]) -> str:
        escaped, negation, members = match.groups()
        if escaped:
            return glob.escape(escaped)
        return f"[!{members}]" if negation else match[0]

    return fnmatch.fnmatchcase(name, _ESCAPE_OR_SET.sub(for_fnmatch, pattern))


def _files_below(folder: str, access: FileAccess) -> list[StoredFile]:
    files = []
    for name, info in _entries(folder, access, recursive=True):
        parent, _, base_name = name.rpartition("/")
        if not _is_hidden(parent):
            refuse_logs_among(f"{folder}/{parent}".rstrip("/"), [base_name])
        if info.type in (fs.FileType.File, fs.FileType.NotFound):
            files.append(_stored(info, f"{folder}/{name}", name, access))
    return files


def _entries(folder: str, access: FileAccess, recursive: bool) -> list[tuple[str, fs.FileInfo]]:
    """What the folder holds, each with its path below the folder. A dangling link is NotFound."""
    system, path = access.resolve(folder or "/")
    selector = fs.FileSelector(path, recursive=recursive)
    infos = retried(lambda: system.get_file_info(selector), folder)
    if isinstance(system, fs.LocalFileSystem):
        inner = [info.path for info in infos if recursive and info.type == fs.FileType.Directory]
        infos += retried(lambda: _dangling_links([path, *inner]), folder)
    return [(info.path.partition(f"{path.rstrip('/')}/")[2], info) for info in infos]


def _dangling_links(folders: Sequence[str]) -> list[fs.FileInfo]:
    """pyarrow leaves them out of a listing."""
    links: list[str] = []
    for folder in folders:
        with suppress(FileNotFoundError), os.scandir(folder) as entries:
            links += [entry.path for entry in entries if entry.is_symlink()]
    return [fs.FileInfo(link, fs.FileType.NotFound) for link in links if _is_dangling(link)]


def _info(uri: str, access: FileAccess) -> fs.FileInfo:
    system, path = access.resolve(uri)
    return retried(lambda: system.get_file_info(path), uri)


def _stored(info: fs.FileInfo, uri: str, name: str, access: FileAccess) -> StoredFile:
    return StoredFile(uri, name, info.size or 0, modification_time(info, uri), access)


def _is_hidden(name: str) -> bool:
    """As in Spark, a folder such as "_year=2020" is a partition and is not hidden.

    A file has the ending "._COPYING_" while `hdfs dfs -put` writes it.
    """
    return name.endswith("._COPYING_") or any(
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
