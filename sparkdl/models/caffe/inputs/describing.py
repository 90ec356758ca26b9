"""Works out a data layer's DataSpec, from its proto and from a sample of its records."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Decoding, ImageSpec
from sparkdl.data.labels import Classes
from sparkdl.data.records import Dataset, Encoded, Records
from sparkdl.errors import BadRecord, SparkdlError, format_names, format_shape, located
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import check_shape, parse_blob_file
from sparkdl.models.caffe.formats.declared import (
    IMAGE_COLUMNS,
    batch_size,
    column_shape,
    declared_shapes,
    own_block,
)
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.inputs.specs import DataSpec, TopSpec, check_pixels
from sparkdl.storage.files import Storage, display


@dataclass(frozen=True)
class ReadOptions:
    """What a job adds to what its data layers say."""

    storage: Storage
    #: The prototxt, beside which relative paths are looked for.
    named_in: str | None = None
    training: bool = False
    resize: bool = False
    skips_bad_records: bool = False
    #: Files that travel with the net, by name.
    attached: Mapping[str, bytes] = field(default_factory=dict)
    #: The model's classes. They take the place of those that a source has.
    classes: Classes = ()


def describe(layer: PlacedLayer, dataset: Dataset, reading: ReadOptions) -> DataSpec:
    """Checks all that can be checked before the first batch."""
    proto = layer.proto
    if not (size := batch_size(proto)):
        raise SparkdlError("batch_size must be 1 or more.")
    if proto.HasField("phase"):
        reading = replace(reading, training=proto.phase == pb.TRAIN)
    describer = _Describer(proto, layer.place, dataset, dataset.sample(), reading)
    tops = list(describer.tops())
    for top in tops:
        check_shape((size, *top.shape), "a batch")
    given = {field.name: value for field, value in own_block(proto).ListFields()}
    return DataSpec(
        place=layer.place,
        source=dataset.name,
        tops=tuple(top for top in tops if top.column < len(describer.sample.columns)),
        batch_size=size,
        prefetch=max(1, proto.data_param.prefetch),
        shuffle=given.get("shuffle"),
        rand_skip=proto.image_data_param.rand_skip if proto.type == "ImageData" else 0,
        skips_bad_records=reading.skips_bad_records,
        lacking=tuple(top.name for top in tops[len(describer.sample.columns) :]),
    )


def label_top(name: str, dataset: Dataset, classes: Classes) -> TopSpec:
    """`classes` are the model's. The source's own are matched with them by name."""
    own = dataset.classes
    if dataset.labels_are_names:
        if twice := [each for each, count in Counter(classes).items() if count > 1 and each in own]:
            raise SparkdlError(f'the list of classes has "{twice[0]}" twice. Remove or rename one.')
        return TopSpec(name, 1, (), classes=classes or own)
    if not (own and classes) or own == classes:
        return TopSpec(name, 1, ())
    if strangers := [each for each in own if each not in classes]:
        raise SparkdlError(
            f"{dataset.name} has classes that the model does not: {format_names(strangers)}. "
            "Convert all the data with one file for -classes."
        )
    return TopSpec(name, 1, (), renumbering=tuple(map(classes.index, own)))


def read_mean(path: str, storage: Storage, named_in: str | None = None) -> Array:
    """A .binaryproto, or the .npy that pycaffe's examples use."""
    found = storage.find(path, "mean_file", named_in)
    data = storage.read(found)
    if data.startswith(b"\x93NUMPY"):
        try:
            mean: Array = np.load(io.BytesIO(data), allow_pickle=False).astype(np.float32)
        except (ValueError, EOFError, MemoryError):
            raise SparkdlError(f"{display(found)} is not a whole array of numbers.") from None
    else:
        mean = _first_image(parse_blob_file(data, display(found)), display(found))
    if mean.ndim not in (3, 4) or mean.size != np.prod(mean.shape[-3:]):
        raise SparkdlError(f"{display(found)} is {format_shape(mean.shape)}, not one image.")
    return mean.reshape(mean.shape[-3:])


def _first_image(blob: Array, name: str) -> Array:
    """Caffe takes the first axis for the images, and gives missing axes a size of 1."""
    if blob.ndim < 3 and blob.shape[:1] == (1,):
        return blob.reshape(-1, 1, 1)
    if blob.ndim != 4:
        return blob
    if len(blob) > 1:
        warn_once(
            f"{name} is {format_shape(blob.shape)}, and only the first of its {len(blob)} images "
            "is the mean, here as in Caffe."
        )
    return blob[:1]


