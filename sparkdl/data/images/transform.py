"""Crops, mirrors and normalizes a whole batch of images on its device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sparkdl.data.images.batches import Images
from sparkdl.data.images.specs import ImageSpec


def image_tensors(images: Images) -> dict[str, Tensor]:
    """The "pixels", and the "corners" and "mirrored" if there are any. Nothing is copied."""
    arrays = {"pixels": images.pixels, "corners": images.corners, "mirrored": images.mirrored}
    return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}


def normalization_tensors(spec: ImageSpec) -> dict[str, Tensor]:
    """The "mean" to subtract and the "factors" to multiply by, where the spec has them."""
    tensors = {}
    if spec.mean is not None:
        tensors["mean"] = torch.tensor(spec.mean)
    if spec.std:
        tensors["factors"] = spec.scale / torch.tensor(spec.std).view(-1, 1, 1)
    return tensors


def transform_images(spec: ImageSpec, tensors: Mapping[str, Tensor]) -> Tensor:
    """N x C x H x W float32, from the tensors of both functions above on one device.

    The cropping comes first, while the pixels are still bytes.
    """
    pixels = tensors["pixels"]
    mean = tensors.get("mean")
    if "corners" in tensors or "mirrored" in tensors:
        rows, columns = _source_coordinates(spec, tensors)
        records = torch.arange(len(pixels), device=pixels.device)[:, None, None]
        pixels = pixels.movedim(1, 3)[records, rows, columns].movedim(3, 1)
        if mean is not None and spec.has_mean_image:
            mean = mean.movedim(0, 2)[rows, columns].movedim(3, 1)
    if spec.rgb:
        pixels = pixels.flip(1)
    data = pixels.to(torch.float32, copy=True)
    if mean is not None:
        data.sub_(mean)
    if "factors" in tensors:
        data.mul_(tensors["factors"])
    elif spec.scale != 1:
        data.mul_(spec.scale)
    return data


def _source_coordinates(spec: ImageSpec, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Where each output pixel comes from: rows as N x H x 1, and columns as N x 1 x W."""
    pixels = tensors["pixels"]
    _, height, width = pixels.shape[1:] if spec.sizes_vary else spec.sample_shape
    rows = torch.arange(height, device=pixels.device).expand(len(pixels), -1)
    columns = torch.arange(width, device=pixels.device).expand(len(pixels), -1)
    if "mirrored" in tensors:
        columns = torch.where(tensors["mirrored"][:, None], columns.flip(1), columns)
    if "corners" in tensors:
        rows = rows + tensors["corners"][:, :1]
        columns = columns + tensors["corners"][:, 1:]
    return rows[:, :, None], columns[:, None, :]
