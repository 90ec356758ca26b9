"""Small pictures of records, as HTML."""

import base64

import numpy as np

from sparkdl.arrays import Array
from sparkdl.errors import BadRecord
from sparkdl.report.pages import Markup

_SIDE = 168


def thumbnail(image: object) -> Markup:
    """From a file's bytes, or from pixels as channels x height x width."""
    if not (isinstance(image, bytes) or (isinstance(image, np.ndarray) and image.ndim == 3)):
        return Markup("")
    try:
        pixels = as_pixels(image)
    except BadRecord:
        return Markup("(not an image)")
    # Enlarged smoothly, a tiny image would be a blur.
    shown_height = len(pixels) * min(1, _SIDE / max(pixels.shape[:2]))
    style = ' style="image-rendering: pixelated"' if 2 * shown_height < _SIDE else ""
    return Markup(f'<img alt=""{style} src="{data_url(pixels, _SIDE)}">')


def as_pixels(image: bytes | Array) -> Array:
    """Returns grey or BGR bytes as height x width x channels. It takes what `thumbnail` does."""
    from sparkdl.data.images.decoding import decode_image

    if isinstance(image, bytes):
        return decode_image(image, 3, True)
    pixels = np.ascontiguousarray(image[: 3 if len(image) in (3, 4) else 1].transpose(1, 2, 0))
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels, posinf=0, neginf=0)
    stretched: Array = 255 * (values - values.min()) / (np.ptp(values) or 1)
    return stretched.astype(np.uint8)


def data_url(pixels: Array, side: int) -> str:
    """Encodes the result of `as_pixels`, shrunk so that neither side is longer than `side`."""
    import cv2

    from sparkdl.data.images.decoding import encode_image

    shrink = side / max(pixels.shape[:2])
    if shrink < 1:
        size = [max(1, round(each * shrink)) for each in pixels.shape[1::-1]]
        pixels = np.atleast_3d(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    kind = "jpeg" if shrink < 1 else "png"
    return f"data:image/{kind};base64,{base64.b64encode(encode_image(pixels, kind)).decode()}"
