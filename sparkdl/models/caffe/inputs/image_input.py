"""Gives any images the preprocessing of a net's own input layer.

`predict` puts the layer that is made here in the place of the net's own, so that its images take
the same path as those of a test. The stages of sparkdl.ml read their preprocessing from it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from sparkdl.arrays import Shape
from sparkdl.data.images.specs import ImageSpec
from sparkdl.errors import BadRecord, SparkdlError, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.data_layers import DATA_LAYER_TYPES
from sparkdl.models.caffe.formats.definitions import PlacedLayer
from sparkdl.models.caffe.inputs.means import read_mean
from sparkdl.models.caffe.inputs.opening import Replacement, open_inputs
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.storage.files import Storage

#: The height and the width of images that keep whatever size they come in, until any crop.
ANY_SIZE = (0, 0)


class UnknownImageSize(SparkdlError):
    """Only the layer's source tells the size of its images, and that cannot be read."""


@dataclass(frozen=True)
class ImageInput:
    """A top of an Input layer or of a data layer, which is to be given images."""

    layer: PlacedLayer
    top: str
    #: batch x channels x height x width after any crop, where the prototxt or the weights tell it.
    shape: Shape | None
    #: Finds the mean, and the layer's source.
    options: ReadOptions
    #: Whether a source on another file system may be fetched, just to learn its images' size.
    fetches_source: bool = False
    #: Whether the net may be run on one image at a time, so that each keeps its own size.
    may_run_singly: bool = False

    def own_transform(self) -> pb.TransformationParameter:
        """A copy of the layer's transform, without what only training does."""
        transform = pb.TransformationParameter()
        column = self._column()
        transform.CopyFrom((column or self.layer.proto).transform_param)
        transform.ClearField("mirror")
        transform.ClearField("min_crop_area")
        return transform

    def as_memory_data(
        self, transform: pb.TransformationParameter, size: Shape | None = None
    ) -> pb.LayerParameter:
        """A MemoryData layer with this top, whose height and width images are resized to.

        `transform` takes the place of the layer's own, and `size` that of the size before the crop.
        """
        layer = pb.LayerParameter(
            name="data", type="MemoryData", top=[self.top], transform_param=transform
        )
        transform = layer.transform_param
        mean_shape = None
        if transform.mean_file:
            mean_shape = self._mean_shape(transform.mean_file)
        if transform.resize_shorter and size:
            transform.ClearField("resize_shorter")
        stored = self._stored_shape(transform, mean_shape, size)
        channels = stored[0]
        if channels not in (1, 3):
            raise self._not_images((1, *stored))
        height, width = _size_before_crop(transform, stored[1:], mean_shape, size)
        # Caffe ignores these flags in some layers. The channels are decided here in any case.
        transform.force_color = transform.force_color and channels == 3
        transform.force_gray = transform.force_gray and channels == 1
        layer.memory_data_param.CopyFrom(
            pb.MemoryDataParameter(batch_size=1, channels=channels, height=height, width=width)
        )
        return layer

    def resized(self, size: Shape) -> "ImageInput":
        """The same top, as that of an Input layer which takes images of `size`."""
        transform = self.own_transform()
        known = self._declared_shape()
        channels = known[0] if known else self._likely_channels(transform)
        proto = pb.LayerParameter(type="Input", top=[self.top])
        return replace(self, layer=replace(self.layer, proto=proto), shape=(1, channels, *size))

    def warn_of_unknown_size(self) -> None:
        crop = self.own_transform().crop_size
        warn_once(
            f"{self.layer.place}: its source cannot be read to learn the size of its images before "
            f"the crop, so images are resized to {crop} x {crop}. If training cropped larger ones, "
            "declare their size, as the height and width of a MemoryData layer."
        )

    def _stored_shape(
        self, transform: pb.TransformationParameter, mean_shape: Shape | None, size: Shape | None
    ) -> Shape:
        """channels x height x width of the images that the layer was made for, before any crop."""
        crop = transform.crop_size
        declared = self._declared_shape()
        is_settled = bool(size or mean_shape or transform.resize_shorter)
        # CaffeOnSpark's layers declare the size of the crop, whatever size their images have.
        declares_only_the_crop = (
            declared is not None
            and declared[1:] == (crop, crop)
            and self.layer.proto.type in ("MemoryData", "CoSData")
        )
        if declared and (is_settled or not declares_only_the_crop):
            return declared
        if mean_shape and not declared:
            return mean_shape
        try:
            return self._shape_in_files(may_fetch=self.fetches_source and not declared)
        except SparkdlError as error:
            if declared:
                self.warn_of_unknown_size()
                return declared
            if size or transform.resize_shorter:
                return (self._likely_channels(transform), *(size or (crop, crop)))
            raise UnknownImageSize(str(error)) from None

    def _declared_shape(self) -> Shape | None:
        proto = self.layer.proto
        if self.shape is not None and len(self.shape) != 4:
            raise self._not_images(self.shape)
        if proto.type not in DATA_LAYER_TYPES:
            if self.shape is None:
                raise self._not_images(None)
            return self.shape[1:]
        if proto.type == "ImageData":
            listed = proto.image_data_param
            shape = (3 if listed.is_color else 1, listed.new_height, listed.new_width)
            return shape if all(shape) or proto.transform_param.crop_size else None
        sizes = self._column() or proto.memory_data_param
        shape = (sizes.channels, sizes.height, sizes.width)
        return shape if all(shape) else None

    def _shape_in_files(self, may_fetch: bool) -> Shape:
        """That of the layer's own mean, or else of a sample of its records."""
        if mean_file := self.own_transform().mean_file:
            with suppress(SparkdlError):
                return self._mean_shape(mean_file)
        options = replace(self.options, resize=False)
        if not may_fetch:
            options = replace(options, storage=Storage())
        (source,) = open_inputs([self.layer], options, Replacement())
        (top,) = (each for each in source.spec.tops if each.name == self.top)
        if top.image is None:
            if len(top.shape) != 3:
                raise self._not_images((source.spec.batch_size, *top.shape))
            return top.shape
        sample = source.dataset.sample()
        sizes = set()
        for index in range(sample.count):
            with suppress(BadRecord):
                sizes.add(top.image.decoding.pixels(sample.value(top.column, index)).shape[1:])
        if len(sizes) > 1 and top.image.sizes_vary and not self.may_run_singly:
            warn_once(
                f"{self.layer.place}: its images differ in size, but a stage takes one size, so "
                f"they are resized to {format_shape(top.image.record_shape[1:])}. To choose "
                "another, give imageSize."
            )
        elif len(sizes) > 1 and (top.image.crop_size or top.image.sizes_vary):
            return (top.image.record_shape[0], *ANY_SIZE)
        return top.image.record_shape

    def _mean_shape(self, mean_file: str) -> Shape:
        return read_mean(mean_file, self.options.storage, self.options.named_in).shape

    def _likely_channels(self, transform: pb.TransformationParameter) -> int:
        """Where this is wrong, the first layer's weights do not fit, and the error says so."""
        if self.shape:
            return self.shape[1]
        return 1 if transform.force_gray else 3

    def _column(self) -> pb.CoSDataParameter.TopBlob | None:
        proto = self.layer.proto
        if proto.type != "CoSData":
            return None
        return proto.cos_data_param.top[list(proto.top).index(self.top)]

    def _not_images(self, shape: Shape | None) -> SparkdlError:
        found = format_shape(shape) if shape else "without a shape"
        return SparkdlError(
            f'{self.layer.place}: its top "{self.top}" is {found}, but images need batch x 1 or 3 '
            "channels x height x width."
        )


