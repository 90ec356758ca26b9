import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sparkdl.data.images.decoding import decode_image, is_plain, read_header
from sparkdl.errors import BadRecord
from tests.support import refusal

RGB = np.zeros((16, 32, 3), np.uint8)
RGB[:, :16], RGB[:, 16:] = (200, 100, 50), (20, 60, 240)
PHOTO = Image.fromarray(RGB)


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def assert_shows(data, expected):
    assert np.abs(decode_image(data, 3, True)[..., ::-1] - expected.astype(float)).mean() < 5


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("P", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("RGB", "BMP", {}),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}),
        ("CMYK", "TIFF", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("P", "GIF", {}),
    ],
)
def test_ordinary_files(mode, kind, options):
    data = saved(PHOTO.quantize() if mode == "P" else PHOTO.convert(mode), kind, **options)
    assert_shows(data, RGB)
    assert read_header(data) == (kind, 16, 32)
    assert decode_image(data, 1, True).shape == (16, 32, 1)
    assert is_plain(data, 3) == ((mode, kind) == ("RGB", "JPEG"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation(kind):
    (exif := Image.Exif())[0x0112] = 6
    data = saved(PHOTO, kind, exif=exif, **({"lossless": True} if kind == "WEBP" else {}))
    assert_shows(data, np.rot90(RGB, -1))
    assert not is_plain(data, 3)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("options", [{}, {"exif": b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0"}])
def test_sixteen_bits_are_scaled(kind, options):
    data = saved(Image.fromarray(np.uint16([[0, 0x4040, 0xFFFF]])), kind, **options)
    for channels in (None, 1, 3):
        assert decode_image(data, channels, True)[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF"])
def test_a_truncated_file_is_bad(kind):
    noise = np.random.RandomState(0).randint(256, size=(64, 64, 3), dtype=np.uint8)
    data = saved(Image.fromarray(noise), kind)
    assert "not a whole image" in refusal(decode_image, data[: len(data) * 3 // 4], 3, True)


@pytest.mark.parametrize(
    ("kind", "mark", "skip", "form"),
    [("PNG", b"IHDR", 4, ">II"), ("JPEG", b"\xff\xc0", 5, ">HH"), ("BMP", b"BM", 18, "<II")],
)
def test_an_enormous_image_is_refused_by_its_header(kind, mark, skip, form):
    data = bytearray(saved(PHOTO, kind))
    struct.pack_into(form, data, data.index(mark) + skip, 30000, 30000)
    assert "the limit is 134,217,728" in refusal(decode_image, bytes(data), 3, True)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "GIF"]),
    st.dictionaries(st.integers(0, 60), st.integers(0, 255), max_size=2),
)
def test_a_damaged_file_is_read_or_called_bad(kind, changes):
    data = bytearray(saved(PHOTO, kind))
    for at, value in changes.items():
        data[at] = value
    try:
        image = decode_image(bytes(data), 3, True)
    except BadRecord:
        assert changes
    else:
        assert (image.dtype, image.shape[2]) == (np.uint8, 3)
