"""Decides which columns of a list hold the labels and the ids.

The setting labelColumn decides, and then the header. Any other reading is either one of the
documented forms, or is announced, or is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparkdl.data.images.list_tables import (
    BLANKS,
    FILE_HEADING,
    LABEL_HEADING,
    SAMPLE_ROWS,
    Row,
    Table,
)
from sparkdl.data.labels import as_number
from sparkdl.data.splits import find_split
from sparkdl.errors import SparkdlError, format_names, suggest_or_list
from sparkdl.logs import warn_once
from sparkdl.storage.image_names import is_image_name

_ID_HEADING = re.compile(r"((sample|image|record)[ _-]?)?id|key")
_MEASURE_HEADING = re.compile(r"[xywh][ _-]?(\d|min|max)?|width|height|size|lat|lon|l\w+itude")
_SETTLE = 'Head the column of labels "label", or name it with -labelColumn.'


@dataclass(frozen=True)
class Columns:
    """Indices into a row."""

    file: int
    label: int | None
    id: int | None
    #: One for each column, and empty where the header gives none.
    headings: Sequence[str]

    def __str__(self) -> str:
        roles = {"files": self.file, "labels": self.label, "ids": self.id}
        return ", ".join(
            f"{role} in {self.title(at)}" for role, at in roles.items() if at is not None
        )

    def title(self, column: int) -> str:
        heading = self.headings[column]
        return f'"{heading}"' if heading else f"column {column + 1}"


def choose_columns(table: Table, label_column: str | None) -> tuple[Table, Columns]:
    """Also returns the table, in which the words of each class name are now one field."""
    if table.delimiter == BLANKS and not _has_declared_columns(table, label_column):
        table = _with_class_names_joined(table)
    chooser = _Chooser(table)
    columns = chooser.named(label_column) if label_column else chooser.found()
    chooser.warn_about_splits(columns)
    return table, columns


class _Chooser:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._headings = _headings(table)
        self._unlabelled = Columns(table.file_column, None, None, self._headings)
        #: All columns but that of the files.
        self._others = [at for at in range(len(self._headings)) if at != table.file_column]

    def named(self, label_column: str) -> Columns:
        """By its heading, or else by its number, counted from 1."""
        table = self._table
        headed = [at for at, each in enumerate(self._headings) if each == label_column]
        headed = headed or self._headed(re.compile(re.escape(label_column.lower())))
        if not headed and label_column.isdecimal():
            headed = [at for at in range(len(self._headings)) if at + 1 == int(label_column)]
        if not headed:
            names = [self._headings[at] or str(at + 1) for at in self._others]
            raise SparkdlError(
                f'{table.name} has no column "{label_column}" for -labelColumn.'
                + suggest_or_list(label_column, names)
            )
        if len(headed) > 1:
            raise self._unclear(f'{len(headed)} columns are headed "{label_column}"')
        if headed[0] == table.file_column:
            raise SparkdlError(
                f"-labelColumn names the column of files in {table.name}. Name that of the labels."
            )
        return self._with_label(headed[0])

    def found(self) -> Columns:
        if labels := self._headed(LABEL_HEADING):
            return self._best_of(labels)
        measures = self._headed(_MEASURE_HEADING)
        if len(self._others) > 1 and [self._headings[at].lower() for at in measures] == ["y"]:
            return self._announced(measures[0], 'no column is headed "label"')
        # Trailing columns that are empty in most rows hold no labels.
        others = [at for at in self._others if at < self._table.width]
        ids = self._headed(_ID_HEADING)
        if len(others) == 1:
            return self._from_one_column(others[0], is_headed_id=others == ids)
        if len(others) == 2:
            return self._from_two_columns(others, ids)
        if others:
            raise self._unclear(f"it has {self._table.width} fields")
        return self._unlabelled

    def warn_about_splits(self, columns: Columns) -> None:
        for at in self._others:
            if split := find_split(set(self._table.values(at)[:: self._step])):
                use = "its classes" if at == columns.label else "read alike"
                warn_once(
                    f"{self._table.name}: {columns.title(at)} has rows marked {split.training} and "
                    f"{split.test}, and they are {use}. To keep them apart, make a list of each."
                )

    @property
    def _step(self) -> int:
        """Between the rows of a sample that spans the whole list."""
        return max(1, len(self._table.rows) // SAMPLE_ROWS)

    def _best_of(self, labels: Sequence[int]) -> Columns:
        """Of several columns that are headed like labels."""
        # Of a class's number and its name, a model knows the number.
        first_row = self._table.rows[0]
        numbers = [at for at in labels if as_number(first_row.field(at)) is not None]
        preferred = numbers or labels
        values = [self._table.values(at) for at in labels]
        combinations = len(set(zip(*values, strict=True)))
        say_the_same = all(len(set(each)) == combinations for each in values)
        if say_the_same and len(preferred) == 1:
            return self._with_label(preferred[0])
        exact = self._headed(re.compile("label"))
        if len(exact) == 1:
            return self._with_label(exact[0])
        if len(preferred) == 1:
            return self._announced(preferred[0], "several columns are headed like labels")
        titles = " and ".join(map(self._unlabelled.title, labels))
        raise self._unclear(f"it has the columns {titles}")

    def _from_one_column(self, column: int, is_headed_id: bool) -> Columns:
        title = self._unlabelled.title(column)
        heading = self._headings[column]
        if is_headed_id and self._is_unique(column):
            return replace(self._unlabelled, id=column)
        if is_headed_id:
            return self._announced(column, f"the values of {title} repeat")
        if any(self._headings) and not heading:
            # pandas and R leave the column of row numbers without a heading.
            return self._unlabelled
        if all(map(is_image_name, self._table.values(column)[:SAMPLE_ROWS])):
            warn_once(f"{self._table.name}: {title} names images, so it is not read as labels.")
            return self._unlabelled
        if heading and heading.lower() != "y":
            return self._announced(column, 'no column is headed "label"')
        if not heading and column < self._table.file_column:
            return self._announced(column, "it has no header, and its files come last")
        return self._with_label(column)

    def _from_two_columns(self, others: Sequence[int], ids: Sequence[int]) -> Columns:
        file = self._table.file_column
        if not any(self._headings) and file < 2:
            # The documented forms are "file label id" and "id file label".
            return Columns(file, file + 1, 2 if file == 0 else 0, self._headings)
        candidates = [at for at in others if self._headings[at] and at not in ids]
        if len(candidates) == 1 and all(map(self._is_unique, ids)):
            chosen = self._from_one_column(candidates[0], is_headed_id=False)
            row_numbers = [at for at in others if at not in candidates and self._is_unique(at)]
            return replace(chosen, id=next(iter(row_numbers), None))
        if file < 2 and not ids and not self._headed(_MEASURE_HEADING):
            label = file + 1
            id_column = 2 if file == 0 else 0
            if self._is_unique(id_column):
                chosen = self._announced(label, 'no column is headed "label"')
                return replace(chosen, id=id_column)
        raise self._unclear("it has 3 fields")

    def _with_label(self, label: int) -> Columns:
        ids = [at for at in self._headed(_ID_HEADING) if at != label and self._is_unique(at)]
        return replace(self._unlabelled, label=label, id=next(iter(ids), None))

    def _announced(self, label: int, reason: str) -> Columns:
        title = self._unlabelled.title(label)
        warn_once(f"{self._table.name}: {reason}, so {title} is taken for the labels. {_SETTLE}")
        return self._with_label(label)

    def _headed(self, pattern: re.Pattern[str]) -> list[int]:
        return [at for at in self._others if pattern.fullmatch(self._headings[at].lower())]

    def _is_unique(self, column: int) -> bool:
        return len(set(self._table.values(column))) == len(self._table.rows)

    def _unclear(self, finding: str) -> SparkdlError:
        names = format_names(filter(None, self._headings))
        columns = f" Its columns are {names}." if any(self._headings) else ""
        return self._table.error(
            self._table.rows[0],
            f"{finding}, and it is not clear which is the label.{columns} {_SETTLE} Several "
            "labels for an image need a CoSData or HDF5Data layer.",
        )


def _headings(table: Table) -> list[str]:
    """One for each column. All are empty if the line above the rows is only a title."""
    header = table.header
    width = max(table.width, table.file_column + 1)
    is_title = len(header) < min(2, width) or (table.delimiter == BLANKS and len(header) > width)
    if is_title or (header and as_number(header[-1]) is not None and len(header) <= width <= 3):
        return [""] * width
    missing = [""] * (width - len(header))
    if table.file_column >= len(missing):
        # R writes no field at all above its row numbers.
        return missing + header
    from_the_left = header + missing
    if FILE_HEADING.fullmatch(from_the_left[table.file_column].lower()):
        return from_the_left
    warn_once(
        f'{table.name}: its header is shorter than its lines, so "{header[0]}" is taken for the '
        f"heading of column {len(missing) + 1}. To settle that, give each column a heading."
    )
    return missing + header


def _has_declared_columns(table: Table, label_column: str | None) -> bool:
    """Whether each word of a line is a column of its own."""
    if any(len(row.fields) != table.width for row in table.rows):
        return False
    if len(table.header) == table.width:
        names_label = any(LABEL_HEADING.fullmatch(each.lower()) for each in table.header)
        return names_label or bool(label_column)
    return bool(label_column) and not table.header


def _with_class_names_joined(table: Table) -> Table:
    """Between blanks, "a.jpg tabby cat" has a name of two words, and "a.jpg cat 17" an id."""
    start = table.file_column + 1
    tails = [row.fields[start:] for row in table.rows]
    if any(as_number(tail[0]) is not None for tail in tails if tail):
        return table
    last_words = [tail[-1] for tail in tails if len(tail) > 1]
    has_ids = len(set(last_words)) == len(tails) and len(table.header) != start + 1
    are_numbered = all(re.search(r"\d", word) for word in last_words)
    if has_ids and len(table.header) <= start + 1 and not are_numbered:
        raise table.error(
            table.rows[0],
            f'"{" ".join(tails[0])}" could be a class name, or a class and an id. Put the names '
            "in quotes, or commas between the fields.",
        )
    rows = []
    for row, tail in zip(table.rows, tails, strict=True):
        joined = [" ".join(tail[:-1]), tail[-1]] if has_ids else [" ".join(tail)]
        rows.append(Row(row.line, row.fields[:start] + joined) if tail else row)
    return replace(table, rows=rows)
