from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.models.caffe.inputs.test_batches import read
from tests.models.caffe.training.test_rules import LEAST_SQUARES
from tests.parity.layers import one, whole
from tests.support import (
    data_layer,
    encoded_datum,
    make_net,
    make_solver,
    refusal,
    write_datums,
    write_project,
)

MODELS = """from collections import OrderedDict
from torch import nn

def small(width):
    stem = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width))
    return nn.Sequential(OrderedDict(stem=stem, flat=nn.Flatten(), head=nn.Linear(36 * width, 3)))
"""
BODY = """layer { name: "net" type: "Torch" bottom: "data" top: "ip"
  torch_param { factory: "models:small" args: '{"width": 2}' %s } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }"""


def trained(options=""):
    Path("models.py").write_text(MODELS)
    write_project(body=BODY % options)
    solver = make_solver()
    before = {name: each.clone() for name, each in solver.net.layers[1].module.state_dict().items()}
    solver.step(3)
    after = solver.net.layers[1].module.state_dict()
    return solver.net, {name for name in before if not torch.equal(before[name], after[name])}


def test_submodules_are_blobs():
    net, changed = trained()
    assert "stem.1.running_mean" in changed
    x = torch.randn(5, 3, 8, 8)
    found = net.eval()({"data": x}, ["net/stem.0", "ip"])
    module = net.layers[1].module
    torch.testing.assert_close(list(found.values()), [module.stem[0](x), module(x)])
    assert 'Did you mean "stem"?' in refusal(net, {"data": x}, ["net/stemm"])


def test_frozen_submodules_keep_their_weights_and_statistics():
    assert trained('frozen: "st*"')[1] == {"head.weight", "head.bias"}
    assert trained('frozen: "stem" frozen: "head.weight"')[1] == {"head.bias"}
    assert 'no submodule "tail"' in refusal(trained, 'frozen: "tail"')


def test_adamw_with_warm_up_and_cosine_is_torchs():
    settings = {
        "type": '"AdamW"',
        "lr_policy": '"cosine"',
        "warmup_iter": 2,
        "delta": 0.01,
        "weight_decay": 0.3,
    }
    write_project("", LEAST_SQUARES, records=0, **settings)
    solver = make_solver()
    weights = solver.net.params["ip"][0].detach().clone().requires_grad_()
    optimizer = torch.optim.AdamW([weights], betas=(0.8, 0.999), eps=0.01, weight_decay=0.3)
    for factor in (1 / 3, 2 / 3, *((1 + np.cos(np.pi * step / 6)) / 2 for step in range(6))):
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        optimizer.zero_grad()
        ((0.5 * weights.sum() - 2) ** 2 / 2).backward()
        optimizer.step()
    solver.step(8)
    torch.testing.assert_close(solver.net.params["ip"][0], weights)


def test_label_smoothing_is_torchs():
    case = one(
        "SoftmaxWithLoss", "loss_param { label_smoothing: 0.2 }", x=(4, 3), label=whole((4,), 3)
    )
    x, labels = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    expected = nn.functional.cross_entropy(x, labels, label_smoothing=0.2)
    torch.testing.assert_close(make_net(case.prototxt())({"x": x, "label": labels})["y"], expected)


PHOTO = np.random.RandomState(0).randint(256, size=(3, 20, 30), dtype=np.uint8)


def test_resize_then_crop_in_rgb_with_a_deviation():
    write_datums("db", [encoded_datum(PHOTO)])
    transform = (
        "rgb: true mean_value: [1, 2, 3] std_value: [2, 4, 8] resize_shorter: 10 crop_size: 8 "
        "interpolation: BICUBIC"
    )
    data, _ = read(data_layer(transform=transform, extra="phase: TEST"))
    resized = Image.fromarray(PHOTO[::-1].transpose(1, 2, 0)).resize((15, 10), Image.BICUBIC)
    expected = (np.asarray(resized)[1:9, 3:11] - [1, 2, 3]) / [2, 4, 8]
    np.testing.assert_allclose(data[0].transpose(1, 2, 0), expected)


def test_random_resized_crops_cover_the_areas_asked_for():
    ramps = np.uint8([*np.mgrid[:100, :100], np.zeros((100, 100))])
    write_datums("db", [encoded_datum(ramps)])
    data, _ = read(data_layer(transform="crop_size: 100 min_crop_area: 0.25"), range(200))
    areas = np.ptp(data[:, 0], (1, 2)) * np.ptp(data[:, 1], (1, 2)) / 99**2
    assert 0.22 < areas.min() < 0.3 < 0.9 < areas.max() <= 1


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("resize_shorter: 9", "need a crop_size"),
        ("std_value: 0", "above 0"),
        ("std_value: [1, 2]", "it has 2 std_value"),
    ],
)
def test_mistakes_in_a_recipe(transform, expected):
    write_datums("db", [encoded_datum(PHOTO)])
    assert expected in refusal(read, data_layer(transform=transform))
