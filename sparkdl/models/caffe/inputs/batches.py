"""Decodes records and stacks them into a batch, still as bytes and still on the host."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from sparkdl.arrays import Array
from sparkdl.data.order import random_bits
from sparkdl.data.records import Records, Value
from sparkdl.errors import BadRecord, SparkdlError
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.inputs.specs import DataSpec, ImageSpec, TopSpec

T = TypeVar("T")
#: Like the built-in `map`, but free to use threads.
Mapper = Callable[[Callable[[int], Array | None], range], Iterable[Array | None]]
#: For each top that layers take as labels: what each accepts, by the layer's name.
LabelRanges = Mapping[str, Mapping[str, LabelRange]]


@dataclass(frozen=True)
class Images:
    #: N x C x H x W, uint8 or float32, in either memory layout.
    pixels: Array
    #: N x 2, the row and column at which each crop begins. None if nothing is left to crop.
    corners: Array | None
    #: N booleans. None if nothing is mirrored.
    mirrored: Array | None


@dataclass(frozen=True)
class Batch:
    #: One for each of the spec's tops, or none if every record was skipped.
    tops: Sequence[Images | Array]
    #: Which of the records that were read each row is.
    rows: Sequence[int]
    id_of: Callable[[int], str]
    #: The place and the cause of each record that was left out.
    skipped: Mapping[str, str]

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
) -> Batch:
    """`seed` fixes the crops and mirrors. With `refill`, good records repeat for skipped ones."""
    reader = _Reader(records, spec, seed)
    columns = [
        reader.images(top, top.image, mapper)
        if top.image
        else reader.numbers(top, labels.get(top.name, {}))
        for top in spec.tops
    ]
    rows: Sequence[int] = range(records.count)
    skipped = {spec.record_place(records.id_of(at)): why for at, why in sorted(reader.bad.items())}
    for place, cause in skipped.items():
        if not spec.skips_bad_records:
            raise BadRecord(cause).stopping(place)
    if skipped:
        rows = [index for index in rows if index not in reader.bad]
        if not rows:
            return Batch((), rows, records.id_of, skipped)
        rows = (rows * records.count)[: records.count] if refill else rows
        columns = [
            each[rows] if isinstance(each, np.ndarray) else [each[at] for at in rows]
            for each in columns
        ]
    tops = [
        _place_crops(column, top.image, seed) if top.image else np.asarray(column)
        for top, column in zip(spec.tops, columns, strict=True)
    ]
    return Batch(tops, rows, records.id_of, skipped)


class _Reader:
    def __init__(self, records: Records, spec: DataSpec, seed: Sequence[int]) -> None:
        self._records, self._spec, self._seed = records, spec, seed
        self.bad: dict[int, str] = {}

    def images(self, top: TopSpec, image: ImageSpec, mapper: Mapper) -> Array | list[Any]:
        column = self._records.columns[top.column]
        draws = None
        if image.random_crop and image.min_crop_area:
            draws = (
                random_bits(4 * self._records.count, *self._seed, 1).reshape(-1, 4)
                / 2.0**64
                * 0.999999
            )
        elif (
            isinstance(column, np.ndarray)
            and column.shape[1:] == image.record_shape
            and image.decoding.keeps(image.record_shape)
        ):
            return column

        def decode(value: Value, index: int) -> Array:
            pixels = (
                image.decoding.pixels(value)
                if draws is None
                else image.random_part(value, draws[index])
            )
            image.check_pixels(pixels.shape)
            return pixels

        return list(mapper(self._guarded(top, decode), range(self._records.count)))

    def numbers(self, top: TopSpec, ranges: Mapping[str, LabelRange]) -> Array:
        column, count = self._records.columns[top.column], self._records.count
        if isinstance(column, np.ndarray) and column[0].size == np.prod(top.shape):
            values = column.astype(np.float32, copy=False).reshape(count, *top.shape)
        else:
            found = map(self._guarded(top, lambda value, _: top.numbers(value)), range(count))
            values = np.stack(
                [np.zeros(top.shape, np.float32) if each is None else each for each in found]
            )
        values = top.renumbered(values)
        flat = values.reshape(count, -1)
        self._mark(
            flat,
            ~np.isfinite(flat),
            lambda value: f"its {top.name} is missing, or is not a finite number.",
        )
        for layer, allowed in ranges.items():
            wrong = (flat < 0) | (flat >= allowed.classes) | (flat != flat.round())
            if allowed.ignored is not None:
                wrong &= flat != allowed.ignored
            self._mark(flat, wrong, partial(_out_of_range, top.name, layer, allowed.classes))
        return values

    def _mark(self, values: Array, wrong: Array, cause: Callable[[float], str]) -> None:
        if wrong.any():
            for index, place in np.argwhere(wrong).tolist():
                self.bad.setdefault(index, cause(values[index, place]))

    def _guarded(
        self, top: TopSpec, convert: Callable[[Value, int], T]
    ) -> Callable[[int], T | None]:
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


def _out_of_range(top: str, layer: str, classes: int, value: float) -> str:
    return (
        f'its {top} is {value:.9g}, but layer "{layer}" has {classes} classes, 0 to {classes - 1}. '
        "Correct the label, or raise num_output in the layer that gives the scores."
    )


def _place_crops(images: Array | Sequence[Array], spec: ImageSpec, seed: Sequence[int]) -> Images:
    """All the image tops of a record get the same draws, so that a mask stays on its image."""
    count, crop, corners, mirrored = len(images), spec.crop_size, None, None
    if crop or spec.mirror:
        draws = (random_bits(3 * count, *seed) >> np.uint64(1)).astype(np.int64).reshape(count, 3)
        mirrored = draws[:, 2] % 2 == 1 if spec.mirror else None
        sizes = (
            [images.shape[2:]] * count
            if isinstance(images, np.ndarray)
            else [each.shape[1:] for each in images]
        )
        slack: Array = np.array(sizes) - crop
        if crop and slack.any():
            corners = draws[:, :2] % (slack + 1) if spec.random_crop else slack // 2
            if len(set(sizes)) > 1:  # They cannot be stacked until they are cropped.
                pairs = zip(images, corners, strict=True)
                images = [image[:, y : y + crop, x : x + crop] for image, (y, x) in pairs]
                corners = None
    return Images(images if isinstance(images, np.ndarray) else _stack(images), corners, mirrored)


def _stack(images: Sequence[Array]) -> Array:
    """Keeps the images' own layout, so that each is one plain copy."""
    if images[0].strides[0] == images[0].itemsize:
        return np.stack([image.transpose(1, 2, 0) for image in images]).transpose(0, 3, 1, 2)
    return np.stack(images)
