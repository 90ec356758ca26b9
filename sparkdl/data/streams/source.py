"""Shards, by which a user names files that trainers stream."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from sparkdl.config.settings import byte_size, choice
from sparkdl.data.streams.formats import PARQUET, WEBDATASET
from sparkdl.errors import SettingError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

DEFAULT_CACHE_SIZE = "4g"


class Shards:
    """Files that trainers read themselves, from a local path, S3 or HDFS. Give it to `fit`.

    ImageClassifier(...).fit(Shards("s3a://photos/train", validation="s3a://photos/val"))

    `path` and `validation` are each a file, a folder, a pattern, or a list of those. `format` is
    "parquet" or "webdataset". `cacheSize` is the most that each trainer keeps on its local disk.
    Nothing is read until a fit begins.
    """

    __module__ = "sparkdl"

    def __init__(
        self,
        path: Paths,
        format: str = PARQUET,
        *,
        validation: Paths | None = None,
        cacheSize: int | str = DEFAULT_CACHE_SIZE,
    ) -> None:
        self._paths: list[str] = _checked("path", _paths, path)
        self._format: str = _checked("format", choice(PARQUET, WEBDATASET), format)
        self._validation_paths: list[str] = []
        if validation is not None:
            self._validation_paths = _checked("validation", _paths, validation)
        self._cache_bytes: int = _checked("cacheSize", byte_size, cacheSize)

    def __repr__(self) -> str:
        validation = f", validation={self._validation_paths!r}" if self._validation_paths else ""
        return (
            f"Shards({self._paths!r}, {self._format!r}{validation}, cacheSize={self._cache_bytes})"
        )


def _checked(name: str, convert: Callable[[Any], Any], value: object) -> Any:
    try:
        return convert(value)
    except SettingError as error:
        raise SettingError(f"the {name} of Shards {error}") from None


def _paths(value: object) -> list[str]:
    given = value if isinstance(value, list | tuple) else [value]
    paths = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    if not (paths and all(isinstance(each, str) and each for each in paths)):
        raise SettingError(f"must be a path or a list of paths, not {value!r}.")
    return list(map(str, paths))