@dataclass(frozen=True)
class _Describer:
    proto: pb.LayerParameter
    place: str
    dataset: Dataset
    sample: Records
    reading: ReadOptions

    def tops(self) -> Iterator[TopSpec]:
        proto, names = self.proto, self.proto.top
        if proto.type in ("CoSData", "HDF5Data") and proto.HasField("transform_param"):
            raise SparkdlError(f"{proto.type} takes no transform_param of its own. Remove it.")
        if proto.type == "CoSData":
            declared_shapes(proto)
            yield from map(self._cos_top, range(len(names)))
        elif proto.type == "HDF5Data":
            if not self.sample.count:
                raise SparkdlError(
                    f"{self.dataset.name} has no rows to take the tops' shapes from."
                )
            for index, name in enumerate(names):
                yield TopSpec(name, index, np.shape(self.sample.value(index, 0)))
        elif len(names) not in (1, 2):
            raise SparkdlError(f"it has {len(names)} tops. Name one for data and one for labels.")
        else:
            image = self._image(0, self._effective_transform(), *self._declared())
            yield TopSpec(names[0], 0, image.sample_shape, image)
            yield from (label_top(name, self.dataset, self.reading.classes) for name in names[1:])

    def _effective_transform(self) -> pb.TransformationParameter:
        """The layer's transform, without force_color and force_gray where Caffe ignores them."""
        transform = pb.TransformationParameter()
        transform.CopyFrom(self.proto.transform_param)
        flags = [name for name in ("force_color", "force_gray") if getattr(transform, name)]
        if self.proto.type == "ImageData":
            for name in flags:
                warn_once(
                    f"{self.place}: {name} has no effect in an ImageData layer, here as in Caffe. "
                    "Set is_color."
                )
            transform.force_color = transform.force_gray = False
        elif flags and not self.dataset.photos and self._sample_is_raw():
            for name in flags:
                warn_once(f"{self.place}: {name} has no effect on raw pixels, here as in Caffe.")
            # One of them alone still applies to any encoded record that comes later.
            if len(flags) == 2:
                transform.force_color = transform.force_gray = False
        return transform

    def _sample_is_raw(self) -> bool:
        for index in range(self.sample.count):
            with suppress(BadRecord):
                if isinstance(self.sample.value(0, index), Encoded):
                    return False
        return self.sample.count > 0

    def _declared(self) -> tuple[Shape, bool]:
        """The records' shape, with 0 for what the layer leaves open, and whether to resize."""
        memory, listed = self.proto.memory_data_param, self.proto.image_data_param
        if self.proto.type == "MemoryData":
            crop = self.proto.transform_param.crop_size
            takes_any_size = crop or batch_size(self.proto) == 1
            if takes_any_size and memory.channels and not (memory.height or memory.width):
                # Images of any size are cropped as they are, or go through the net one by one.
                return (memory.channels, crop, crop), self.reading.resize
            if not all(shape := (memory.channels, memory.height, memory.width)):
                raise SparkdlError("memory_data_param needs channels, height and width.")
            return shape, self.reading.resize
        if self.proto.type != "ImageData":
            return (0, 0, 0), self.reading.resize
        if bool(listed.new_height) != bool(listed.new_width):
            raise SparkdlError("give both new_height and new_width, or neither.")
        channels = 3 if listed.is_color else 1
        sizes = (listed.new_height, listed.new_width)
        return (channels, *sizes), self.reading.resize or all(sizes)

    def _cos_top(self, index: int) -> TopSpec:
        column, name = self.proto.cos_data_param.top[index], self.proto.top[index]
        shape, image = column_shape(column), None
        if column.type in IMAGE_COLUMNS:
            declared = (column.channels, column.height, column.width)
            image = self._image(index, column.transform_param, declared, self.reading.resize)
            shape = shape if all(shape) else image.sample_shape
            if math.prod(shape) != math.prod(image.sample_shape) or (
                len(shape) == 3 and shape != image.sample_shape
            ):
                raise SparkdlError(
                    f'its top "{name}" should be {format_shape(shape)}, but its transform gives '
                    f"{format_shape(image.sample_shape)}. Correct its out_ sizes."
                )
        elif column.HasField("transform_param"):
            raise SparkdlError(f'its top "{name}" is no image, so it takes no transform_param.')
        elif not all(shape):
            raise SparkdlError(
                f'its top "{name}" would be {format_shape(shape)}. Give it channels, height and '
                "width, or fewer with sample_num_axes."
            )
        if column.transpose and not shape:
            raise SparkdlError(f'its top "{name}" has no axis to put before the batch.')
        return TopSpec(name, index, shape, image, int(column.transpose))

    def _image(
        self, column: int, transform: pb.TransformationParameter, declared: Shape, resize: bool
    ) -> ImageSpec:
        if transform.force_color and transform.force_gray:
            raise SparkdlError("it sets both force_color and force_gray. Keep one.")
        mean, photos, crop = self._mean(transform), self.dataset.photos, transform.crop_size
        forced = 3 if transform.force_color else 1 if transform.force_gray else None
        channels = forced or declared[0] or (self._guess_channels(column, mean) if photos else None)
        smooth = (
            transform.Interpolation.Name(transform.interpolation).lower()
            if transform.interpolation
            else None
        )
        decoding = Decoding(
            channels, photos or forced is not None, photos, None, transform.resize_shorter, smooth
        )
        _check_recipe(transform, resize)
        if transform.rgb and transform.mean_file and mean is not None:
            mean = mean[::-1].copy()
        first_id, first = self._first_shape(column, decoding, declared)
        sizes = declared[1:] if all(declared[1:]) and (resize or not crop) else first[1:]
        if resize:
            if not all(declared[1:]) and transform.mean_file and mean is not None:
                sizes = mean.shape[1:]
            decoding = replace(decoding, resize_to=(max(sizes[0], crop), max(sizes[1], crop)))
            sizes = decoding.resize_to or sizes
            first = (first[0], *sizes)
        shape = (declared[0] or first[0], *sizes)
        if transform.mean_file and mean is not None and (*mean.shape, 1) == (1, *shape):
            # Caffe takes a blob of three axes for images that are one pixel wide.
            mean = mean.reshape(shape)
        training = self.reading.training
        spec = ImageSpec(
            decoding,
            shape,
            crop,
            training,
            transform.mirror,
            transform.scale,
            mean,
            tuple(transform.std_value),
            transform.rgb,
            transform.min_crop_area or None,
        )
        is_alone = self.proto.type != "CoSData" and batch_size(self.proto) == 1
        if is_alone and not (any(declared[1:]) or crop or resize or spec.has_mean_image):
            # Caffe reshapes the net for each batch.
            spec = replace(spec, sizes_vary=True)
        if spec.min_crop_area and training:
            first = (first[0], crop, crop)
        with located(f'{self.dataset.name}, record "{first_id}"'):
            check_pixels(spec, first)
        _check_mean(transform, mean, shape)
        return spec

    def _first_shape(self, column: int, decoding: Decoding, declared: Shape) -> tuple[str, Shape]:
        """The id and the shape of the first record that can be read."""
        failures = []
        for index in range(self.sample.count):
            name = self.sample.id_of(index)
            try:
                return name, decoding.pixels(self.sample.value(column, index)).shape
            except BadRecord as error:
                place = f'{self.dataset.name}, record "{name}"'
                skips = self.reading.skips_bad_records
                failures.append(BadRecord(f"{place}: {error}") if skips else error.stopping(place))
                if not self.reading.skips_bad_records:
                    break
        if failures and not (self.reading.skips_bad_records and all(declared)):
            raise failures[0]
        if not all(declared):
            raise SparkdlError(f"{self.dataset.name} has no records to take the images' size from.")
        return "", declared

    def _guess_channels(self, column: int, mean: Array | None) -> int:
        """Photos are colour, unless the mean or all those of the sample are grey."""
        from sparkdl.data.images.decoding import is_grey

        if mean is not None and mean.size > 1:
            return len(mean)
        found = set()
        for index in range(self.sample.count):
            with suppress(BadRecord):
                value = self.sample.value(column, index)
                found.add(
                    (1 if is_grey(value.data) else 3)
                    if isinstance(value, Encoded)
                    else len(np.atleast_1d(value))
                )
        return 3 if max(found, default=4) == 4 else max(found)

    def _mean(self, transform: pb.TransformationParameter) -> Array | None:
        if transform.mean_file and transform.mean_value:
            raise SparkdlError("it sets both mean_file and mean_value. Keep one.")
        if transform.mean_value:
            return np.array(transform.mean_value, np.float32).reshape(-1, 1, 1)
        if not transform.mean_file:
            return None
        if attached := self.reading.attached.get(transform.mean_file):
            return parse_blob_file(attached, transform.mean_file).squeeze(0)
        return read_mean(transform.mean_file, self.reading.storage, self.reading.named_in)


