"""The folder of PNG files that `sparkdl predict` writes for a segmentation net."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from sparkdl.cli.prediction_table import require_images
from sparkdl.errors import format_count
from sparkdl.logs import log
from sparkdl.storage.drafts import drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, display, local_path
from sparkdl.storage.protection import (
    ReadPaths,
    prepare_output_folder,
    refuse_existing,
    refuse_to_replace,
)
from sparkdl.storage.spreadsheets import to_csv

if TYPE_CHECKING:
    from sparkdl.data.records import Dataset
    from sparkdl.models.caffe.locating.locator import Locator, Row

_INDEX = "_masks.csv"
_ENDING = ".mask.png"
#: File systems take names of 255 bytes, and a name also needs room for its ending and its draft.
_MAX_NAME_BYTES = 200


def check_mask_folder(
    storage: Storage, output: str, read: ReadPaths, source: str, overwrite: bool
) -> None:
    """Fails now if the folder could not be written, or should not be."""
    # Inside the source, the masks would be taken for images by the next run.
    read = replace(read, tables=[*read.tables, source])
    holds_masks = storage.exists(f"{absolute(output)}/{_INDEX}")
    prepare_output_folder(storage, output, read, overwrite, _ENDING if holds_masks else None)


def protect_input_images(storage: Storage, output: str, dataset: "Dataset") -> None:
    """Fails if the folder to replace holds one of the job's own images, such as an earlier mask."""
    if not storage.exists(output):
        return
    for path in filter(None, map(dataset.file_of, range(len(dataset)))):
        # A link of any name may lead to a mask.
        target = os.path.realpath(path) if local_path(path) else path
        if target.endswith(_ENDING) and storage.contains(output, target):
            refuse_to_replace(storage, output, ReadPaths([target]), "-output", _ENDING)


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
        storage.publish(f"{draft}/{_INDEX}", to_csv([*locator.table_header, "mask"], index))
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
    name = f"{stem}{_ENDING}"
    copies = 1
    while name.casefold() in taken:
        copies += 1
        name = f"{stem}-{copies}{_ENDING}"
    taken.add(name.casefold())
    return name
