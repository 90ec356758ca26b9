"""Caffe nets as image models."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from sparkdl import Net, Trainer, pickling, register_layer, user_code
from sparkdl.data.images.transform import transform_images
from sparkdl.models.caffe.formats.weight_files import serialize_safetensors
from tests.models.vision.images import (
    PHOTOS,
    classification,
    learning_shapes,
    load,
    outputs,
    rows_of,
)
from tests.support import input_layer, refusal, write_blob

SMALL = PHOTOS[:, :, :8, :8]
INPUT = input_layer("data", 1, 3, 8, 8)


def dense(name, bottom, top, outputs, extra=""):
    return f"""layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{top}"
      inner_product_param {{ num_output: {outputs} }} {extra} }}"""


def memory_data(sizes, transform):
    return f"""layer {{ name: "in" type: "MemoryData" top: "data"
      memory_data_param {{ batch_size: 2 channels: 3 {sizes} }}
      transform_param {{ {transform} }} }}"""


def classifier(*layers, classes=3, **spec):
    Path("net.prototxt").write_text("\n".join(layers))
    return load("net.prototxt", classes=classes, **spec)


def save_weights(backbone):
    Path("weights").write_bytes(serialize_safetensors(backbone.weights))


@pytest.mark.parametrize(
    ("sizes", "transform"),
    [("height: 20 width: 30", ""), ("height: 8 width: 8", "resize_shorter: 20")],
)
def test_a_prototxt_keeps_its_crop(sizes, transform):
    data = memory_data(sizes, f"crop_size: 8 {transform}")
    found = outputs(classifier(data, dense("ip", "data", "ip", 9)), layer="data")
    np.testing.assert_array_equal(found, PHOTOS[:, :, 6:14, 11:19].reshape(6, -1))


def test_a_mean_image_lines_up_with_random_crops():
    write_blob("mean", PHOTOS[:1].astype(np.float32))
    data = memory_data("height: 20 width: 30", 'crop_size: 8 mean_file: "mean" rgb: true')
    backbone = classifier(data, dense("ip", "data", "ip", 9))
    batch = classification(backbone, augmentation="crop").make_batch(
        rows_of([*[PHOTOS[0]] * 8, PHOTOS[1]]), True, 0
    )
    assert len(batch["corners"].unique(dim=0)) > 4
    images = transform_images(backbone.preprocessing.spec(), batch)
    assert images.flatten(1).any(1).tolist() == [False] * 8 + [True]


def test_layers_of_one_name_are_told_apart():
    layers = [INPUT, dense("ip", "data", "hidden", 4), dense("ip", "hidden", "scores", 5)]
    pretrained = classifier(*layers, classes=5)
    save_weights(pretrained)
    task = classification(classifier(*layers, weights="weights", seed=1))
    net = task.model()
    np.testing.assert_array_equal(net.params["ip"][0].detach(), pretrained.weights.layers["ip"][0])
    assert net.params["ip#2"][0].shape == (3, 4)
    assert net.params["ip#2"][0].any()
    for patterns, learning in ((["*"], [(3, 4), (3,)]), (["ip#2"], [(4, 192), (4,)])):
        net = task.model()
        task.freeze(net, patterns)
        assert learning_shapes(net) == learning
    assert "nothing to train" in refusal(task.freeze, task.model(), ["ip"])
    assert 'no layer "conv"' in refusal(classifier, *layers, frozen=["conv"])


def test_the_optimizer_is_given_each_tensors_multipliers():
    rules = "param { lr_mult: 0 } param { lr_mult: 2 decay_mult: 0 }"
    task = classification(
        classifier(INPUT, dense("a", "data", "a", 4, rules), dense("b", "a", "b", 3))
    )
    net = task.model()
    assert isinstance(net, Net)
    found = [
        (group["lr"], group["weight_decay"], [tuple(each.shape) for each in group["params"]])
        for group in task.parameter_groups(net, 0.25, 0.5)
    ]
    assert found == [(0.5, 0, [(4,)]), (0.25, 0.5, [(3, 4), (3,)])]


@pytest.mark.parametrize("frozen", [[], ["*"]])
def test_statistics_are_trained_unless_they_are_frozen(frozen):
    norm = """layer { name: "norm" type: "BatchNorm" bottom: "data" top: "norm"
      batch_norm_param { use_global_stats: false } }"""
    task = classification(classifier(INPUT, norm, dense("ip", "norm", "ip", 3), frozen=frozen))
    net = task.model().train()
    assert len(list(net.buffers())) == 3
    task.loss(net, task.make_batch(rows_of(SMALL), True, 0))
    means = task.backbone.with_weights_of(net).weights.layers["norm"][0]
    np.testing.assert_allclose(means, [0] * 3 if frozen else SMALL.mean((0, 2, 3)), 1e-5)


@pytest.mark.parametrize("frozen", [(), ("norm",)])
def test_a_forks_bn_keeps_its_statistics_as_buffers(frozen):
    norm = """layer { name: "norm" type: "BN" bottom: "data" top: "norm"
      bn_param { slope_filler { value: 1 } momentum: 0 } }"""
    backbone = classifier(INPUT, norm, dense("ip", "norm", "ip", 3), frozen=frozen)
    net = backbone.build_for_training(6).train()
    assert list(map(id, net.buffers())) == list(map(id, net.params["norm"][2:]))
    for layer in backbone.freeze(net, frozen):
        layer.eval()
    backbone.run(net, torch.tensor(SMALL).float(), None)
    means = backbone.with_weights_of(net).weights.layers["norm"][2].ravel()
    np.testing.assert_allclose(means, [0] * 3 if frozen else SMALL.mean((0, 2, 3)), 1e-5)


def test_a_net_with_a_written_batch_size_takes_other_batches():
    reshape = """layer { name: "flat" type: "Reshape" bottom: "data" top: "flat"
      reshape_param { shape { dim: [6, 192] } } }"""
    backbone = classifier(INPUT, reshape, dense("ip", "flat", "ip", 3), batch_size=6)
    whole = outputs(backbone, SMALL, batch_size=6)
    np.testing.assert_allclose(outputs(backbone, SMALL[2:], batch_size=6), whole[2:], 1e-5)
    longer = outputs(backbone, [*SMALL, SMALL[0]], batch_size=6)
    np.testing.assert_allclose(longer, [*whole, whole[0]], 1e-5)


def test_what_would_give_random_or_wrong_results_is_refused():
    first = dense("a", "data", "a", 3)
    save_weights(classifier(INPUT, first))
    features = classifier(INPUT, first, dense("b", "a", "b", 3), classes=None, weights="weights")
    assert outputs(features, layer="a").shape == (6, 3)
    assert "no weights for b" in refusal(outputs, features)
    other = dense("c", "data", "c", 3)
    assert "no weights for any layer" in refusal(classifier, INPUT, other, weights="weights")
    assert "only with its .caffemodel" in refusal(classifier, INPUT, first, classes=None)
    convolution = """layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
      convolution_param { num_output: 3 kernel_size: 7 } }"""
    assert "is 3 x 2 x 2 for an image" in refusal(classifier, INPUT, convolution)


def test_a_pickled_net_brings_the_code_of_its_layers(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(user_code, "_roots", set())
    Path("own_layers.py").write_text(
        "import torch\nclass Halve(torch.nn.Module):\n  def forward(self, x): return x / 2"
    )
    halve = """layer { name: "half" type: "Torch" bottom: "data" top: "half"
      torch_param { factory: "own_layers:Halve" } }"""
    sent = pickling.dumps(classifier(INPUT, halve, dense("ip", "half", "ip", 3)), "the model")
    Path("own_layers.py").unlink()
    del sys.modules["own_layers"]
    found = outputs(pickle.loads(sent), SMALL, "half")
    torch.testing.assert_close(found, SMALL.reshape(6, -1) / np.float32(2))


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_fit_moves_only_what_learns(devices, monkeypatch):
    monkeypatch.setattr(user_code, "REGISTERED", {})
    register_layer("Tanh2", lambda: torch.nn.Tanh())
    layers = [
        INPUT,
        'layer { name: "kept" type: "BatchNorm" bottom: "data" top: "data" }',
        dense("a", "data", "a", 4, "param { lr_mult: 0 } param { lr_mult: 3 }"),
        'layer { name: "norm" type: "BatchNorm" bottom: "a" top: "norm" }',
        'layer { name: "own" type: "Tanh2" bottom: "norm" top: "own" }',
        dense("b", "own", "b", 3),
    ]
    task = classification(classifier(*layers, frozen=["kept"]), batch_size=6)
    rows = rows_of(SMALL, [0, 1, 2, 0, 0, 0])
    start = task.model().train()
    task.loss(start, task.make_batch(rows, True, 0))["loss"].backward()
    options = {"optimizer": "sgd", "learningRate": 0.5, "schedule": "constant", "weightDecay": 0.1}
    trainer = Trainer(task, devices=devices, batchSize=6, frozenLayers=["kept"], **options)
    fitted = trainer.fit(pa.Table.from_batches([rows])).params
    assert torch.equal(fitted["a"][0], start.params["a"][0])
    assert (fitted["kept"][2].item(), fitted["norm"][2].item()) == (0, 1)
    weight = start.params["b"][0]
    assert not torch.equal(fitted["b"][0], weight)
    if devices == 1:
        expected = weight - 0.5 * (weight.grad + 0.1 * weight)
        torch.testing.assert_close(fitted["b"][0], expected, atol=1e-4, rtol=1e-3)


RANK_LAYER = """
import caffe
from pathlib import Path

class Rank(caffe.Layer):
    def setup(self, bottom, top):
        Path(self.param_str, f"{caffe.solver_rank()} of {caffe.solver_count()}").touch()

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data
"""


@pytest.mark.slow
def test_a_python_layer_knows_its_trainer(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(user_code, "_roots", set())
    Path("rank_layer.py").write_text(RANK_LAYER)
    rank = f"""layer {{ name: "rank" type: "Python" bottom: "data" top: "rank"
      python_param {{ module: "rank_layer" layer: "Rank" param_str: "{Path.cwd()}" }} }}"""
    task = classification(classifier(INPUT, rank, dense("ip", "rank", "ip", 3)), batch_size=3)
    Trainer(task, devices=2, batchSize=3).fit(pa.Table.from_batches([rows_of(SMALL)]))
    assert sorted(each.name for each in Path().glob("* of 2")) == ["0 of 2", "1 of 2"]
