"""The rows that `sparkdl predict` prints, or writes as CSV."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sparkdl.errors import SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

if TYPE_CHECKING:
    from sparkdl.arrays import Array
    from sparkdl.data.labels import Classes
    from sparkdl.models.caffe.locating.locator import Locator, Row


class Prediction(NamedTuple):
    path: str
    #: The best classes, as names where they have any, and their scores.
    classes: Sequence[str | int]
    scores: Sequence[float]


def ranked(
    paths: Sequence[str], scores: "Array", count: int, names: "Classes"
) -> Iterator[Prediction]:
    from sparkdl.models.caffe.prediction import best_classes

    for path, (best, values) in zip(paths, best_classes(scores, count, names), strict=True):
        yield Prediction(path, [names[index] if names else index for index in best], values)


def write_table(output: str | None, storage: Storage, predictions: Iterable[Prediction]) -> None:
    """Writes a row for each image to the CSV file of -output, or else prints the rows."""
    rows = [_row(prediction) for prediction in predictions]
    require_images(len(rows))
    header = ["path"]
    for rank in range(1, len(rows[0]) // 2 + 1):
        header += [f"class{rank}", f"score{rank}"]
    _write(output, storage, header, rows, f"the classes of {format_count(len(rows), 'image')}")


def write_located_table(
    output: str | None, storage: Storage, locator: "Locator", rows: Iterable["Row"]
) -> None:
    """Works like `write_table`, with a row for each box, or for each class of a mask."""
    by_image = [locator.table_rows(row) for row in rows]
    require_images(len(by_image))
    cells = [line for lines in by_image for line in lines]
    contents = f"the {locator.table_noun} of {format_count(len(by_image), 'image')}"
    _write(output, storage, locator.table_header, cells, contents)


def require_images(count: int) -> None:
    if not count:
        raise SparkdlError("there is no image that could be read.")


def _write(
    output: str | None,
    storage: Storage,
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    contents: str,
) -> None:
    """`contents` says what the rows hold, for the log."""
    from sparkdl.storage.spreadsheets import to_csv

    if output:
        storage.publish(output, to_csv(header, rows))
        log.info("Wrote %s to %s.", contents, display(output))
    else:
        _print_table(header, rows)


def _row(prediction: Prediction) -> list[object]:
    row: list[object] = [prediction.path]
    for name, score in zip(prediction.classes, prediction.scores, strict=True):
        row += [name, score]
    return row


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [header, *([_shown(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _shown(cell: object) -> str:
    """Formats a cell. Control characters in a file's name are escaped for the terminal."""
    if isinstance(cell, float):
        return f"{cell:.4f}"
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(cell))
