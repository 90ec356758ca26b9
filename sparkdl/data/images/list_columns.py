"""Decides which columns of a list hold the labels and the ids.

The setting labelColumn decides, and then the header. Without either, the list must have one of the
documented forms. Any other choice comes with a warning, and an unclear list is refused.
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
#: The headings of boxes, sizes and map positions.
_MEASURE_HEADING = re.compile(r"[xywh][ _-]?(\d|min|max)?|width|height|size|lat|lon|l\w+itude")
_HOW_TO_CHOOSE = 'Head the column of labels "label", or name it with -labelColumn.'


@dataclass(frozen=True)
class Columns:
    """The indices of the columns that hold the files, the labels and the ids."""

    file: int
    label: int | None
    id: int | None
    #: One for each column, and empty where the header gives none.
    headings: Sequence[str]

    def __str__(self) -> str:
        roles = {"files": self.file, "labels": self.label, "ids": self.id}
        return ", ".join(
            f"{role} in {self.title(index)}" for role, index in roles.items() if index is not None
        )

    def title(self, column: int) -> str:
        heading = self.headings[column]
        return f'"{heading}"' if heading else f"column {column + 1}"


def choose_columns(table: Table, label_column: str | None) -> tuple[Table, Columns]:
    """Returns the table, with each class name's words joined in one field, and its columns."""
    if table.delimiter == BLANKS and not _has_declared_columns(table, label_column):
        table = _with_class_names_joined(table)
    chooser = _ColumnChooser(table)
    columns = chooser.by_name(label_column) if label_column else chooser.by_content()
    chooser.warn_about_splits(columns)
    return table, columns


