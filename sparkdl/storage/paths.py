"""Paths as users write them, and the names of drafts."""

import os
import re
import secrets
from pathlib import PurePath
from urllib.parse import unquote

from sparkdl.errors import SparkdlError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
#: The ending of an output that has been set aside while a new one takes its place.
PREVIOUS_ENDING = ".previous"
_DRAFT_NAME = re.compile(r"\.sparkdl-[0-9a-f]{12}-(.*)\.(?:tmp|previous)", re.DOTALL)


def local_path(path: str) -> str | None:
    """Returns the path on disk that a plain path or a `file:` URI names. Other URIs give None."""
    if not path.startswith("file:"):
        return None if _SCHEME.match(path) else os.path.expanduser(path)
    rest = re.sub(r"^//(localhost)?(?=/)", "", path.removeprefix("file:"))
    if rest.startswith("//"):
        raise SparkdlError(
            f"{path} names a host. Write file:///{rest[2:]} for an absolute path, "
            f"or file:{rest[2:]} for a relative one."
        )
    # Hadoop takes %20 literally and Python's as_uri() writes it for a space. Both are in use.
    decoded = unquote(rest)
    if os.path.exists(rest):
        return rest
    if os.path.isdir(os.path.dirname(rest) or ".") and not os.path.exists(decoded):
        return rest
    return decoded


def absolute(path: str) -> str:
    """Returns a local path as an absolute plain one, and any other URI with no trailing slash."""
    local = local_path(path)
    return path.rstrip("/") if local is None else os.path.abspath(local)


def sibling(path: str, name: str) -> str:
    """Returns the path of `name` in the folder that holds `path`."""
    return f"{absolute(path).rpartition('/')[0]}/{name}"


def base_name(path: str) -> str:
    return absolute(path).rpartition("/")[2]


def draft_stem(path: str) -> str:
    """Returns the name of `path`, cut short enough to fit in the name of its draft."""
    return os.fsencode(base_name(path))[:150].decode(errors="ignore")


def temporary_sibling(path: str, ending: str = ".tmp") -> str:
    """Returns a hidden, unused path in the same folder, from which a rename is atomic."""
    return sibling(path, f".sparkdl-{secrets.token_hex(6)}-{draft_stem(path)}{ending}")


def drafted_name(name: str) -> str | None:
    """Returns the name that a `temporary_sibling` was made for, or None if `name` is no draft's.

    For the draft of a draft, it returns the name of the final file.
    """
    match = _DRAFT_NAME.fullmatch(name)
    if not match:
        return None
    return drafted_name(match[1]) or match[1]


def contains(folder: str, path: str) -> bool:
    """Returns whether `path` is `folder` or lies inside it, by its name or through a link."""
    return any(_lies_in(outer, inner) for outer in _spellings(folder) for inner in _spellings(path))


def _spellings(path: str) -> set[str]:
    """Returns the absolute paths that `path` may mean.

    Python resolves "link/.." by its text, and the system by following the link. Both are in use.
    """
    local = local_path(path)
    if local is None:
        return {absolute(path)}
    return {absolute(path), os.path.realpath(absolute(path)), os.path.realpath(local)}


def _lies_in(outer: str, inner: str) -> bool:
    if f"{inner}/".startswith(f"{outer.rstrip('/')}/"):
        return True
    if not (os.path.isabs(inner) and os.path.exists(outer)):
        return False
    # A second mount, or a disk that ignores case, gives one folder several real paths.
    places = [inner, *map(str, PurePath(inner).parents)]
    return any(os.path.exists(place) and os.path.samefile(outer, place) for place in places)


def display(path: str) -> str:
    """Returns `path` for a message. It is relative if it lies in the working directory."""
    full = absolute(path)
    return full.removeprefix(os.getcwd().rstrip("/") + "/")
