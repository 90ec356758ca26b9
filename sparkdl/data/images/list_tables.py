"""Splits a list of images, as people type it and spreadsheets save it, into rows and fields."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

from sparkdl.data.labels import as_number
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.storage.image_names import IMAGE_ENDING, is_image_name

#: How many rows decide what the file's form is.
SAMPLE_ROWS = 200
#: The delimiter of fields that have blanks between them.
BLANKS = ""
LABEL_HEADING = re.compile(r"(class|label|category|target)([ _-]?(s|es|id|idx|index|name|no))?")
FILE_HEADING = re.compile(r"(file|image|img|path|photo|picture).*|.*(file|path|filename)|fname")
#: A word in double quotes, in single quotes, or in none.
_WORD = re.compile(r""""((?:[^"]|"")*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
#: An unquoted line up to the first ending of an image's name, and the rest of the line.
_UP_TO_IMAGE = re.compile(rf"""(?!["'])(.*?{IMAGE_ENDING})(?:\s+(.*))?""", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    fields: list[str]

    def field(self, column: int) -> str:
        return self.fields[column] if column < len(self.fields) else ""


@dataclass(frozen=True)
class Table:
    #: What messages call the list.
    name: str
    #: The line above the first row. It may be a title, and is empty if there is none.
    header: list[str]
    rows: list[Row]
    delimiter: str
    file_column: int

    @cached_property
    def width(self) -> int:
        """The number of fields that most rows have."""
        return Counter(len(row.fields) for row in self.rows[:SAMPLE_ROWS]).most_common(1)[0][0]

    def values(self, column: int) -> list[str]:
        return [row.field(column) for row in self.rows]

    def error(self, row: Row, cause: str) -> SparkdlError:
        return SparkdlError(f"{self.name}, line {row.line}: {cause}")


def read_table(
    text: str, name: str, exists: Callable[[str], bool], label_column: str | None = None
) -> Table:
    """Finds a list's delimiter, header and column of files. `exists` tests a listed path."""
    return _TableReader(name, exists).read(text, label_column)


class _TableReader:
    def __init__(self, name: str, exists: Callable[[str], bool]) -> None:
        self._name = name
        self._is_file = exists

    def read(self, text: str, label_column: str | None) -> Table:
        # Some Windows programs end a file with Ctrl-Z.
        lines = list(enumerate(text.rstrip("\x1a").split("\n"), start=1))
        sample = islice((line for _, line in lines if self._has_content(line)), SAMPLE_ROWS)
        delimiter = self._delimiter(list(sample))
        if delimiter != BLANKS:
            lines = _with_quoted_lines_joined(lines, delimiter)
        rows = [
            Row(number, self._split(line, delimiter))
            for number, line in lines
            if self._has_content(line)
        ]
        if delimiter == "\t":
            rows = self._without_aligning_tabs(rows)
        header, rows = self._take_header(rows)
        file_column = self._file_column(header, rows[:SAMPLE_ROWS], label_column)
        return Table(self._name, header, rows, delimiter, file_column)

    def _exists(self, path: str) -> bool:
        return self._is_file(path.replace("\\", "/"))

    def _has_content(self, line: str) -> bool:
        line = line.strip()
        has_text = bool(line.strip(',;|"\t '))
        return has_text and not self._is_comment(line)

    def _is_comment(self, line: str) -> bool:
        if not line.startswith("#"):
            return False
        # A file's name may begin with "#" too.
        match = _UP_TO_IMAGE.fullmatch(re.sub(r"[,;|]", " ", line))
        return not (match and self._exists(match[1]))

    def _file_in(self, fields: Sequence[str]) -> str | None:
        """Returns the field that names a file, if one does."""
        images = list(filter(is_image_name, fields))
        if len(images) == 1:
            return images[0]
        present = next(filter(self._exists, images or fields), None)
        return present or next(iter(images), None)

    def _file_column(
        self, header: Sequence[str], sample: Sequence[Row], label_column: str | None
    ) -> int:
        """Returns the index of the column that names the files.

        A column of whole file names is preferred to one of names without endings: where the files
        are numbered, any column of numbers seems to name files.
        """
        width = max(len(row.fields) for row in sample)
        # R writes no field at all above its row numbers.
        headings = [""] * (width - len(header)) + [heading.lower() for heading in header]

        def columns_of(is_file: Callable[[str], bool], ignored: Sequence[int] = ()) -> list[int]:
            counts = {
                index: sum(is_file(row.field(index)) for row in sample)
                for index in range(width)
                if index not in ignored
            }
            # A few missing files do not rule a column out.
            found = [index for index, count in counts.items() if 2 * count > max(counts.values())]
            return [index for index in found if FILE_HEADING.fullmatch(headings[index])] or found

        if whole_names := columns_of(lambda name: is_image_name(name) and self._exists(name)):
            return whole_names[0]
        stems = columns_of(self._exists, _label_columns(headings, label_column))
        # pandas leaves the column of row numbers without a heading.
        stems = [index for index in stems if headings[index]] or stems
        if not stems:
            return next(iter(columns_of(is_image_name)), 0)
        distinct = [len({row.field(index) for row in sample}) for index in stems]
        if len(stems) > 1 and (header or distinct[0] <= max(distinct[1:])):
            warn_once(
                f"{self._name}: columns {stems[0] + 1} and {stems[1] + 1} could both name the "
                'files, and the first is taken. To settle that, head the right one "file".'
            )
        return stems[0]

    def _delimiter(self, lines: Sequence[str]) -> str:
        """Returns the delimiter that makes a file's name a field of its own on the most lines."""

        def score(delimiter: str) -> tuple[int, int, bool]:
            rows = [self._split(line, delimiter) for line in lines if delimiter in line.strip(" ")]
            if delimiter == BLANKS:
                rows = [fields for fields in rows if len(fields) > 1]
            files = list(filter(None, map(self._file_in, rows)))
            existing = sum(map(self._exists, files))
            # A tie goes to any other delimiter before blanks.
            return existing, len(files), delimiter != BLANKS

        return max((BLANKS, "\t", ";", ",", "|"), key=score)

    def _split(self, line: str, delimiter: str) -> list[str]:
        if delimiter == BLANKS:
            return self._split_at_blanks(line.strip())
        try:
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            fields = [line]
        fields = [re.sub(r"^'(.*)'$", r"\1", field.strip()) for field in fields]
        while fields and not fields[-1]:
            fields.pop()
        return fields

    def _split_at_blanks(self, line: str) -> list[str]:
        """Splits a line into words, but keeps a file's name whole even if it holds blanks."""
        is_quoted = '"' in line.partition(".")[0]
        match = None if is_quoted else _UP_TO_IMAGE.fullmatch(line)
        if not match:
            path, *label = line.rsplit(None, 1)
            if " " in path and self._exists(path):
                return [path, *label]
            return _words(line)
        path = match[1]
        without_comment = re.sub(r"\s#\s.*", "", match[2] or "")
        rest = _words(without_comment)
        words = path.split()
        if len(words) > 1 and not self._exists(path):
            # The first words may be an id or a label.
            for count in range(1, len(words)):
                *before, shorter = path.split(None, count)
                if self._exists(shorter):
                    return [*before, shorter, *rest]
        return [path, *rest]

    def _without_aligning_tabs(self, rows: list[Row]) -> list[Row]:
        """Drops the empty fields between repeated tabs, if all the rows then have one width."""
        packed = [Row(row.line, list(filter(None, row.fields))) for row in rows]
        widths = {len(row.fields) for row in packed if self._file_in(row.fields)}
        if len(widths) == 1 and max(len(row.fields) for row in packed) == len(packed[-1].fields):
            return packed
        return rows

    def _take_header(self, rows: list[Row]) -> tuple[list[str], list[Row]]:
        """Returns the header and the rows below it. Any lines above the header are titles."""
        sample = rows[:SAMPLE_ROWS]
        first = next((index for index, row in enumerate(sample) if self._file_in(row.fields)), None)
        if first is None:
            raise SparkdlError(
                f'{self._name} names no image file. Each line must be like "cat.jpg 0", with the '
                "path relative to the image folder."
            )
        width = len(rows[first].fields)
        # A row whose file is missing and has no ending is still a row, if a header is above it.
        start = first
        while start and _is_like_a_row(rows[start - 1], sample[first:]):
            start -= 1
        has_header = start > 0 and len(rows[start - 1].fields) == width
        have_same_width = all(len(row.fields) == width for row in rows[start:first])
        if (has_header or width == 1) and have_same_width:
            first = start
        for row in rows[:first]:
            if _is_like_a_row(row, sample[first:]):
                warn_once(
                    f"{self._name}, line {row.line}: it names no image, so it is taken for a title."
                )
        header = rows[first - 1].fields if first else []
        return header, [row for row in rows[first:] if row.fields != header]


def _with_quoted_lines_joined(
    lines: list[tuple[int, str]], delimiter: str
) -> list[tuple[int, str]]:
    """Joins the lines that a quoted field spans, such as a caption. Lines come with numbers."""
    texts = [line for _, line in lines]
    if not any(text.count('"') % 2 for text in texts):
        return lines
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        ends = [reader.line_num for _ in reader]
    except csv.Error:
        # The quotes do not pair up, so they are parts of names.
        return lines
    return [(start + 1, " ".join(texts[start:end])) for start, end in pairwise([0, *ends])]


def _label_columns(headings: Sequence[str], label_column: str | None) -> list[int]:
    """Returns the columns that `label_column` names or, without it, those headed like labels."""
    if not label_column:
        return [index for index, heading in enumerate(headings) if LABEL_HEADING.fullmatch(heading)]
    named = [index for index, heading in enumerate(headings) if heading == label_column.lower()]
    if not named and label_column.isdecimal():
        return [int(label_column) - 1]
    return named


def _is_like_a_row(row: Row, later_rows: Sequence[Row]) -> bool:
    """Returns whether the line ends in something like a label or, with one field, is a path."""
    if len(row.fields) < 2:
        return len(later_rows[0].fields) == 1 and "/" in row.field(0)
    endings = [later.fields[-1:] for later in later_rows if later.fields != row.fields]
    return row.fields[-1:] in endings or as_number(row.fields[-1]) is not None


def _words(text: str) -> list[str]:
    return [
        double.replace('""', '"') or single or plain
        for double, single, plain in _WORD.findall(text)
    ]
