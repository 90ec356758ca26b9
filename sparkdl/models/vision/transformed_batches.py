"""Makes a batch of images with a transform: the user's own, or a hub model's processor."""

from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.data.images.batches import DecodePool, make_decoder
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.order import random_bits
from sparkdl.errors import BadRecord, format_shape
from sparkdl.models.vision.batches import checked_pixels, image_records
from sparkdl.models.vision.transforms import ImageTransform, to_pillow


def transformed_batch(
    images: pa.Array,
    transform: ImageTransform,
    spec: ImageSpec,
    *,
    training: bool,
    seed: int,
    pool: DecodePool,
) -> Tensor:
    """N x C x H x W float32. `spec` gives the shape and the augmentation, which comes first."""
    shape = spec.sample_shape
    channels = 3 if transform.is_users else shape[0]
    whole = replace(spec.decoding, channels=channels, resize_to=None)
    spec = replace(spec, decoding=whole, record_shape=(channels, *shape[1:]))
    records = image_records(images, spec.record_shape)
    decode = make_decoder(spec, records.count, [seed])
    flips = random_bits(records.count, seed) % 2 == 1

    def read(index: int) -> Tensor:
        pixels = checked_pixels(decode(records.value(0, index), index), spec)
        if spec.mirror and flips[index]:
            pixels = pixels[:, :, ::-1]
        return _with_shape(transform.apply(to_pillow(pixels), training), shape, transform.title)

    return torch.stack(list(pool.map(read, range(records.count))))


def _with_shape(image: Tensor, shape: Shape, title: str) -> Tensor:
    if image.shape != shape:
        raise BadRecord(
            f"{title} gives {format_shape(image.shape)} for its image, but the model takes "
            f"{format_shape(shape)}. Let the transform resize or crop every image to that size."
        )
    return image
