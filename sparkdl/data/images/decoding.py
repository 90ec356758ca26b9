"""Decodes and resizes images as Caffe does: with OpenCV, to height x width x BGR."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import cv2
import numpy as np

from sparkdl.arrays import Array
from sparkdl.errors import BadRecord

#: A file of a few bytes can declare an image of gigabytes.
MAX_PIXELS = 2**27
_BROKEN = "its bytes are not a whole image file. Replace or remove it."
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_ORIENTATION = 0x0112
#: What libjpeg can divide an image's sides by, with OpenCV's flag for each. It suits colour too.
REDUCTIONS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
#: A reduced image keeps this multiple of the size that it is resized to. libjpeg's own filter is
#: crude, and with no margin a model's features change several times as much.
_REDUCTION_MARGIN = 2

# Images are decoded in threads of our own, which OpenCV's pool would only compete with.
cv2.setNumThreads(0)
# OpenCV 4.13 moved this function. The level 0 is silent.
getattr(cv2.utils, "logging", cv2).setLogLevel(0)


class Header(NamedTuple):
    format: str
    height: int
    width: int


def read_header(data: bytes) -> Header:
    """Pillow holds the GIL, so the two common formats are read without it."""
    header = _jpeg_header(data) or _png_header(data)
    if header is None:
        with _opened(data) as image:
            header = Header(image.format, image.height, image.width)
    if header.height * header.width > MAX_PIXELS:
        raise _too_large(f"{header.height:,} x {header.width:,}")
    return header


def decode_image(data: bytes, channels: int | None, follow_exif: bool, reduction: int = 1) -> Array:
    """uint8 pixels with 1 or 3 `channels`, or else with as many as the file has.

    With `channels`, a JPEG's sides may be divided by `reduction`, one of REDUCTIONS, rounding up.
    """
    kind = read_header(data).format
    flags = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(channels or 0, cv2.IMREAD_UNCHANGED)
    if kind == "JPEG" and channels in (1, 3):
        flags |= REDUCTIONS[reduction]
    if not follow_exif:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    image = None
    # Only some versions of OpenCV read GIF, or the orientation of PNG and WebP.
    if kind != "GIF" and not (follow_exif and _may_be_turned(kind, data)):
        with suppress(cv2.error):
            image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        image = _decode_with_pillow(data, channels, follow_exif)
    if image.dtype == np.uint16:
        image = (image // 256).astype(np.uint8)
    return image.reshape(*image.shape[:2], -1)


def decode_reduced(
    data: bytes, channels: int | None, follow_exif: bool, side: int
) -> tuple[Array, tuple[int, int]]:
    """The pixels of an image whose shorter side will be resized to `side`, and their full size.

    Only a JPEG is reduced. The full height and width are those of the upright image.
    """
    header = read_header(data)
    shorter, longer = sorted((header.height, header.width))
    suitable = [each for each in REDUCTIONS if shorter // each >= _REDUCTION_MARGIN * side]
    reduction = max(suitable, default=1)
    image = decode_image(data, channels, follow_exif, reduction)
    is_tall = image.shape[0] > image.shape[1]
    return image, (longer, shorter) if is_tall else (shorter, longer)


def with_channels(image: Array, channels: int) -> Array:
    """Convert grey, BGR or BGRA to grey or BGR. Any other image stays as it is."""
    codes = {
        (1, 3): cv2.COLOR_GRAY2BGR,
        (3, 1): cv2.COLOR_BGR2GRAY,
        (4, 1): cv2.COLOR_BGRA2GRAY,
        (4, 3): cv2.COLOR_BGRA2BGR,
    }
    code = codes.get((image.shape[2], channels))
    if code is None:
        return image
    return cv2.cvtColor(image, code).reshape(*image.shape[:2], channels)


def resize_image(image: Array, height: int, width: int, smooth: str | None = None) -> Array:
    """`smooth` is Pillow's "bilinear" or "bicubic". None is bilinear without antialiasing."""
    if image.shape[:2] == (height, width):
        return image
    if smooth is None:
        resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
        return resized.reshape(height, width, -1)
    from PIL import Image

    method = Image.Resampling[smooth.upper()]
    # Pillow takes three channels at once only as bytes.
    is_colour = image.dtype == np.uint8 and image.shape[2] == 3
    planes = [image] if is_colour else [image[..., at] for at in range(image.shape[2])]
    return np.dstack(
        [np.asarray(Image.fromarray(each).resize((width, height), method)) for each in planes]
    )


