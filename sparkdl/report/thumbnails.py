"""Small pictures of records, as HTML."""

import base64

import numpy as np

from sparkdl.errors import BadRecord
from sparkdl.report.pages import Markup

_SIDE = 168


def thumbnail(image: object) -> Markup:
    """From a file's bytes, or from pixels as channels x height x width."""
    import cv2

    from sparkdl.data.images import decoding

    try:
        if isinstance(image, bytes):
            pixels = decoding.decode_image(image, 3, True)
        elif isinstance(image, np.ndarray) and image.ndim == 3:
            pixels = np.ascontiguousarray(
                image[: 3 if len(image) in (3, 4) else 1].transpose(1, 2, 0)
            )
        else:
            return Markup("")
    except BadRecord:
        return Markup("(not an image)")
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels, posinf=0, neginf=0)
        pixels = (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
    if (shrink := _SIDE / max(pixels.shape[:2])) < 1:
        size = [max(1, round(side * shrink)) for side in pixels.shape[1::-1]]
        pixels = np.atleast_3d(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
    kind = "jpeg" if shrink < 1 else "png"
    data = base64.b64encode(decoding.encode_image(pixels, kind)).decode()
    # Enlarged smoothly, a tiny image would be a blur.
    style = ' style="image-rendering: pixelated"' * (2 * len(pixels) < _SIDE)
    return Markup(f'<img alt=""{style} src="data:image/{kind};base64,{data}">')
