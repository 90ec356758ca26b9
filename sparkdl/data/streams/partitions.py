"""Columns that are stored in the names of folders, such as "label=3", as Spark and Hive do."""

import datetime
import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from sparkdl.data.streams.stored_files import StoredFile
from sparkdl.errors import SparkdlError, format_names

_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"[+-]?[0-9]+")
_FRACTION = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|NaN|-?Infinity")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def partition_texts(file: StoredFile) -> dict[str, str | None]:
    """The value of each column that the file's folders give."""
    pairs = [folder.split("=", 1) for folder in file.name.split("/")[:-1] if "=" in folder]
    return {unquote(name): None if text == _NULL else unquote(text) for name, text in pairs}


def partition_schema(files: Sequence[StoredFile]) -> pa.Schema:
    """Each column gets the narrowest type that holds all its values."""
    texts: dict[str, set[str | None]] = {name: set() for name in partition_texts(files[0])}
    for file in files:
        values = partition_texts(file)
        if values.keys() != texts.keys():
            raise SparkdlError(
                f"the folders of {file.uri} give the columns {format_names(values)}, but those of "
                f"{files[0].uri} give {format_names(texts)}. Partition all the files alike."
            )
        for name, text in values.items():
            texts[name].add(text)
    return pa.schema({name: _narrowest_type(values) for name, values in texts.items()})


def partition_values(file: StoredFile, schema: pa.Schema) -> dict[str, pa.Scalar]:
    """The values of those columns of `schema` that the file's folders give."""
    values = {}
    for name, text in partition_texts(file).items():
        if name in schema.names:
            kind = schema.field(name).type
            try:
                values[name] = _parsed(text, kind)
            except (ValueError, OverflowError):
                raise SparkdlError(
                    f'the folders of {file.uri} give "{text}" for the column "{name}", which is '
                    f"{kind} in the other files. Give it one type in all of them."
                ) from None
    return values


def _narrowest_type(texts: set[str | None]) -> pa.DataType:
    is_whole = all(_WHOLE.fullmatch(text) for text in texts if text is not None)
    # A double would merge whole numbers that are too large for int64.
    kinds = [pa.int32(), pa.int64()] if is_whole else [pa.float64(), pa.date32()]
    for kind in kinds:
        try:
            for text in texts:
                _parsed(text, kind)
        except (ValueError, OverflowError):
            continue
        return kind
    return pa.string()


def _parsed(text: str | None, kind: pa.DataType) -> pa.Scalar:
    if text is None or kind in (pa.string(), pa.large_string()):
        return pa.scalar(text, kind)
    if pa.types.is_integer(kind) and _WHOLE.fullmatch(text):
        return pa.scalar(int(text), kind)
    if pa.types.is_floating(kind) and _FRACTION.fullmatch(text):
        return pa.scalar(float(text), kind)
    if pa.types.is_date(kind) and _DATE.fullmatch(text):
        return pa.scalar(datetime.date.fromisoformat(text), kind)
    raise ValueError(text)