def encode_image(image: Array, extension: str) -> bytes:
    if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
        raise BadRecord(f"{extension} holds only grey or colour bytes. Use -encoding raw.")
    return cv2.imencode(f".{extension}", image)[1].tobytes()


def is_grey(data: bytes) -> bool:
    read_header(data)
    with _opened(data) as image:
        return _is_grey(image)


def is_plain(data: bytes, channels: int) -> bool:
    """Whether every reader, Caffe's too, takes this file for upright pixels with `channels`."""
    with _opened(data) as image:
        return bool(
            image.format in ("JPEG", "PNG")
            and image.mode == {1: "L", 3: "RGB"}.get(channels)
            and "transparency" not in image.info
            and (image.format == "JPEG" or data[24] == 8)
            and image.getexif().get(_ORIENTATION, 1) == 1
        )


def _jpeg_header(data: bytes) -> Header | None:
    at = 2
    while data.startswith(b"\xff\xd8") and at + 9 < len(data) and data[at] == 0xFF:
        if data[at + 1] in _JPEG_FRAMES:
            # libjpeg would fill in what is missing with grey.
            if data.rfind(b"\xff\xd9") < at:
                raise BadRecord(_BROKEN)
            return Header("JPEG", *struct.unpack_from(">HH", data, at + 5))
        is_padding = data[at + 1] == 0xFF
        segment_length = data[at + 2] << 8 | data[at + 3]
        at += 1 if is_padding else 2 + segment_length
    return None


def _png_header(data: bytes) -> Header | None:
    if not data.startswith(b"\x89PNG\r\n\x1a\n") or len(data) < 33:
        return None
    if data.rfind(b"IEND") < 0:
        raise BadRecord(_BROKEN)
    width, height = struct.unpack_from(">II", data, 16)
    return Header("PNG", height, width)


def _may_be_turned(kind: str, data: bytes) -> bool:
    return (kind == "PNG" and b"eXIf" in data) or (kind == "WEBP" and b"EXIF" in data)


def _too_large(size: str) -> BadRecord:
    return BadRecord(f"it has {size} pixels, and the limit is {MAX_PIXELS:,}. Shrink or remove it.")


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    from PIL import Image

    # Pillow would run Ghostscript for EPS.
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            yield image
    except Image.DecompressionBombError:
        raise _too_large("too many") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error):
        hint = "it is HEIC, which cannot be read. Export it as JPEG."
        raise BadRecord(hint if data[4:12] in (b"ftypheic", b"ftypmif1") else _BROKEN) from None


def _is_grey(image: Any) -> bool:
    if image.mode == "P":
        palette = image.getpalette()
        return bool(palette[0::3] == palette[1::3] == palette[2::3])
    return image.mode[0] in "1LIF" and image.mode != "LAB"


def _decode_with_pillow(data: bytes, channels: int | None, follow_exif: bool) -> Array:
    from PIL import ImageOps

    with _opened(data) as opened:
        image = ImageOps.exif_transpose(opened) if follow_exif else opened
        if image.mode.startswith("I"):  # `convert` would clip 16 bits, not scale them.
            pixels = (np.asarray(image).clip(0, 65535) // 256).astype(np.uint8)[..., None]
        else:
            pixels = np.ascontiguousarray(np.asarray(image.convert("RGBA"))[..., 2::-1])
        return with_channels(pixels, channels or (1 if _is_grey(image) else 3))
