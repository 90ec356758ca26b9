"""Finds the boxes or the mask in a DataFrame's row, for `show_df` to draw."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pyspark.sql.types import StructField

from sparkdl.arrays import Array
from sparkdl.errors import BadRecord
from sparkdl.report.overlays import Box, Boxes, Mask

#: The metadata of a column of features that holds seven values for each of an image's detections.
DETECTIONS_MARK = {"sparkdl": "detections"}
#: How a PNG file begins in base64, which is how JSON holds bytes.
_PNG_AS_TEXT = "iVBORw0KGg"


def read_overlay(column: StructField, value: Any, row: Mapping[str, Any]) -> Boxes | Mask | None:
    """Returns None for a value that is neither, which is then shown as any other."""
    if value is None:
        return None
    if column.metadata == DETECTIONS_MARK:
        return _detections(value)
    if column.name == "boxes":
        return _boxes(value, row)
    if column.name == "mask":
        return _mask(value, row)
    return None


def _detections(value: Any) -> Boxes | None:
    table = _as_table(value, columns=7)
    if table is None:
        return None
    boxes = [
        Box(corners, int(label), f"{label:.0f}:", score)
        for _, label, score, *corners in table.tolist()
    ]
    return Boxes(boxes, size=None)


def _boxes(value: Any, row: Mapping[str, Any]) -> Boxes | None:
    """The corners are in pixels, so they can be placed only if the row has the image's size."""
    height = row.get("height")
    width = row.get("width")
    table = _as_table(value, columns=4)
    if not (isinstance(height, int) and isinstance(width, int) and min(height, width) > 0):
        return None
    if table is None or len(table) != len(value):
        return None
    count = len(table)
    shares = table / (width, height, width, height)
    labels = _entries(row, "labels", int, count) or [1] * count
    names = _entries(row, "classes", str, count) or [""] * count
    scores = _entries(row, "scores", float, count) or [None] * count
    return Boxes(list(map(Box, shares.tolist(), labels, names, scores)), size=(height, width))


def _mask(value: Any, row: Mapping[str, Any]) -> Mask | None:
    """A mask of `predict` lists its classes in `labels`. Any other may be a plain grey image."""
    from sparkdl.data.images.masks import decode_mask

    labels = row.get("labels")
    if not (isinstance(labels, list) and _entries(row, "labels", int, len(labels))):
        return None
    with suppress(BadRecord, ValueError):
        if isinstance(value, str) and value.startswith(_PNG_AS_TEXT):
            value = base64.b64decode(value)
        if isinstance(value, bytes | bytearray):
            names = _entries(row, "classes", str, len(labels)) or map(str, labels)
            return Mask(decode_mask(bytes(value)), dict(zip(labels, names, strict=True)))
    return None


def _as_table(value: Any, columns: int) -> Array | None:
    """Returns a list of finite numbers, or of lists of them, as rows of this many columns."""
    if not isinstance(value, list):
        return None
    with suppress(TypeError, ValueError):
        table = np.array(value, float).reshape(-1, columns)
        return table if np.isfinite(table).all() else None
    return None


def _entries(row: Mapping[str, Any], name: str, kind: type, count: int) -> list[Any] | None:
    """Returns the row's list of this name, if it has `count` entries of this type."""
    values = row.get(name)
    if isinstance(values, list) and len(values) == count:
        return values if all(isinstance(each, kind) for each in values) else None
    return None
