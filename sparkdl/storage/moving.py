"""Moves a finished draft into place on an object store, where no folder can be renamed in one step.

The files move one by one, and meanwhile the output holds a record of the move. Writing and deleting
that record each take one step. So the output is at any time the old one, the new one, or marked as
incomplete, and a move that was cut short can be finished by another process.
"""

import json
import posixpath
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import PREVIOUS_ENDING, display, sibling, temporary_sibling

#: Spark reads whichever parts a folder has, and does not look for _SUCCESS. The record is JSON
#: under the name of a gzip file, so that Spark fails to read the folder in any format.
INCOMPLETE = "sparkdl-incomplete.gz"
MOVE_VERSION = 1
#: Readers take these files to mean that their folder is whole, so they go first and come last.
_SEALS = frozenset({"_SUCCESS", "sparkdl.json", "config.json"})
_THREADS = 8


@dataclass(frozen=True)
class _Move:
    version: int
    #: The draft's path, from the folder that holds the output.
    draft: str
    #: The draft's files, as relative paths.
    files: list[str]


def move_into_place(storage: Storage, draft: str, target: str) -> None:
    """Replaces `target` with the folder `draft`, which lies below the folder that holds it."""
    move = _Move(
        version=MOVE_VERSION,
        draft=draft.removeprefix(sibling(target, "")),
        files=sorted(storage.walk(draft)),
    )
    # A file cannot hold the record. It is set aside under the name by which it would come back.
    old_file = temporary_sibling(target, PREVIOUS_ENDING)
    if storage.is_file(target):
        storage.rename(target, old_file)
    storage.publish(f"{target}/{INCOMPLETE}", json.dumps(asdict(move)).encode())
    _carry_out(storage, target, move)
    storage.delete(old_file)


def finish_move(storage: Storage, target: str) -> None:
    """Finishes a move into `target`, if one was cut short."""
    if move := _read_record(storage, target):
        _carry_out(storage, target, move)


def is_moving(storage: Storage, draft: str, target: str) -> bool:
    """Returns whether `target` still needs files from `draft`."""
    move = _read_record(storage, target)
    return move is not None and sibling(target, move.draft) == draft


def refuse_incomplete(storage: Storage, folder: str) -> None:
    if storage.exists(f"{folder}/{INCOMPLETE}"):
        raise SparkdlError(
            f"{display(folder)} is incomplete: a job is moving its files into place, or was killed "
            "while it did. If so, give this path to a job or to save() as its output, without "
            "overwrite. That moves the rest of the files, and then stops."
        )


def _carry_out(storage: Storage, target: str, move: _Move) -> None:
    draft = sibling(target, move.draft)
    # This file says that the old output's files are gone. The record itself is never rewritten,
    # since on some stores it would be missing for a moment.
    cleared_mark = f"{draft}.cleared"
    is_cleared = storage.exists(cleared_mark)
    arrived = set(storage.walk(target)) if is_cleared else set()
    waiting = set(move.files) - arrived
    available = set(storage.walk(draft)) if storage.exists(draft) else set()
    if lost := waiting - available:
        raise SparkdlError(
            f"{display(target)} is incomplete, and cannot be completed, since {display(draft)} no "
            f"longer has {min(lost)}. Delete the output, or give another."
        )
    if not is_cleared:
        old = set(storage.names(target)) - {INCOMPLETE}
        for names in (old & _SEALS, old - _SEALS):
            _for_each(lambda name: storage.delete(f"{target}/{name}"), names)
        storage.publish(cleared_mark, b"")
    for folder in set(map(posixpath.dirname, waiting)) - {""}:
        storage.make_folder(f"{target}/{folder}")
    for names in (waiting - _SEALS, waiting & _SEALS):
        _for_each(lambda name: storage.rename(f"{draft}/{name}", f"{target}/{name}"), names)
    storage.delete(f"{target}/{INCOMPLETE}")


def _for_each(action: Callable[[str], None], names: Iterable[str]) -> None:
    """Each action waits for the store, so several run at once."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(action, sorted(names)))


def _read_record(storage: Storage, target: str) -> _Move | None:
    path = f"{target}/{INCOMPLETE}"
    if storage.renames_folders_whole(target) or not storage.exists(path):
        return None
    try:
        move = _Move(**json.loads(storage.read(path)))
    except (ValueError, TypeError):
        move = None
    if move is None or move.version != MOVE_VERSION:
        raise SparkdlError(
            f"{display(target)} is incomplete, and its {INCOMPLETE} is damaged or from a newer "
            "sparkdl. Upgrade sparkdl, delete the output, or give another."
        )
    return move
