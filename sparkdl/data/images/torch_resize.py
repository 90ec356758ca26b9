"""Resizes an image as torchvision does, and so as the processors of transformers 5 do."""

import numpy as np
import torch
from torch.nn import functional as F

from sparkdl.arrays import Array


def resize_with_torch(image: Array, height: int, width: int, smooth: str) -> Array:
    """`image` is height x width x channels of bytes, and `smooth` is "bilinear" or "bicubic"."""
    if image.shape[:2] == (height, width):
        return image
    # torch's vector kernel takes the channels last, as they are here.
    pixels = torch.from_numpy(np.require(image, requirements=("C", "W")))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(pixels, (height, width), mode=smooth, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
