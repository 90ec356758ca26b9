"""Carries files from the driver to the nodes, as JSON values of a bounded size."""

import base64
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sparkdl.storage.files import explained_errors

#: The most bytes of files in one message, either way.
PIECE_BYTES = 4 << 20

Piece = dict[str, Any]


def in_batches(files: Mapping[str, str]) -> Iterator[list[Piece]]:
    """`files` has the driver's file for each path in a node's folder."""
    batch: list[Piece] = []
    size = 0
    for path, source in files.items():
        for piece in _pieces(path, source):
            batch.append(piece)
            size += len(path) + len(piece["data"])
            if size >= PIECE_BYTES:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch


def write_pieces(folder: str, pieces: list[Piece]) -> None:
    """Files keep their times, since scripts often take the newest for their checkpoint.

    A subfolder gets the time of the last file that is written below it.
    """
    for piece in pieces:
        path = Path(folder, piece["path"])
        with explained_errors("write", str(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(base64.b64decode(piece["data"]))
            if piece["executable"]:
                path.chmod(0o755)
            for each in (path, *path.parents[: piece["path"].count(os.sep)]):
                os.utime(each, ns=(piece["changed_ns"], piece["changed_ns"]))


def _pieces(path: str, source: str) -> Iterator[Piece]:
    with explained_errors("read", source), open(source, "rb") as file:
        status = os.fstat(file.fileno())
        # An empty file has one piece too.
        for _ in range(0, max(1, status.st_size), PIECE_BYTES):
            yield {
                "path": path,
                "data": base64.b64encode(file.read(PIECE_BYTES)).decode(),
                "executable": bool(status.st_mode & 0o100),
                "changed_ns": status.st_mtime_ns,
            }
