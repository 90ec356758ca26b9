"""What boxes and masks have in common: a row for each image, with its size and its classes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import pyarrow as pa
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Extent, ImageSpec
from sparkdl.data.labels import Classes
from sparkdl.data.records import Dataset
from sparkdl.errors import SparkdlError, format_count
from sparkdl.models.caffe.inference import Predictor

#: One image's answer, by the names in a locator's `schema`.
Row = dict[str, Any]
L = TypeVar("L", bound="Locator")

IMAGE_FIELDS = {"path": pa.string(), "file": pa.string(), "height": pa.int32(), "width": pa.int32()}
CLASS_FIELDS = {"classes": pa.list_(pa.string()), "labels": pa.list_(pa.int32())}


@dataclass(frozen=True, kw_only=True)
class Locator:
    """Says where in each image a net has found which classes."""

    #: What messages call its answers, its work, and the contents of its table.
    noun: ClassVar[str]
    activity: ClassVar[str]
    table_noun: ClassVar[str]
    schema: ClassVar[Any]
    table_header: ClassVar[Sequence[str]]

    class_count: int
    names: Classes = ()
    #: The most boxes or classes to list for an image. None lists all.
    count: int | None = None

    def with_options(self: L, names: Classes, count: int | None) -> L:
        if names and len(names) != self.class_count:
            raise SparkdlError(
                f"there are {format_count(len(names), 'class name')}, but the net has "
                f"{self.class_count:,} classes. Give -classes one line for each, counted from 0, "
                "and so for any background too."
            )
        return replace(self, names=names, count=count)

    def describe(self, blob: str, shape: Shape, image: ImageSpec) -> str:
        """Says, for the summary of a prediction, how the answers are made from the blob."""
        raise NotImplementedError

    def split(self, value: Tensor, count: int) -> Sequence[Array]:
        """Returns what `locate` needs for each of the first `count` images of a batch."""
        raise NotImplementedError

    def locate(self, found: Array, rows: Extent, columns: Extent) -> Row:
        """Returns one image's `labels` and its own fields. The extents are what the net saw."""
        raise NotImplementedError

    def table_rows(self, row: Row) -> list[list[object]]:
        """Returns the lines of one image in a table, under `table_header`."""
        raise NotImplementedError

    def rows(
        self, predictor: Predictor, records: range, dataset: Dataset | None = None
    ) -> Iterator[list[Row]]:
        """Yields the images' answers, batch by batch. It takes what `Predictor.features` does."""
        (net_input,) = predictor.net_with_inputs.inputs
        (top,) = net_input.spec.tops
        source = net_input.dataset if dataset is None else dataset
        for positions, batch, (value,) in predictor.values(records, dataset):
            assert batch is not None
            assert top.image is not None
            answers = []
            by_image = self.split(value, len(positions))
            for position, place, found in zip(positions, batch.rows, by_image, strict=True):
                height, width = batch.image_sizes[top.name][place]
                row = self.locate(found, *top.image.seen_part((height, width)))
                row["path"] = batch.id_of(place)
                row["file"] = _if_unicode(source.file_of(position))
                row["height"] = height
                row["width"] = width
                row["classes"] = [self._name(label) for label in row["labels"]]
                answers.append(row)
            yield answers

    def classes_in_table(self, row: Row) -> Sequence[object]:
        """A class with no name is a number in a table, and not text."""
        classes: Sequence[object] = row["classes" if self.names else "labels"]
        return classes

    def _name(self, label: int) -> str:
        return self.names[label] if self.names else str(label)


def _if_unicode(path: str | None) -> str | None:
    """A file's name may be any bytes, but Spark holds only text."""
    with suppress(UnicodeEncodeError):
        return path and path.encode().decode()
    return None