class _ColumnChooser:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._headings = _headings(table)
        self._unlabelled = Columns(table.file_column, None, None, self._headings)
        #: All columns but that of the files.
        self._others = [index for index in range(len(self._headings)) if index != table.file_column]

    def by_name(self, label_column: str) -> Columns:
        """Finds the label column by its heading, or else by its number, counted from 1."""
        table = self._table
        headed = [index for index, each in enumerate(self._headings) if each == label_column]
        headed = headed or self._columns_headed(re.compile(re.escape(label_column.lower())))
        if not headed and label_column.isdecimal():
            headed = [
                index for index in range(len(self._headings)) if index + 1 == int(label_column)
            ]
        if not headed:
            names = [self._headings[index] or str(index + 1) for index in self._others]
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

    def by_content(self) -> Columns:
        """Finds the labels by the headings and the values, where the user names no column."""
        if labels := self._columns_headed(LABEL_HEADING):
            return self._best_of(labels)
        measures = self._columns_headed(_MEASURE_HEADING)
        if len(self._others) > 1 and [self._headings[index].lower() for index in measures] == ["y"]:
            return self._with_guessed_label(measures[0], 'no column is headed "label"')
        # Trailing columns that are empty in most rows hold no labels.
        others = [index for index in self._others if index < self._table.width]
        ids = self._columns_headed(_ID_HEADING)
        if len(others) == 1:
            return self._from_one_column(others[0], is_headed_id=others == ids)
        if len(others) == 2:
            return self._from_two_columns(others, ids)
        if others:
            raise self._unclear(f"it has {self._table.width} fields")
        return self._unlabelled

    def warn_about_splits(self, columns: Columns) -> None:
        step = max(1, len(self._table.rows) // SAMPLE_ROWS)
        for index in self._others:
            if split := find_split(set(self._table.values(index)[::step])):
                use = "its classes" if index == columns.label else "read alike"
                warn_once(
                    f"{self._table.name}: {columns.title(index)} has rows marked "
                    f"{split.training} and {split.test}, and they are {use}. "
                    "To keep them apart, make a list of each."
                )

    def _best_of(self, labels: Sequence[int]) -> Columns:
        """Chooses among the columns that are headed like labels."""
        # Where a list has both a class's number and its name, the model was trained on the number.
        first_row = self._table.rows[0]
        numbers = [index for index in labels if as_number(first_row.field(index)) is not None]
        preferred = numbers or labels
        values = [self._table.values(index) for index in labels]
        combinations = len(set(zip(*values, strict=True)))
        are_equivalent = all(len(set(each)) == combinations for each in values)
        if are_equivalent and len(preferred) == 1:
            return self._with_label(preferred[0])
        exact = self._columns_headed(re.compile("label"))
        if len(exact) == 1:
            return self._with_label(exact[0])
        if len(preferred) == 1:
            return self._with_guessed_label(preferred[0], "several columns are headed like labels")
        titles = " and ".join(map(self._unlabelled.title, labels))
        raise self._unclear(f"it has the columns {titles}")

    def _from_one_column(self, column: int, is_headed_id: bool) -> Columns:
        title = self._unlabelled.title(column)
        heading = self._headings[column]
        if is_headed_id and self._is_unique(column):
            return replace(self._unlabelled, id=column)
        if is_headed_id:
            return self._with_guessed_label(column, f"the values of {title} repeat")
        if any(self._headings) and not heading:
            # pandas and R leave the column of row numbers without a heading.
            return self._unlabelled
        if all(map(is_image_name, self._table.values(column)[:SAMPLE_ROWS])):
            warn_once(f"{self._table.name}: {title} names images, so it is not read as labels.")
            return self._unlabelled
        if heading and heading.lower() != "y":
            return self._with_guessed_label(column, 'no column is headed "label"')
        if not heading and column < self._table.file_column:
            return self._with_guessed_label(column, "it has no header, and its files come last")
        return self._with_label(column)

    def _from_two_columns(self, others: Sequence[int], ids: Sequence[int]) -> Columns:
        file = self._table.file_column
        # The documented forms are "file label id" and "id file label".
        label = file + 1
        id_column = 2 if file == 0 else 0
        if not any(self._headings) and file < 2:
            return replace(self._unlabelled, label=label, id=id_column)
        candidates = [index for index in others if self._headings[index] and index not in ids]
        if len(candidates) == 1 and all(map(self._is_unique, ids)):
            chosen = self._from_one_column(candidates[0], is_headed_id=False)
            row_numbers = [
                index for index in others if index not in candidates and self._is_unique(index)
            ]
            return replace(chosen, id=next(iter(row_numbers), None))
        has_other_roles = bool(ids or self._columns_headed(_MEASURE_HEADING))
        if file < 2 and not has_other_roles and self._is_unique(id_column):
            chosen = self._with_guessed_label(label, 'no column is headed "label"')
            return replace(chosen, id=id_column)
        raise self._unclear("it has 3 fields")

    def _with_label(self, label: int) -> Columns:
        ids = [
            index
            for index in self._columns_headed(_ID_HEADING)
            if index != label and self._is_unique(index)
        ]
        return replace(self._unlabelled, label=label, id=next(iter(ids), None))

    def _with_guessed_label(self, label: int, reason: str) -> Columns:
        title = self._unlabelled.title(label)
        warn_once(
            f"{self._table.name}: {reason}, so {title} is taken for the labels. {_HOW_TO_CHOOSE}"
        )
        return self._with_label(label)

    def _columns_headed(self, pattern: re.Pattern[str]) -> list[int]:
        return [index for index in self._others if pattern.fullmatch(self._headings[index].lower())]

    def _is_unique(self, column: int) -> bool:
        return len(set(self._table.values(column))) == len(self._table.rows)

    def _unclear(self, finding: str) -> SparkdlError:
        names = format_names(filter(None, self._headings))
        columns = f" Its columns are {names}." if any(self._headings) else ""
        return self._table.error(
            self._table.rows[0],
            f"{finding}, and it is not clear which is the label.{columns} {_HOW_TO_CHOOSE} Several "
            "labels for an image need a CoSData or HDF5Data layer.",
        )


def _headings(table: Table) -> list[str]:
    """Returns a heading for each column. All are empty if the line above the rows is a title."""
    header = table.header
    width = max(table.width, table.file_column + 1)
    is_title = len(header) < min(2, width) or (table.delimiter == BLANKS and len(header) > width)
    ends_in_number = bool(header) and as_number(header[-1]) is not None
    is_like_a_row = ends_in_number and len(header) <= width <= 3
    if is_title or is_like_a_row:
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
    """Returns whether each word of a line is a column of its own."""
    if any(len(row.fields) != table.width for row in table.rows):
        return False
    if len(table.header) == table.width:
        names_label = any(LABEL_HEADING.fullmatch(each.lower()) for each in table.header)
        return names_label or bool(label_column)
    return bool(label_column) and not table.header


def _with_class_names_joined(table: Table) -> Table:
    """Joins the words of each class name, in a list whose fields are separated by blanks.

    The line "a.jpg tabby cat" has a name of two words, but "a.jpg cat 17" has a name and an id.
    """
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
        if not tail:
            rows.append(row)
            continue
        joined = [" ".join(tail[:-1]), tail[-1]] if has_ids else [" ".join(tail)]
        rows.append(Row(row.line, row.fields[:start] + joined))
    return replace(table, rows=rows)
