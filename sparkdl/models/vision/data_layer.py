"""Preprocessing as a Caffe MemoryData layer, and back."""

from collections.abc import Mapping

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import parse_blob_file, serialize_image_blob
from sparkdl.models.caffe.inputs.transform_checks import check_mean, check_transform
from sparkdl.models.vision.preprocessing import Preprocessing

_MEAN_FILE = "mean.binaryproto"


def read_data_layer(layer: pb.LayerParameter, files: Mapping[str, bytes]) -> Preprocessing:
    """Images are resized to the layer's height and width. `files` has its mean_file, by name."""
    transform = layer.transform_param
    memory = layer.memory_data_param
    crop = transform.crop_size
    size = None
    if memory.height and not transform.resize_shorter:
        size = (max(memory.height, crop), max(memory.width, crop))
    check_transform(transform, resize=size is not None)
    if not (size or crop):
        raise SparkdlError("the net does not tell the size of its images. Give imageSize.")
    mean_image = None
    if transform.mean_file:
        mean_image = parse_blob_file(files[transform.mean_file], transform.mean_file).squeeze(0)
        if transform.rgb:
            mean_image = mean_image[::-1].copy()
    check_mean(transform, mean_image, (memory.channels, *(size or (crop, crop))))
    interpolation = "opencv"
    if transform.interpolation:
        interpolation = transform.Interpolation.Name(transform.interpolation).lower()
    return Preprocessing(
        channels=memory.channels,
        size=size,
        shorter_side=transform.resize_shorter or None,
        crop=crop or None,
        interpolation=interpolation,
        rgb=transform.rgb,
        mean=tuple(transform.mean_value),
        mean_image=mean_image,
        std=tuple(transform.std_value),
        scale=transform.scale,
    )


def write_data_layer(
    preprocessing: Preprocessing, top: str
) -> tuple[pb.LayerParameter, dict[str, bytes]]:
    """The layer, for batches of one image, and the files that it names."""
    layer = pb.LayerParameter(name="data", type="MemoryData", top=[top])
    memory = layer.memory_data_param
    memory.batch_size = 1
    memory.channels = preprocessing.channels
    if preprocessing.size or preprocessing.shorter_side:
        memory.height, memory.width = preprocessing.size or preprocessing.shape[1:]
    transform = layer.transform_param
    transform.mean_value.extend(preprocessing.mean)
    transform.std_value.extend(preprocessing.std)
    if preprocessing.shorter_side:
        transform.resize_shorter = preprocessing.shorter_side
    if preprocessing.crop:
        transform.crop_size = preprocessing.crop
    if preprocessing.interpolation != "opencv":
        transform.interpolation = transform.Interpolation.Value(preprocessing.interpolation.upper())
    if preprocessing.rgb:
        transform.rgb = True
    if preprocessing.scale != 1:
        transform.scale = preprocessing.scale
    if preprocessing.mean_image is None:
        return layer, {}
    transform.mean_file = _MEAN_FILE
    # A mean_file is in BGR order, like the images that it was computed from.
    stored = preprocessing.mean_image[::-1] if preprocessing.rgb else preprocessing.mean_image
    return layer, {_MEAN_FILE: serialize_image_blob(stored[None])}
