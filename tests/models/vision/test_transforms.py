"""The Param imageTransform."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch import nn

from sparkdl import Trainer
from sparkdl.engine.batches import make_batch
from sparkdl.engine.fingerprint import fingerprint
from tests.models.vision.images import (
    PHOTOS,
    classification,
    image_file,
    load,
    outputs,
    pillow,
    raw_image,
    rows_of,
)
from tests.support import refusal


def as_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def small(image):
    return as_tensor(image.resize((6, 4)))


def noisy(image):
    return small(image) + torch.rand(()) + np.random.rand() + random.random()


def linear(transform, **spec):
    return load(lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 2)), transform=transform, **spec)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_torchvisions_transforms_give_their_own_values(version):
    from torchvision import transforms
    from torchvision.transforms import v2

    if version == "v1":
        steps = [transforms.Resize(9), transforms.CenterCrop(8), transforms.ToTensor()]
    else:
        steps = [v2.Grayscale(), v2.ToImage(), v2.Resize((8, 7)), v2.ToDtype(torch.float64, True)]
    transform = transforms.Compose(steps)
    backbone = load(nn.Flatten(), transform=transform)
    expected = torch.stack([transform(pillow(each)) for each in PHOTOS]).flatten(1).float()
    for images in (PHOTOS, list(map(raw_image, PHOTOS))):
        np.testing.assert_array_equal(outputs(backbone, images), expected)
    rarely = transforms.Compose([v2.RandomHorizontalFlip(1e-9), transform])
    assert "would make predictions random" in refusal(load, nn.Flatten(), transform=rarely)


def test_it_gets_upright_rgb_images():
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = pillow(PHOTOS[0]).convert("L")
    grey.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    turned = image_file(PHOTOS[0]) | {"data": Path("turned.png").read_bytes()}
    (found,) = outputs(load(nn.Flatten(), transform=small), [turned])
    np.testing.assert_array_equal(found, small(grey.convert("RGB")).flatten())


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda image: image.resize((6, 4)), "End it with ToTensor()"),
        (lambda image: (255 * small(image)).byte(), "returns torch.uint8"),
        (lambda image: small(image.resize((6, 6))).repeat(1, 2, 1).permute(1, 2, 0), "come first"),
        (lambda image: small(image)[None], "with no other axis"),
        (lambda image: {"image": small(image)}, "returns a dict"),
        (as_tensor, "a batch needs one size"),
        (lambda image: image.absent, "raised AttributeError"),
        (noisy, "would make predictions random"),
        ((small, noisy), "would make predictions random"),
        (lambda image: small(image) + random.SystemRandom().random(), "make predictions random"),
        ((lambda image: small(image)[:, :2], small), "3 x 2 x 6 for training"),
        (lambda image: small(image)[:1], "1 x 4 x 6 (see imageTransform"),
    ],
)
def test_an_unusable_transform_is_refused(transform, expected):
    assert expected in refusal(linear, transform)


def test_the_params_beside_it_are_refused_or_checked():
    assert "would have no effect" in refusal(linear, small, mean=[0.5])
    assert "would have no effect" in refusal(linear, small, std=[0.5])
    assert "imageSize is 8 x 8, but" in refusal(linear, small, size=(8, 8))


def test_with_image_size_it_need_not_resize_and_other_sizes_are_bad_rows():
    task = classification(linear(as_tensor, size=(4, 6)))
    fractions = raw_image(PHOTOS[2, :, :4, :6] / np.float32(2))
    rows = rows_of([PHOTOS[0, :, :4, :6], PHOTOS[1], fractions])
    batch = make_batch(task, rows, training=False, seed=0)
    assert list(batch.kept) == [0]
    assert "gives 3 x 20 x 30 for its image" in batch.errors[1]
    assert "not whole numbers" in batch.errors[2]


def test_only_training_draws_and_the_seed_decides(caplog):
    task = classification(linear((noisy, small)), threads=4)

    def images(training, seed):
        return make_batch(task, rows_of(PHOTOS), training, seed).values["image"]

    assert torch.equal(images(False, 0), torch.stack([small(pillow(each)) for each in PHOTOS]))
    assert torch.equal(images(True, 1), images(True, 1))
    assert not torch.equal(images(True, 1), images(True, 2))
    assert fingerprint(task) != fingerprint(classification(linear(small)))
    assert "generator of its own" not in caplog.text
    linear((lambda image: small(image) + random.SystemRandom().random(), small))
    assert "generator of its own" in caplog.text


@pytest.mark.slow
def test_a_resumed_fit_repeats_the_draws():
    table = pa.Table.from_batches([rows_of(PHOTOS, [0, 1] * 3)])
    epochs = []

    def fit(transform, **options):
        task = classification(linear(transform), batch_size=2)
        return Trainer(task, epochs=3, batchSize=2, **options).fit(table)[1].weight

    def fail_in_the_second(row):
        epochs.append(row["epoch"])
        if len(epochs) == 2:
            raise KeyboardInterrupt

    unbroken = fit((noisy, small), transform_thread_per_device=1)
    resumable = {"checkpointDir": "checkpoints", "callbacks": [fail_in_the_second]}
    with pytest.raises(KeyboardInterrupt):
        fit((noisy, small), **resumable)
    assert torch.equal(fit((noisy, small), transform_thread_per_device=2, **resumable), unbroken)
    assert epochs.count(1) == 1
    assert not torch.equal(fit(small), unbroken)
