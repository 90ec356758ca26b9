"""Writes a folder under a hidden name, so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager

from sparkdl.errors import DiskFull, SparkdlError
from sparkdl.storage.files import (
    PREVIOUS_ENDING,
    Storage,
    disk_full,
    display,
    draft_stem,
    drafted_name,
    explained_errors,
    sibling,
    temporary_sibling,
)

#: An empty file in a draft's hidden folder. Whoever clears the draft deletes it first.
_MARKER = "in-progress"


@contextmanager
def scratch_beside(storage: Storage, target: str) -> Iterator[str]:
    """A free path on the file system of `target`. Whatever is left there is deleted afterwards."""
    holder = temporary_sibling(target)
    try:
        with explained_errors("write", target):
            storage.publish(f"{holder}/{_MARKER}", b"")
            yield f"{holder}/draft"
    except DiskFull:
        raise disk_full(target) from None
    finally:
        storage.delete(holder)


@contextmanager
def drafting(storage: Storage, target: str) -> Iterator[str]:
    """A free path, which takes the place of `target` if the block ends well."""
    clear_drafts(storage, target)
    with scratch_beside(storage, target) as draft:
        yield draft
        # Spark makes deleted folders again, so a draft that was cleared could look complete.
        if not storage.exists(sibling(draft, _MARKER)):
            raise SparkdlError(
                f"another run has begun to write {display(target)}, and has cleared this run's "
                "draft. Give each run an output of its own."
            )
        storage.replace(draft, target)


def clear_drafts(storage: Storage, target: str) -> None:
    """Remove what a killed run left beside `target`.

    A run that was killed while it exchanged the two has set the old `target` aside. That goes back.
    """
    for name in storage.names(sibling(target, "").removesuffix("/")):
        if drafted_name(name) != draft_stem(target):
            continue
        leftover = sibling(target, name)
        if name.endswith(PREVIOUS_ENDING) and not storage.exists(target):
            storage.rename(leftover, target)
            continue
        if storage.is_folder(leftover):
            storage.delete(f"{leftover}/{_MARKER}")
        storage.delete(leftover)
