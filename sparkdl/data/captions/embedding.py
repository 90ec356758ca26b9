"""What a task does to make the rows that an LRCN net reads, and to check them beforehand."""

import os
import socket
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparkdl.data.captions.vocabulary import UNKNOWN_ID, Vocabulary, to_sentences
from sparkdl.data.captions.words import split_words
from sparkdl.data.images.decoding import REDUCTIONS, decode_image, read_header
from sparkdl.errors import BadRecord, SparkdlError
from sparkdl.storage.files import explained_errors
from sparkdl.storage.paths import local_path


class SourceRow(NamedTuple):
    id: str | None
    file: str | None
    height: int | None
    width: int | None
    caption: str | None
    #: For a Hadoop URI, the file's bytes, or None if Spark has not found it.
    content: bytes | None


@dataclass
class Survey:
    """What a look at the rows has found, without reading their images."""

    #: The counts of "rows", "missing", "cut", "wordless", "words" and "unknown".
    counts: Counter[str] = field(default_factory=Counter)
    most_words: int = 0
    #: The error for one of the rows whose image is missing.
    missing_example: str | None = None

    def add(self, other: "Survey") -> "Survey":
        self.counts += other.counts
        self.most_words = max(self.most_words, other.most_words)
        self.missing_example = self.missing_example or other.missing_example
        return self


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """Its methods take the rows of one partition, which have the fields of a SourceRow."""

    #: An absolute local path, or a Hadoop URI.
    image_root: str
    #: Without one, the rows get no sentences.
    vocabulary: Vocabulary | None = None
    caption_length: int = 0
    #: Whether an image becomes a list of signed bytes, which JSON can hold.
    lists_bytes: bool = False

    def survey(self, rows: Iterable[Any]) -> Iterator[Survey]:
        found = Survey()
        for row in map(self._checked, rows):
            found.counts["rows"] += 1
            if not self._has_image(row):
                found.counts["missing"] += 1
                found.missing_example = found.missing_example or self._describe_missing(row)
            if self.vocabulary:
                ids = self.vocabulary.ids_of(split_words(row.caption or ""))
                found.most_words = max(found.most_words, len(ids))
                found.counts.update(
                    cut=int(len(ids) >= self.caption_length),
                    wordless=int(not ids),
                    words=len(ids),
                    unknown=ids.count(UNKNOWN_ID),
                )
        yield found

    def embed(self, rows: Iterable[Any]) -> Iterator[tuple[object, ...]]:
        """Yields the id, the data, the label and any sentences of each row."""
        for row in map(self._checked, rows):
            values = (row.id, self._data(row), 0)
            if self.vocabulary:
                ids = self.vocabulary.ids_of(split_words(row.caption or ""))
                yield *values, *to_sentences(ids, self.caption_length)
            else:
                yield values

    def _checked(self, values: Any) -> SourceRow:
        row = SourceRow(*values)
        needed = ("id", "file", "caption") if self.vocabulary else ("id", "file")
        for name in needed:
            if getattr(row, name) is None:
                raise SparkdlError(
                    f'"{name}" is null in the row of {row.id or row.file}. Fill it in, or leave '
                    f'out such rows with .dropna(subset=["{name}"]).'
                )
        return row

    def _data(self, row: SourceRow) -> tuple[int, int, object]:
        """Returns the height, the width and the file, which is only decoded to check it."""
        content = self._read(row)
        try:
            header = read_header(content)
            decode_image(content, 3, follow_exif=False, reduction=max(REDUCTIONS))
        except BadRecord as error:
            raise SparkdlError(
                f"{self._path(row)}, the image of the id {row.id}: {error}"
            ) from None
        image = array("b", content).tolist() if self.lists_bytes else content
        return row.height or header.height, row.width or header.width, image

    def _read(self, row: SourceRow) -> bytes:
        if not self._has_image(row):
            raise SparkdlError(self._describe_missing(row))
        if row.content is not None:
            return bytes(row.content)
        with explained_errors("read", self._path(row)), open(self._path(row), "rb") as file:
            return file.read()

    def _has_image(self, row: SourceRow) -> bool:
        if self._is_local():
            return os.path.isfile(self._path(row))
        return row.content is not None

    def _describe_missing(self, row: SourceRow) -> str:
        if self._is_local():
            cause = f"does not exist on {socket.gethostname()}"
            fix = "Give the folder that holds the images, at a path or URI that all executors see"
        else:
            cause = 'does not exist, is empty, or is hidden from Spark by a leading "_" or "."'
            fix = "Give the folder that holds the images"
        return (
            f"{self._path(row)}, the image of the id {row.id}, {cause}. {fix}, or leave out the "
            "rows that have none."
        )

    def _is_local(self) -> bool:
        return local_path(self.image_root) is not None

    def _path(self, row: SourceRow) -> str:
        return f"{self.image_root}/{row.file}"
