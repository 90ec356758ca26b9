"""Works out a data layer's DataSpec, from its proto and from a sample of its records."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sparkdl.arrays import Shape
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.labels import Classes
from sparkdl.data.records import Dataset, Encoded, Records
from sparkdl.errors import BadRecord, SparkdlError, format_names, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import check_shape
from sparkdl.models.caffe.formats.declared import (
    IMAGE_COLUMNS,
    batch_size,
    column_shape,
    declared_shapes,
    own_block,
)
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.inputs.describing_images import ImageColumn
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.inputs.specs import DataSpec, TopSpec


def describe(layer: PlacedLayer, dataset: Dataset, options: ReadOptions) -> DataSpec:
    """Checks all that can be checked before the first batch."""
    proto = layer.proto
    size = batch_size(proto)
    if not size:
        raise SparkdlError("batch_size must be 1 or more.")
    if proto.HasField("phase"):
        options = replace(options, training=proto.phase == pb.TRAIN)
    sample = dataset.sample()
    tops = list(_Describer(proto, layer.place, dataset, sample, options).tops())
    for top in tops:
        check_shape((size, *top.shape), "a batch")
    given = {field.name: value for field, value in own_block(proto).ListFields()}
    return DataSpec(
        place=layer.place,
        source=dataset.name,
        tops=tuple(top for top in tops if top.column < len(sample.columns)),
        batch_size=size,
        prefetch=max(1, proto.data_param.prefetch),
        shuffle=given.get("shuffle"),
        rand_skip=proto.image_data_param.rand_skip if proto.type == "ImageData" else 0,
        skips_bad_records=options.skips_bad_records,
        lacking=tuple(top.name for top in tops[len(sample.columns) :]),
    )


def label_top(name: str, dataset: Dataset, classes: Classes) -> TopSpec:
    """`classes` are the model's. The source's own are matched with them by name."""
    own = dataset.classes
    top = TopSpec(name, column=1, shape=())
    if dataset.labels_are_names:
        if twice := [each for each, count in Counter(classes).items() if count > 1 and each in own]:
            raise SparkdlError(f'the list of classes has "{twice[0]}" twice. Remove or rename one.')
        return replace(top, classes=classes or own)
    if not (own and classes) or own == classes:
        return top
    if unknown := [each for each in own if each not in classes]:
        raise SparkdlError(
            f"{dataset.name} has classes that the model does not: {format_names(unknown)}. "
            "Convert all the data with one file for -classes."
        )
    return replace(top, renumbering=tuple(map(classes.index, own)))


@dataclass(frozen=True)
class _Describer:
    proto: pb.LayerParameter
    place: str
    dataset: Dataset
    sample: Records
    options: ReadOptions

    def tops(self) -> Iterator[TopSpec]:
        proto = self.proto
        names = proto.top
        if proto.type in ("CoSData", "HDF5Data") and proto.HasField("transform_param"):
            raise SparkdlError(f"{proto.type} takes no transform_param of its own. Remove it.")
        if proto.type == "CoSData":
            # This checks that the layer has one column for each top.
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
            transform = self._effective_transform()
            declared, resize = self._declared()
            image = self._image(0, transform, declared, resize)
            yield TopSpec(names[0], 0, image.sample_shape, image)
            for name in names[1:]:
                yield label_top(name, self.dataset, self.options.classes)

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
        if self.proto.type == "MemoryData":
            return self._declared_in_memory_data(), self.options.resize
        if self.proto.type != "ImageData":
            return (0, 0, 0), self.options.resize
        listed = self.proto.image_data_param
        if bool(listed.new_height) != bool(listed.new_width):
            raise SparkdlError("give both new_height and new_width, or neither.")
        channels = 3 if listed.is_color else 1
        sizes = (listed.new_height, listed.new_width)
        return (channels, *sizes), self.options.resize or all(sizes)

    def _declared_in_memory_data(self) -> Shape:
        memory = self.proto.memory_data_param
        crop = self.proto.transform_param.crop_size
        takes_any_size = crop or batch_size(self.proto) == 1
        if takes_any_size and memory.channels and not (memory.height or memory.width):
            # Images of any size are cropped as they are, or go through the net one by one.
            return (memory.channels, crop, crop)
        shape = (memory.channels, memory.height, memory.width)
        if not all(shape):
            raise SparkdlError("memory_data_param needs channels, height and width.")
        return shape

    def _cos_top(self, index: int) -> TopSpec:
        column = self.proto.cos_data_param.top[index]
        name = self.proto.top[index]
        shape = column_shape(column)
        image = None
        if column.type in IMAGE_COLUMNS:
            declared = (column.channels, column.height, column.width)
            image = self._image(index, column.transform_param, declared, self.options.resize)
            shape = shape if all(shape) else image.sample_shape
            _check_image_top(name, shape, image.sample_shape)
        elif column.HasField("transform_param"):
            raise SparkdlError(f'its top "{name}" is no image, so it takes no transform_param.')
        elif not all(shape):
            raise SparkdlError(
                f'its top "{name}" would be {format_shape(shape)}. Give it channels, height and '
                "width, or fewer with sample_num_axes."
            )
        if column.transpose and not shape:
            raise SparkdlError(f'its top "{name}" has no axis to put before the batch.')
        return TopSpec(name, index, shape, image, batch_axis=int(column.transpose))

    def _image(
        self, column: int, transform: pb.TransformationParameter, declared: Shape, resize: bool
    ) -> ImageSpec:
        return ImageColumn(
            dataset=self.dataset,
            sample=self.sample,
            column=column,
            transform=transform,
            declared=declared,
            resize=resize,
            is_one_at_a_time=self.proto.type != "CoSData" and batch_size(self.proto) == 1,
            options=self.options,
        ).describe()


def _check_image_top(name: str, shape: Shape, transformed: Shape) -> None:
    """A top with fewer than three axes takes the image's values in any shape."""
    fits = shape == transformed if len(shape) == 3 else math.prod(shape) == math.prod(transformed)
    if not fits:
        raise SparkdlError(
            f'its top "{name}" should be {format_shape(shape)}, but its transform gives '
            f"{format_shape(transformed)}. Correct its out_ sizes."
        )
