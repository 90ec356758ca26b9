"""Makes a batch of images with a transform: the user's own, or a hub model's processor."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.data.images.batches import DecodePool, make_decoder
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.order import random_bits
from sparkdl.data.records import Value
from sparkdl.errors import BadRecord, format_shape
from sparkdl.logs import warn_once
from sparkdl.models.vision.backbone import Backbone
from sparkdl.models.vision.batches import checked_pixels, image_records, preprocess
from sparkdl.models.vision.transforms import to_pillow


def transformed_batch(
    images: pa.Array,
    backbone: Backbone,
    spec: ImageSpec,
    *,
    training: bool,
    seed: int,
    pool: DecodePool,
) -> Tensor:
    """N x C x H x W float32. `spec` gives the shape and the augmentation, which comes first."""
    transform = backbone.transform
    assert transform is not None
    shape = spec.sample_shape
    channels = 3 if transform.is_users else shape[0]
    whole = replace(spec.decoding, channels=channels, resize_to=None, resize_shorter=0)
    spec = replace(spec, decoding=whole, record_shape=(channels, *spec.record_shape[1:]))
    uncropped = replace(spec, crop_size=0)
    records = image_records(images, spec.record_shape)
    decode = make_decoder(spec, records.count, [seed])
    flips = random_bits(records.count, seed) % 2 == 1

    def read(index: int) -> Tensor:
        value = _as_bytes_if_whole(records.value(0, index))
        pixels = checked_pixels(decode(value, index), uncropped)
        if spec.mirror and flips[index]:
            pixels = pixels[:, :, ::-1]
        if pixels.dtype == np.uint8:
            image = transform.apply(to_pillow(pixels), training)
            return _with_shape(image, shape, transform.title)
        if transform.is_users:
            raise BadRecord(
                "its pixels are not whole numbers from 0 to 255, so they make no PIL image for "
                "imageTransform. Scale and round them."
            )
        warn_once(
            "the model's processor takes only whole numbers from 0 to 255, so sparkdl's own "
            "preprocessing prepares the images with other pixels. Its results differ from the "
            "processor's. To avoid that, scale and round the pixels."
        )
        return preprocess(pixels, backbone.preprocessing)

    return torch.stack(list(pool.map(read, range(records.count))))


def _as_bytes_if_whole(value: Value) -> Value:
    if not isinstance(value, np.ndarray) or value.dtype == np.uint8:
        return value
    as_bytes = np.nan_to_num(value).clip(0, 255).astype(np.uint8)
    return as_bytes if np.array_equal(as_bytes, value) else value


def _with_shape(image: Tensor, shape: Shape, title: str) -> Tensor:
    if image.shape != shape:
        raise BadRecord(
            f"{title} gives {format_shape(image.shape)} for its image, but the model takes "
            f"{format_shape(shape)}. Let the transform resize or crop every image to that size."
        )
    return image
