"""Turns records into a data layer's batch, on the host, and finds the bad ones among them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.batches import (
    Allocate,
    Images,
    ImageStack,
    empty_bytes,
    make_decoder,
    place_crops,
    ready_pixels,
)
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.records import Records, Value
from sparkdl.errors import BadRecord, SparkdlError
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.inputs.specs import DataSpec, TopSpec, check_pixels

T = TypeVar("T")
#: Like the built-in `map`, but free to use threads.
Mapper = Callable[[Callable[[int], Array | None], range], Iterable[Array | None]]
#: For each top that layers take as labels, what each of those layers accepts, by its name.
LabelRanges = Mapping[str, Mapping[str, LabelRange]]


@dataclass(frozen=True)
class Batch:
    #: One for each of the spec's tops, or none if every record was skipped.
    tops: Sequence[Images | Array]
    #: For each row, its place among the records that were read.
    rows: Sequence[int]
    id_of: Callable[[int], str]
    #: The place and the cause of each record that was left out.
    skipped: Mapping[str, str]
    #: For each top of images, the height and the width that each record's image came in, by the
    #: record's place. Crops of a random size are left out.
    image_sizes: Mapping[str, Mapping[int, Shape]] = field(default_factory=dict)

    @property
    def ids(self) -> list[str]:
        return list(map(self.id_of, self.rows))


def assemble(
    records: Records,
    spec: DataSpec,
    labels: LabelRanges,
    seed: Sequence[int],
    mapper: Mapper = map,
    refill: bool = False,
    allocate: Allocate = empty_bytes,
) -> Batch:
    """`seed` fixes the crops and mirrors. With `refill`, good records repeat for skipped ones."""
    reader = _ColumnReader(records, spec, seed)
    columns: list[Array | list[Any]] = []
    for top in spec.tops:
        if top.image:
            columns.append(reader.images(top, top.image, mapper, allocate))
        else:
            columns.append(reader.numbers(top, labels.get(top.name, {})))
    skipped = {
        spec.record_place(records.id_of(index)): cause
        for index, cause in sorted(reader.bad.items())
    }
    if skipped and not spec.skips_bad_records:
        place, cause = next(iter(skipped.items()))
        raise BadRecord(cause).stopping(place)
    rows: Sequence[int] = range(records.count)
    if skipped:
        rows = [index for index in rows if index not in reader.bad]
        if not rows:
            return Batch((), rows, records.id_of, skipped)
        if refill:
            rows = [rows[place % len(rows)] for place in range(records.count)]
        columns = [_take(column, rows) for column in columns]
    tops = [
        place_crops(column, top.image, seed) if top.image else np.asarray(column)
        for top, column in zip(spec.tops, columns, strict=True)
    ]
    return Batch(tops, rows, records.id_of, skipped, reader.image_sizes)


def _take(column: Array | list[Any], rows: list[int]) -> Array | list[Any]:
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]


class _ColumnReader:
    """Reads one batch's columns. `bad` collects the first fault of each record, by its place."""

    def __init__(self, records: Records, spec: DataSpec, seed: Sequence[int]) -> None:
        self._records = records
        self._spec = spec
        self._seed = seed
        self.bad: dict[int, str] = {}
        self.image_sizes: dict[str, dict[int, Shape]] = {}

    def images(
        self, top: TopSpec, image: ImageSpec, mapper: Mapper, allocate: Allocate
    ) -> Array | list[Any]:
        """The pixels of each record, or None for a bad one."""
        ready = ready_pixels(self._records.columns[top.column], image)
        if ready is not None:
            self.image_sizes[top.name] = dict.fromkeys(range(len(ready)), ready.shape[2:])
            return ready
        sizes = self.image_sizes.setdefault(top.name, {})
        decode = make_decoder(image, self._records.count, self._seed)
        stack = ImageStack(image, self._records.count, allocate)

        def decode_and_check(value: Value, index: int) -> Array:
            if image.resizes_crops:
                pixels = decode(value, index)
            else:
                pixels, sizes[index] = image.decoding.pixels_and_size(value)
            check_pixels(image, pixels.shape)
            return stack.put(index, pixels)

        images = list(mapper(self._guarded(top, decode_and_check), range(self._records.count)))
        return stack.whole() if stack.is_full else images

    def numbers(self, top: TopSpec, ranges: Mapping[str, LabelRange]) -> Array:
        column = self._records.columns[top.column]
        count = self._records.count
        if isinstance(column, np.ndarray) and column[0].size == math.prod(top.shape):
            values = column.astype(np.float32, copy=False).reshape(count, *top.shape)
        else:
            found = map(self._guarded(top, lambda value, _: top.numbers(value)), range(count))
            filler = np.zeros(top.shape, np.float32)
            values = np.array([filler if each is None else each for each in found])
        values = top.renumbered(values)
        flat = values.reshape(count, -1)
        if _are_plain_labels(flat, ranges):
            return values
        missing = f"its {top.name} is missing, or is not a finite number."
        self._mark_bad(flat, ~np.isfinite(flat), lambda _: missing)
        for layer, allowed in ranges.items():
            wrong = (flat < 0) | (flat >= allowed.classes) | (flat != flat.round())
            if allowed.ignored is not None:
                wrong &= flat != allowed.ignored
            self._mark_bad(flat, wrong, partial(_out_of_range, top.name, layer, allowed.classes))
        return values

    def _mark_bad(self, values: Array, wrong: Array, cause: Callable[[float], str]) -> None:
        if wrong.any():
            for index, place in np.argwhere(wrong).tolist():
                self.bad.setdefault(index, cause(values[index, place]))

    def _guarded(
        self, top: TopSpec, convert: Callable[[Value, int], T]
    ) -> Callable[[int], T | None]:
        """`convert` as a function of a record's place, which gives None for a bad record."""

        def read(index: int) -> T | None:
            try:
                return convert(self._records.value(top.column, index), index)
            except BadRecord as error:
                self.bad.setdefault(index, str(error))
                return None
            except SparkdlError as error:
                place = self._spec.record_place(self._records.id_of(index))
                raise SparkdlError(f"{place}: {error}") from None

        return read


def _are_plain_labels(values: Array, ranges: Mapping[str, LabelRange]) -> bool:
    """A quick check that passes the usual batch, which has one good label for each record."""
    if not ranges or values.shape[1] != 1:
        return False
    classes = min(each.classes for each in ranges.values())
    return all(0 <= each < classes and each.is_integer() for each in set(values[:, 0].tolist()))


def _out_of_range(top: str, layer: str, classes: int, value: float) -> str:
    return (
        f'its {top} is {value:.9g}, but layer "{layer}" has {classes} classes, 0 to {classes - 1}. '
        "Correct the label, or raise num_output in the layer that gives the scores."
    )
