"""Writes a folder under a hidden name, so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager

from sparkdl.errors import DiskFull, SparkdlError
from sparkdl.storage.files import Storage, disk_full, explained_errors
from sparkdl.storage.moving import finish_move, is_moving, move_into_place
from sparkdl.storage.paths import (
    PREVIOUS_ENDING,
    display,
    draft_stem,
    drafted_name,
    sibling,
    temporary_sibling,
)

#: An empty file in a draft's hidden folder. Whoever clears the draft deletes it first.
_MARKER = "in-progress"


@contextmanager
def scratch_beside(storage: Storage, target: str) -> Iterator[str]:
    """Gives a free path beside `target`, and afterwards deletes what `target` does not need."""
    hidden_folder = temporary_sibling(target)
    draft = f"{hidden_folder}/draft"
    try:
        with explained_errors("write", target):
            storage.publish(f"{hidden_folder}/{_MARKER}", b"")
            yield draft
    except DiskFull:
        raise disk_full(target) from None
    finally:
        if not is_moving(storage, draft, target):
            storage.delete(hidden_folder)


@contextmanager
def drafting(storage: Storage, target: str) -> Iterator[str]:
    """Gives a free path, whose content replaces `target` unless the block raises."""
    clear_drafts(storage, target)
    with scratch_beside(storage, target) as draft:
        yield draft
        # Spark recreates deleted folders, so only the marker shows that the draft was not cleared.
        if not storage.exists(sibling(draft, _MARKER)):
            raise SparkdlError(
                f"another run has begun to write {display(target)}, and has cleared this run's "
                "draft. Give each run an output of its own."
            )
        if storage.renames_folders_whole(target):
            storage.replace(draft, target)
        else:
            move_into_place(storage, draft, target)


def clear_drafts(storage: Storage, target: str) -> None:
    """Removes what a killed run left beside `target`.

    If that run had set the old `target` aside and not yet replaced it, the old one is put back.
    If it had begun to move its draft's files into `target`, the rest of them are moved.
    """
    finish_move(storage, target)
    folder = sibling(target, "").removesuffix("/")
    for name in storage.names(folder):
        if drafted_name(name) != draft_stem(target):
            continue
        leftover = sibling(target, name)
        if name.endswith(PREVIOUS_ENDING) and not storage.exists(target):
            storage.rename(leftover, target)
            continue
        if storage.is_folder(leftover):
            storage.delete(f"{leftover}/{_MARKER}")
        storage.delete(leftover)
