"""The Param reducedDecoding, below Spark."""

import io
from dataclasses import replace
from unittest import mock

import cv2
import numpy as np
import pytest
from PIL import Image
from torch import nn

from sparkdl.data.images.specs import Decoding
from sparkdl.data.records import Encoded
from sparkdl.errors import BadRecord
from sparkdl.models.vision.preprocessing import Preprocessing
from sparkdl.models.vision.tasks import ImageOutputs
from tests.models.vision.hubs import write_transformers
from tests.models.vision.images import classification, image_file, load, rows_of
from tests.support import refusal

WHOLE = Decoding(channels=3, follow_exif=True, resize_shorter=16, smooth="bicubic")
REDUCED = replace(WHOLE, reduces=True)


def photo(height=300, width=421, mode="RGB", kind="JPEG", orientation=1, **options):
    """Its colours change smoothly, and it has no symmetry."""
    colours = np.random.RandomState(0).randint(0, 256, (4, 5, 3), np.uint8)
    image = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
    exif = Image.Exif()
    exif[0x0112] = orientation
    buffer = io.BytesIO()
    image.convert(mode).save(buffer, kind, exif=exif, **options)
    return buffer.getvalue()


def decoded_sizes(action):
    """The height and the width of each image as OpenCV has decoded it."""
    sizes = []
    decode = cv2.imdecode

    def record(*arguments):
        image = decode(*arguments)
        sizes.append(image.shape[:2])
        return image

    with mock.patch.object(cv2, "imdecode", record):
        action()
    return sizes


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "L"},
        {"mode": "CMYK"},
        {"progressive": True},
        *({"orientation": each} for each in range(1, 9)),
        # Its sides, rounded up to eighths, would be resized to a width of 23 and not of 24.
        {"height": 257, "width": 386},
        {"height": 300, "width": 303},
        {"height": 70, "width": 1400},
    ],
)
def test_a_jpeg_shows_the_same_picture(options, channels):
    file = Encoded(photo(**options))
    whole = replace(WHOLE, channels=channels).pixels(file)
    reduced = replace(REDUCED, channels=channels).pixels(file)
    assert reduced.shape == whole.shape
    assert 0 < np.abs(reduced - whole.astype(float)).mean() < 5


@pytest.mark.parametrize(
    ("side", "decoded"), [(20, 20), (63, 63), (64, 32), (255, 64), (256, 32), (800, 100)]
)
def test_a_jpeg_is_decoded_at_twice_the_size_that_it_is_resized_to_or_more(side, decoded):
    file = Encoded(photo(side, 1000))
    ((height, _),) = decoded_sizes(lambda: REDUCED.pixels(file))
    assert height == decoded


def test_the_larger_side_of_a_fixed_size_counts():
    decoding = replace(REDUCED, resize_shorter=0, resize_to=(5, 35))
    assert decoded_sizes(lambda: decoding.pixels(Encoded(photo(orientation=6)))) == [(106, 75)]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "GIF"])
def test_other_formats_are_decoded_whole(kind):
    file = Encoded(photo(kind=kind, orientation=6))
    np.testing.assert_array_equal(REDUCED.pixels(file), WHOLE.pixels(file))


@pytest.mark.parametrize("length", [1, 100, 2000, -2])
def test_a_truncated_file_is_bad(length):
    with pytest.raises(BadRecord, match="not a whole image file"):
        REDUCED.pixels(Encoded(photo()[:length]))


@pytest.mark.parametrize(
    ("augmentation", "training", "height"),
    [("none", True, 38), ("crop", True, 75), ("crop", False, 38)],
)
def test_a_fit_reduces_too_and_leaves_random_crops_their_pixels(augmentation, training, height):
    backbone = load(nn.Sequential(nn.Conv2d(3, 2, 16), nn.Flatten()), size=(16, 16))
    task = classification(backbone, augmentation=augmentation, reduces=True)
    rows = rows_of([image_file(np.zeros((3, 1, 1), np.uint8)) | {"data": photo()}])
    ((found, _),) = decoded_sizes(lambda: task.make_batch(rows, training, seed=0))
    assert found == height


def with_transform():
    return load(nn.Flatten(), transform=lambda image: np.ones((3, 4, 4), np.float32))


def with_processor():
    return load(write_transformers("ViT", size=16, resample=0))


def with_crop_alone():
    backbone = load(nn.Flatten(), size=(8, 8))
    return replace(backbone, preprocessing=Preprocessing(channels=3, crop=8))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (with_transform, "imageTransform prepares them"),
        (with_processor, "processor prepares them"),
        (with_crop_alone, "only crops"),
    ],
)
def test_it_is_refused_where_the_size_is_not_known(make, cause):
    backbone = make()
    readout = backbone.readout(None, 1)
    assert cause in refusal(ImageOutputs, backbone=backbone, readout=readout, reduces=True)
