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
    from sparkdl.storage.spreadsheets import to_csv

    rows = [_row(prediction) for prediction in predictions]
    if not rows:
        raise SparkdlError("there is no image that could be read.")
    header = ["path"]
    for rank in range(1, len(rows[0]) // 2 + 1):
        header += [f"class{rank}", f"score{rank}"]
    if output:
        storage.publish(output, to_csv(header, rows))
        images = format_count(len(rows), "image")
        log.info("Wrote the classes of %s to %s.", images, display(output))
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
