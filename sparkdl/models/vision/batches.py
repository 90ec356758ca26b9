"""Turns Arrow rows into the tensors of a batch of images and of their labels."""

from functools import lru_cache

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.data.images.batches import DecodePool, make_decoder, place_crops, ready_pixels
from sparkdl.data.images.specs import ImageSpec
from sparkdl.data.images.transform import image_tensors, normalization_tensors
from sparkdl.data.labels import Classes, class_key
from sparkdl.data.records import Records
from sparkdl.data.sources.columns import read_store, to_store
from sparkdl.errors import BadRecord, format_shape

#: The columns of the rows. An image is a struct of data, channels, height, width and encoded.
#: The id is optional, and only tells the user which image is meant.
ID = "id"
IMAGE = "image"
LABEL = "label"


def image_records(images: pa.Array, shape: Shape) -> Records:
    """A column of images as records, whose only column they are.

    Raw pixels that come with no sizes are taken to have `shape`, as channels x height x width.
    """
    store = to_store({"0": images})
    sizes = store["0.sizes"].reshape(len(images), -1)[:, :3]
    sizes[:] = np.where(sizes == 0, shape, sizes)
    return read_store(store, range(len(images)))


def image_batch(
    images: pa.Array, spec: ImageSpec, seed: int, pool: DecodePool
) -> dict[str, Tensor]:
    """What `transform_images` takes. The pixels are still bytes, so they are quick to upload."""
    records = image_records(images, spec.record_shape)
    pixels: Array | list[Array] | None = ready_pixels(records.columns[0], spec)
    if pixels is None:
        decode = make_decoder(spec, records.count, [seed])

        def read(index: int) -> Array:
            return _checked(decode(records.value(0, index), index), spec)

        pixels = list(pool.map(read, range(records.count)))
    return image_tensors(place_crops(pixels, spec, [seed])) | normalization_tensors(spec)


def label_batch(labels: pa.Array, classes: Classes) -> Tensor:
    """The number of each row's class, as int64. Labels are text if there are `classes`."""
    if classes:
        numbers = _class_numbers(classes)
        found = [numbers.get(class_key(name or "")) for name in labels.to_pylist()]
        values = np.array(found, np.float64)
    else:
        values = labels.cast(pa.float64()).to_numpy(zero_copy_only=False)
    # The classes come from these same rows, so only a missing label can be without one.
    if np.isnan(values).any():
        raise BadRecord("its label is missing.")
    return torch.from_numpy(values.astype(np.int64))


def _checked(pixels: Array, spec: ImageSpec) -> Array:
    if len(pixels) != spec.record_shape[0]:
        raise BadRecord(
            f"its image is {format_shape(pixels.shape)}, and {len(pixels)} channels cannot be "
            f"converted to the model's {spec.record_shape[0]}."
        )
    if min(pixels.shape[1:]) < spec.crop_size:
        raise BadRecord(
            f"its image is {format_shape(pixels.shape)}, which is smaller than the net's crop of "
            f"{spec.crop_size}. To resize images, give imageSize."
        )
    return pixels


@lru_cache(maxsize=1)
def _class_numbers(classes: Classes) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes)}
