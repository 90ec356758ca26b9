"""Where a source's records are, and of which kind the source is."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["lmdb", "images", "hdf5", "custom", "frame", "sequence"]


@dataclass(frozen=True)
class Origin:
    kind: Kind
    #: The database, folder or file. For "images" it is the folder, and may be empty.
    path: str
    label_file: str | None = None
    #: A DataFrame's format, or the class of a user's reader.
    reader: str = "parquet"
    select: tuple[str, ...] = ()
    #: Whether a record is taken for an encoded image, if it does not say so itself.
    encoded: bool = False
    #: The heading or the number of a list's column of labels, or the name of a DataFrame's.
    label_column: str | None = None
