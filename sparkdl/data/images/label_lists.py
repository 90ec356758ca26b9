"""Lists of image files with their labels."""

import os
import re
from collections.abc import Callable, Sequence

from sparkdl.data.images.folders import ImageList, folder_labels
from sparkdl.data.images.list_columns import Columns, choose_columns
from sparkdl.data.images.list_tables import SAMPLE_ROWS, Table, read_table
from sparkdl.data.labels import Classes, are_names, as_number
from sparkdl.data.splits import find_split
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.text import decode_text

_CAFFE_LINE = re.compile(rb"(.+) ([+-]?\d+)\r?")
_MEANINGFUL_CHARACTER = re.compile(r"""[\s\\#"']""")
_NO_LABEL = re.compile(r"|na|n/a|nan|null|[?-]+|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"^(-?\d+),(\d{1,2}|\d{4,})$")


def parse_label_list(
    data: bytes,
    name: str,
    exists: Callable[[str], bool],
    classes: Classes | None = (),
    label_column: str | None = None,
) -> ImageList:
    """Reads a list in Caffe's own format, or else as a table.

    `exists` tells whether a listed path names a file. `classes` are the class names that are known
    already. With None, no labels are read.
    """
    if not label_column:
        listed = _read_as_caffe_does(data, exists, classes)
        if listed is not None:
            return listed
    if data.startswith(b"PK\x03\x04"):
        raise SparkdlError(f"{name} is a workbook or an archive. Save the list as CSV.")
    refuse_impostor(data, name)
    table = read_table(decode_text(data), name, exists, label_column)
    paths = [path.replace("\\", "/") for path in table.values(table.file_column)]
    if classes is None:
        return ImageList(paths, None, paths, f"files in column {table.file_column + 1}")
    table, columns = choose_columns(table, label_column)
    _check_widths(table, columns)
    ids = paths if columns.id is None else _read_ids(table, columns.id)
    if columns.label is not None:
        return ImageList(paths, _read_labels(table, columns.label, classes), ids, str(columns))
    if folders := _class_folders(paths, classes):
        warn_once(
            f'{name} has no column of labels, so each file\'s folder, such as "{folders[0]}", is '
            "taken for its class."
        )
        labels = folder_labels(folders, classes)
        return ImageList(paths, labels, ids, f"{columns}, labels from their folders")
    return ImageList(paths, None, ids, str(columns))


def _read_as_caffe_does(
    data: bytes, exists: Callable[[str], bool], classes: Classes | None
) -> ImageList | None:
    """Returns None unless each line is a path that exists, a blank and a whole number.

    The path is taken byte for byte, so quotes, backslashes and "#" are parts of the file's name.
    """
    paths = []
    labels = []
    for line in data.rstrip(b"\r\n").split(b"\n"):
        match = _CAFFE_LINE.fullmatch(line)
        if not match:
            return None
        paths.append(os.fsdecode(match[1]))
        labels.append(match[2].decode())
    step = max(1, len(paths) // SAMPLE_ROWS)
    # A name that is not plain ASCII may be in another encoding than the disk's.
    accented = [path for path in paths if not path.isascii()]
    # Any one line may have an extra blank, a comment or quotes that are no part of its path.
    doubtful = list(filter(_MEANINGFUL_CHARACTER.search, paths))
    if not all(map(exists, paths[::step] + accented[:SAMPLE_ROWS] + doubtful)):
        return None
    if classes is None:
        return ImageList(paths, None, paths, "files in column 1")
    values = labels if are_names(labels, classes) else list(map(float, labels))
    return ImageList(paths, values, paths, "files in column 1, labels in column 2")


def _check_widths(table: Table, columns: Columns) -> None:
    width = len(columns.headings)
    for row in table.rows:
        if len(row.fields) > width:
            raise table.error(
                row,
                f"it has {len(row.fields)} fields, and most lines have {width}. Put quotes round "
                "a name that holds the separator.",
            )


def _read_ids(table: Table, column: int) -> list[str]:
    line_of_id: dict[str, int] = {}
    for row in table.rows:
        first_line = line_of_id.setdefault(row.field(column), row.line)
        if first_line != row.line:
            raise table.error(
                row,
                f'its id, "{row.field(column)}", is that of line {first_line} too. The fields are '
                "file, label and id, unless a header row or -labelColumn says otherwise.",
            )
    return list(line_of_id)


def _read_labels(table: Table, column: int, classes: Classes) -> list[float] | list[str]:
    labels = table.values(column)
    for row, label in zip(table.rows, labels, strict=True):
        if _NO_LABEL.fullmatch(label) and label not in classes:
            raise table.error(row, "it has no label. Give it one, or remove the line.")
    if are_names(labels, classes):
        return labels
    if table.delimiter == ",":
        numbers = list(map(as_number, labels))
    else:
        numbers = [as_number(_DECIMAL_COMMA.sub(r"\1.\2", label)) for label in labels]
    name_count = numbers.count(None)
    if not name_count:
        return [number for number in numbers if number is not None]
    if name_count < len(labels):
        most_are_numbers = 2 * name_count <= len(labels)
        is_number = [number is not None for number in numbers]
        odd = is_number.index(not most_are_numbers)
        usual = "numbers" if most_are_numbers else "names"
        raise table.error(
            table.rows[odd],
            f'its label is "{labels[odd]}", but most are {usual}. '
            "Correct it or, if they are all class names, list them in a file for -classes.",
        )
    _check_spellings(table, labels)
    return labels


def _check_spellings(table: Table, names: Sequence[str]) -> None:
    """Refuses class names that differ only in case.

    Single letters may do so, since "a" and "A" are different classes of handwriting.
    """
    spellings: dict[str, str] = {}
    for row, name in zip(table.rows, names, strict=True):
        other = spellings.setdefault(name.casefold(), name)
        if other != name and len(name) > 1:
            raise table.error(
                row,
                f'its class is "{name}", and another line\'s is "{other}". Spell them alike or, '
                "if they are two classes, list them all in a file for -classes.",
            )


def _class_folders(paths: Sequence[str], classes: Classes) -> list[str] | None:
    """Returns each file's folder, if the folders have one parent and could be classes."""
    folders = [os.path.dirname(path.removeprefix("./")) for path in paths]
    distinct = set(folders)
    if len({os.path.dirname(folder) for folder in distinct}) > 1:
        return None
    names = {os.path.basename(folder) for folder in distinct}
    if "" in names or find_split(names):
        return None
    if len(names) == 1 and not names.issubset(classes):
        return None
    return list(map(os.path.basename, folders))