def _check_recipe(transform: pb.TransformationParameter, resize: bool) -> None:
    if transform.resize_shorter or transform.HasField("min_crop_area"):
        if not transform.crop_size or transform.mean_file:
            raise SparkdlError(
                "resize_shorter and min_crop_area need a crop_size, and take no mean_file."
            )
        if transform.resize_shorter and (
            resize or not transform.crop_size <= transform.resize_shorter <= 4096
        ):
            raise SparkdlError(
                "resize_shorter must be from crop_size to 4096, and takes the place of -resize."
            )
        if transform.HasField("min_crop_area") and not 0 < transform.min_crop_area <= 1:
            raise SparkdlError("min_crop_area is a share of the image: above 0, and at most 1.")
    if not all(each > 0 for each in transform.std_value):
        raise SparkdlError("each std_value must be above 0.")


def _check_mean(transform: pb.TransformationParameter, mean: Array | None, shape: Shape) -> None:
    if mean is not None and transform.mean_file and mean.shape != shape:
        raise SparkdlError(
            f"the mean in {transform.mean_file} is {format_shape(mean.shape)}, but the images are "
            f"{format_shape(shape)}. Compute the mean at that size, or use mean_value."
        )
    for name in ("mean_value", "std_value"):
        if (count := len(getattr(transform, name))) not in (0, 1, shape[0]):
            raise SparkdlError(
                f"it has {count} {name}, but the images are {format_shape(shape)}. Give one, or "
                "one for each channel."
            )
    if transform.rgb and shape[0] != 3:
        raise SparkdlError(f"rgb needs 3 channels, but the images are {format_shape(shape)}.")
