"""Refuses a transform_param whose fields do not fit each other, or the images."""

from sparkdl.arrays import Array, Shape
from sparkdl.errors import SparkdlError, format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb

_LONGEST_SHORTER_SIDE = 4096


def check_transform(transform: pb.TransformationParameter, resize: bool) -> None:
    """`resize` says that images are resized to the layer's height and width."""
    if transform.force_color and transform.force_gray:
        raise SparkdlError("it sets both force_color and force_gray. Keep one.")
    if transform.mean_file and transform.mean_value:
        raise SparkdlError("it sets both mean_file and mean_value. Keep one.")
    shorter = transform.resize_shorter
    resizes_crops = transform.HasField("min_crop_area")
    if (shorter or resizes_crops) and (not transform.crop_size or transform.mean_file):
        raise SparkdlError(
            "resize_shorter and min_crop_area need a crop_size, and take no mean_file."
        )
    if shorter and (resize or not transform.crop_size <= shorter <= _LONGEST_SHORTER_SIDE):
        raise SparkdlError(
            f"resize_shorter must be from crop_size to {_LONGEST_SHORTER_SIDE}, and takes the "
            "place of -resize."
        )
    if resizes_crops and not 0 < transform.min_crop_area <= 1:
        raise SparkdlError("min_crop_area is a share of the image: above 0, and at most 1.")
    if not all(each > 0 for each in transform.std_value):
        raise SparkdlError("each std_value must be above 0.")


def check_mean(transform: pb.TransformationParameter, mean: Array | None, shape: Shape) -> None:
    """`shape` is channels x height x width of the images before any crop."""
    if mean is not None and transform.mean_file and mean.shape != shape:
        raise SparkdlError(
            f"the mean in {transform.mean_file} is {format_shape(mean.shape)}, but the images are "
            f"{format_shape(shape)}. Compute the mean at that size, or use mean_value."
        )
    for name in ("mean_value", "std_value"):
        count = len(getattr(transform, name))
        if count not in (0, 1, shape[0]):
            raise SparkdlError(
                f"it has {count} {name}, but the images are {format_shape(shape)}. Give one, or "
                "one for each channel."
            )
    if transform.rgb and shape[0] != 3:
        raise SparkdlError(f"rgb needs 3 channels, but the images are {format_shape(shape)}.")
