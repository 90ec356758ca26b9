"""Batches, augmentation and the loss."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from sparkdl.data.images.transform import transform_images
from sparkdl.engine.batches import make_batch
from sparkdl.engine.fingerprint import fingerprint
from tests.models.vision.images import (
    PHOTOS,
    classification,
    image_file,
    load,
    outputs,
    raw_image,
    rows_of,
)
from tests.support import FIXTURES, refusal

SMALL = PHOTOS[:, :, :8, :8]


def linear(size=(8, 8), **spec):
    def factory():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * size[0] * size[1], 3))

    return load(factory, size=size, classes=3, **spec)


def inputs(task, training, seed):
    batch = task.make_batch(rows_of([*SMALL] * 3), training, seed)
    assert batch["pixels"].dtype == torch.uint8
    return transform_images(task.backbone.preprocessing.spec(), batch)


def test_files_and_raw_pixels_are_normalized_alike():
    backbone = load(nn.Flatten(), size=(8, 8), mean=[0.1, 0.2, 0.3], std=[0.5])
    expected = (SMALL[:, ::-1] / 255 - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 0.5
    without_sizes = [raw_image(each) | {"channels": 0, "height": 0, "width": 0} for each in SMALL]
    mixed = [*map(raw_image, SMALL[:3]), *map(image_file, SMALL[3:])]
    for images in (SMALL, list(map(raw_image, SMALL)), without_sizes, mixed):
        np.testing.assert_allclose(outputs(backbone, images), expected.reshape(6, -1), atol=1e-6)
    assert "imageStd must be above 0" in refusal(load, nn.Flatten(), std=[0])


def test_flips_are_whole_images_and_only_in_training():
    plain = inputs(classification(linear()), True, 0)
    task = classification(linear(), augmentation="flip")
    assert torch.equal(inputs(task, False, 0), plain)
    drawn = inputs(task, True, 0)
    is_kept = (drawn == plain).flatten(1).all(1)
    is_flipped = (drawn == plain.flip(3)).flatten(1).all(1)
    assert (is_kept ^ is_flipped).all()
    assert 0 < is_kept.sum() < len(plain)


def test_crops_depend_on_the_seed_alone():
    task = classification(linear(), augmentation="crop", threads=1)
    plain = inputs(task, False, 0)
    drawn = inputs(task, True, 5)
    assert torch.equal(plain, inputs(classification(linear()), True, 0))
    assert torch.equal(drawn, inputs(replace(task, threads=3), True, 5))
    assert not torch.equal(drawn, inputs(task, True, 6))
    is_whole = (drawn == plain).flatten(1).all(1) | (drawn == plain.flip(3)).flatten(1).all(1)
    assert is_whole.sum() < len(plain) / 2
    assert "square imageSize" in refusal(classification, linear((8, 9)), augmentation="crop")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([2, 0, None, 1, 1], ()),
        ([2.0, 0.0, np.nan, 1.0, 1.0], ()),
        (["c", "a", " ", "b", "b "], "abc"),
    ],
)
def test_bad_images_and_labels_are_bad_rows(labels, classes):
    broken = image_file(SMALL[0]) | {"data": b"GIF"}
    rows = rows_of([SMALL[0], None, SMALL[1], broken, SMALL[2]], labels)
    batch = make_batch(classification(linear(), classes=tuple(classes), threads=2), rows, True, 0)
    assert batch.values["label"].tolist() == [2, 1]
    assert "has no image" in batch.errors[1]
    assert "label is missing" in batch.errors[2]
    assert "not a whole image file" in batch.errors[3]


def test_the_loss_is_smoothed_cross_entropy():
    task = classification(linear())
    task = replace(task, objective=replace(task.objective, label_smoothing=0.3))
    labels = np.array([0, 1, 2, 0, 1, 2])
    found = task.loss(task.model(), task.make_batch(rows_of(SMALL, labels), False, 0))
    scores = outputs(task.backbone, SMALL)
    logs = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    expected = -(0.7 * logs[range(6), labels] + 0.3 * logs.mean(1)).mean()
    assert found["loss"].item() == pytest.approx(expected, 1e-5)
    assert found["accuracy"].item() == pytest.approx((scores.argmax(1) == labels).mean())


def test_a_task_is_told_by_all_that_changes_its_fit():
    task = classification(linear())
    same = classification(linear(), threads=5)
    same.make_batch(rows_of(SMALL), True, 0)
    assert fingerprint(task) == fingerprint(same)
    others = [
        classification(linear(seed=1)),
        classification(linear(mean=[0.5])),
        replace(task, objective=replace(task.objective, label_smoothing=0.1)),
        replace(task, augmentation="flip"),
    ]
    assert len({fingerprint(each) for each in (task, *others)}) == 5


FINGERPRINT = """
import torch, sparkdl
from sparkdl.engine.fingerprint import fingerprint
from tests.models.vision.images import classification, load

@sparkdl.register_layer("Scaled")
class Scaled(torch.nn.Module):
    def forward(self, x):
        return FACTOR * x

open("net.prototxt", "w").write('''
  input: "data" input_shape { dim: [1, 3, 8, 8] }
  layer { name: "scaled" type: "Scaled" bottom: "data" top: "scaled" }
  layer { name: "ip" type: "InnerProduct" bottom: "scaled" top: "ip"
    inner_product_param { num_output: 3 } }''')
for FACTOR in (2, 3):
    print(fingerprint(classification(load("net.prototxt", classes=3))))
"""


@pytest.mark.slow
def test_a_net_with_a_custom_layer_has_the_same_fingerprint_in_another_process():
    program = f"import sys; sys.path.insert(0, {str(FIXTURES.parents[1])!r})\n{FINGERPRINT}"
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second
    assert len(set(first.split())) == 2
