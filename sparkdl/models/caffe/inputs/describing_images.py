"""Works out the ImageSpec of one top, from its transform and from a sample of its records."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.specs import Decoding, ImageSpec
from sparkdl.data.records import Dataset, Encoded, Records
from sparkdl.errors import BadRecord, SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import parse_blob_file
from sparkdl.models.caffe.inputs.means import read_mean
from sparkdl.models.caffe.inputs.options import ReadOptions
from sparkdl.models.caffe.inputs.specs import check_pixels
from sparkdl.models.caffe.inputs.transform_checks import check_mean, check_transform


@dataclass(frozen=True, kw_only=True)
class ImageColumn:
    """A column of images, with what its data layer says about it."""

    dataset: Dataset
    sample: Records
    #: Which of the records' columns it is.
    column: int
    transform: pb.TransformationParameter
    #: channels x height x width, with 0 for what the layer leaves open.
    declared: Shape
    resize: bool
    #: Whether each batch is one image, for which Caffe reshapes the net.
    is_one_at_a_time: bool
    options: ReadOptions

    def describe(self) -> ImageSpec:
        transform = self.transform
        check_transform(transform, self.resize)
        crop = transform.crop_size
        mean = self._mean()
        decoding = self._decoding(mean)
        first_id, first_shape = self._first_shape(decoding)
        size = self._size(first_shape, mean)
        if self.resize:
            decoding = replace(decoding, resize_to=size)
            first_shape = (first_shape[0], *size)
        shape = (self.declared[0] or first_shape[0], *size)
        if transform.mean_file and mean is not None and (*mean.shape, 1) == (1, *shape):
            # Caffe takes a blob of three axes for images that are one pixel wide.
            mean = mean.reshape(shape)
        spec = ImageSpec(
            decoding=decoding,
            record_shape=shape,
            crop_size=crop,
            random_crop=self.options.training,
            mirror=transform.mirror,
            scale=transform.scale,
            mean=mean,
            std=tuple(transform.std_value),
            rgb=transform.rgb,
            min_crop_area=transform.min_crop_area or None,
        )
        has_one_size = any(self.declared[1:]) or crop or self.resize or spec.has_mean_image
        if self.is_one_at_a_time and not has_one_size:
            spec = replace(spec, sizes_vary=True)
        if spec.resizes_crops:
            first_shape = (first_shape[0], crop, crop)
        with located(self._record_place(first_id)):
            check_pixels(spec, first_shape)
        check_mean(transform, mean, shape)
        return spec

    def _mean(self) -> Array | None:
        """In the order of channels that the net is given."""
        transform = self.transform
        if transform.mean_value:
            return np.array(transform.mean_value, np.float32).reshape(-1, 1, 1)
        if not transform.mean_file:
            return None
        if attached := self.options.attached.get(transform.mean_file):
            mean = parse_blob_file(attached, transform.mean_file).squeeze(0)
        else:
            mean = read_mean(transform.mean_file, self.options.storage, self.options.named_in)
        return mean[::-1].copy() if transform.rgb else mean

    def _decoding(self, mean: Array | None) -> Decoding:
        transform = self.transform
        photos = self.dataset.photos
        channels = self.declared[0] or None
        if transform.force_color:
            channels = 3
        elif transform.force_gray:
            channels = 1
        elif photos and not channels:
            channels = self._guess_channels(mean)
        smooth = None
        if transform.interpolation:
            smooth = transform.Interpolation.Name(transform.interpolation).lower()
        return Decoding(
            channels=channels,
            follow_exif=photos or transform.force_color or transform.force_gray,
            converts_raw=photos,
            resize_shorter=transform.resize_shorter,
            smooth=smooth,
        )

    def _size(self, first_shape: Shape, mean: Array | None) -> tuple[int, int]:
        """The height and the width of the images before any crop."""
        crop = self.transform.crop_size
        is_declared = all(self.declared[1:])
        if is_declared and (self.resize or not crop):
            _, height, width = self.declared
        elif self.resize and self.transform.mean_file and mean is not None:
            _, height, width = mean.shape
        else:
            _, height, width = first_shape
        return (max(height, crop), max(width, crop)) if self.resize else (height, width)

    def _first_shape(self, decoding: Decoding) -> tuple[str, Shape]:
        """The id and the shape of the first record that can be read."""
        failures = []
        for index in range(self.sample.count):
            record_id = self.sample.id_of(index)
            try:
                return record_id, decoding.pixels(self.sample.value(self.column, index)).shape
            except BadRecord as error:
                if not self.options.skips_bad_records:
                    raise error.stopping(self._record_place(record_id)) from None
                failures.append(BadRecord(f"{self._record_place(record_id)}: {error}"))
        if all(self.declared):
            return "", self.declared
        if failures:
            raise failures[0]
        raise SparkdlError(f"{self.dataset.name} has no records to take the images' size from.")

    def _guess_channels(self, mean: Array | None) -> int:
        """Photos are colour, unless the mean or all those of the sample are grey."""
        from sparkdl.data.images.decoding import is_grey

        if mean is not None and mean.size > 1:
            return len(mean)
        found = set()
        for index in range(self.sample.count):
            with suppress(BadRecord):
                value = self.sample.value(self.column, index)
                if isinstance(value, Encoded):
                    found.add(1 if is_grey(value.data) else 3)
                else:
                    found.add(len(np.atleast_1d(value)))
        most = max(found, default=3)
        # A fourth channel is alpha, which is dropped.
        return 3 if most == 4 else most

    def _record_place(self, record_id: str) -> str:
        return f'{self.dataset.name}, record "{record_id}"'
