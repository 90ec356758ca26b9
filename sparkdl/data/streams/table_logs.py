"""Refuses the files of a table whose log says which of them count."""

import os
from collections.abc import Iterable
from contextlib import suppress

from pyarrow import fs

from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.errors import SparkdlError
from sparkdl.storage.paths import local_path

_OUTDATED = "whose files may have rows that are deleted or outdated"
#: What a folder holds if it has an entry of that name.
_HELD = {
    "_delta_log": f"a Delta table, {_OUTDATED}",
    ".hoodie": f"a Hudi table, {_OUTDATED}",
    # Hudi's partitions need not be named like "day=1".
    ".hoodie_partition_metadata": f"a partition of a Hudi table, {_OUTDATED}",
    "_spark_metadata": (
        "the output of Structured Streaming, where the files of failed batches may repeat rows"
    ),
}


def refuse_logs_among(folder: str, names: Iterable[str]) -> None:
    """`names` are those of the folder's own entries."""
    for name in names:
        if name in _HELD:
            raise SparkdlError(
                f"{folder} holds {_HELD[name]}. Read it as a DataFrame, and fit on that or write "
                "it as plain parquet."
            )


def refuse_logs_around(folder: str, access: FileAccess) -> None:
    """Looks in the folder, and goes up for as long as it is in a partition such as "day=1"."""
    if local_path(folder) is not None:
        folder = os.path.realpath(folder or "/")
    while True:
        refuse_logs_among(folder, [name for name in _HELD if _is_seen(f"{folder}/{name}", access)])
        folder, _, name = folder.rpartition("/")
        if "=" not in name:
            return


def _is_seen(uri: str, access: FileAccess) -> bool:
    """A user may be allowed to read one partition and nothing above it, so errors are no fault."""
    system, path = access.resolve(uri)
    with suppress(OSError):
        return bool(system.get_file_info(path).type != fs.FileType.NotFound)
    return False
