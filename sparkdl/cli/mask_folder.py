"""The folder of PNG files that `sparkdl predict` writes for a segmentation net."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from sparkdl.cli.prediction_table import require_images
from sparkdl.errors import format_count
from sparkdl.logs import log
from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, display
from sparkdl.storage.protection import (
    MASK_ENDING,
    MASK_INDEX,
    ReadPaths,
    refuse_existing,
    refuse_to_replace,
)
from sparkdl.storage.spreadsheets import to_csv

if TYPE_CHECKING:
    from sparkdl.models.caffe.locating.locator import Locator, Row

#: File systems take names of 255 bytes, and a name also needs room for its ending and its draft.
_MAX_NAME_BYTES = 200


def check_mask_folder(
    storage: Storage, output: str, read: ReadPaths, source: str, overwrite: bool
) -> None:
    """Fails now if the folder could not be written, or should not be."""
    # Inside the source, the masks would be taken for images by the next run.
    read = replace(read, paths=[*read.paths, "."], tables=[*read.tables, source])
    refuse_to_replace(storage, output, read, "-output")
    clear_drafts(storage, output)
    if not overwrite:
        refuse_existing(storage, output, "-output")
    storage.check_writable(output)


def write_mask_folder(
    output: str, storage: Storage, locator: "Locator", rows: Iterable["Row"], overwrite: bool
) -> None:
    """Writes each image's mask, and a table that says which is whose and what classes it has."""
    taken: set[str] = set()
    index = []
    with drafting(storage, absolute(output)) as draft:
        for row in rows:
            name = _free_name(row["path"], taken)
            storage.publish(f"{draft}/{name}", bytes(row["mask"]))
            index += [[*cells, name] for cells in locator.table_rows(row)]
        require_images(len(taken))
        index.sort(key=lambda cells: str(cells[-1]))
        storage.publish(f"{draft}/{MASK_INDEX}", to_csv([*locator.table_header, "mask"], index))
        if not overwrite:
            refuse_existing(storage, output, "-output")
    log.info("Wrote the masks of %s to %s.", format_count(len(taken), "image"), display(output))


def _free_name(record_id: str, taken: set[str]) -> str:
    """Returns a relative path that is like the id, and adds it to `taken`.

    An id may be any text, so the path is made to stay inside the folder on any file system.
    """
    parts = [part for part in record_id.split("/") if part.strip(".")]
    safe_parts = [re.sub(r"[^\w .,()+=@-]", "_", part) for part in parts]
    short_parts = [part.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") for part in safe_parts]
    stem = "/".join(short_parts) or "_"
    name = f"{stem}{MASK_ENDING}"
    copies = 1
    while name.casefold() in taken:
        copies += 1
        name = f"{stem}-{copies}{MASK_ENDING}"
    taken.add(name.casefold())
    return name