def resizes(layer: pb.LayerParameter) -> bool:
    """Whether a data layer that stands in for a net's own resizes images to its declared size."""
    return bool(layer.memory_data_param.height and not layer.transform_param.resize_shorter)


def describe_steps(image: ImageSpec) -> str:
    """What happens to an image's size, in words for the user."""
    steps = []
    if image.decoding.resize_to:
        steps.append(f"resized to {format_shape(image.decoding.resize_to)}")
    elif image.decoding.resize_shorter:
        steps.append(f"resized to a shorter side of {image.decoding.resize_shorter}")
    else:
        steps.append("not resized")
    if image.crop_size:
        steps.append(f"cropped to the central {image.crop_size} x {image.crop_size}")
    return ", and ".join(steps)


def _size_before_crop(
    transform: pb.TransformationParameter,
    stored: Shape,
    mean_shape: Shape | None,
    requested: Shape | None,
) -> Shape:
    """Where that is larger than a net without a crop takes, this adds the crop to `transform`."""
    crop = transform.crop_size
    if transform.resize_shorter:
        return (crop, crop)
    net_size = (crop, crop) if crop else stored
    # Training resized its images to the size of the mean, and cropped them.
    size = requested or (mean_shape[1:] if mean_shape else stored)
    if size in (net_size, ANY_SIZE):
        return size
    if net_size[0] == net_size[1] <= min(size):
        transform.crop_size = net_size[0]
        return size
    if requested:
        raise SparkdlError(
            f"the net takes {format_shape(net_size)}, and that cannot be cropped from images of "
            f"{format_shape(requested)}. Resize them to the net's size or, if that is a square, "
            "to a larger one."
        )
    # The mean or the stored images do not fit the net. The data layer's own checks say which.
    return stored
