"""The user's modules and those from a hub."""

import json
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from sparkdl import Trainer
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.inference import prepare_for_inference
from sparkdl.models.vision import tasks
from tests.engine.inference.test_fast_pass import operators
from tests.models.vision.images import (
    PHOTOS,
    classification,
    learning_shapes,
    load,
    outputs,
    rows_of,
)
from tests.support import refusal

SMALL = PHOTOS[:, :, :8, :8]


class HeadFirst(nn.Module):
    def __init__(self, *, classes):
        super().__init__()
        self.head = nn.Linear(5, classes)
        self.body = nn.Linear(192, 5)
        self.token = nn.Parameter(torch.ones(5))

    def forward(self, x):
        return self.head(self.body(x.view(len(x), -1)) * self.token)


class Sequence(nn.Module):
    """Its "steps" give time x batch x features, and it squeezes its output."""

    def __init__(self):
        super().__init__()
        self.steps = nn.GRU(64, 2)

    def forward(self, x):
        return self.steps(x.flatten(2).transpose(0, 1))[0][-1].squeeze()


def normalized():
    module = nn.Sequential(nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 3))
    module[1].running_mean.normal_()
    return module


def as_input(images):
    return torch.from_numpy(images[:, ::-1] / np.float32(255))


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (HeadFirst, [(3, 5), (3,)]),
        (HeadFirst(classes=10), [(3, 5), (3,)]),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 3, 6), nn.Flatten()), [(3, 4, 6, 6), (3,)]),
    ],
)
def test_a_wildcard_freezes_all_but_the_layer_that_runs_last(model, head):
    task = classification(load(model, size=(8, 8), classes=3))
    module = task.model()
    task.freeze(module, ["*"])
    assert learning_shapes(module) == head
    assert "nothing to train" in refusal(task.freeze, task.model(), ["*", *task.backbone.head])


def test_outputs_are_those_of_the_module_and_of_its_submodules():
    module = normalized().eval()
    backbone = load(module, size=(8, 8))
    with torch.no_grad():
        for layer, part in ((None, module), ("0", module[:1]), ("data", nn.Identity())):
            expected = part(as_input(SMALL)).flatten(1)
            np.testing.assert_allclose(outputs(backbone, SMALL, layer), expected, atol=1e-5)
    assert 'no submodule "7"' in refusal(outputs, backbone, SMALL, "7")


@pytest.mark.parametrize("layer", [None, "1"])
def test_a_norm_is_folded_for_the_output_and_for_a_layer(layer):
    backbone = load(normalized(), size=(8, 8))
    module = backbone.build(1)
    images = as_input(SMALL)
    with torch.no_grad():
        expected = backbone.run(module, images, layer)
        torch.testing.assert_close(backbone.run_final(module, images, layer), expected)
    assert "aten::batch_norm" not in operators(lambda: backbone.run_final(module, images, layer))
    torch.testing.assert_close(module.state_dict(), backbone.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("threads", "expected"), [(None, 4), (2, 2)])
def test_a_gpu_gets_several_decoding_threads_unless_the_param_says(threads, expected, monkeypatch):
    monkeypatch.setattr(tasks, "usable_cores", lambda: 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    backbone = load(normalized(), size=(8, 8))
    task = tasks.ImageOutputs(backbone=backbone, readout=backbone.readout(None, 1), threads=threads)
    prepare_for_inference(task, task.model(), Accelerator.of("cuda"))
    # Each call returns only once that many threads wait together.
    barrier = threading.Barrier(expected, timeout=20)
    places = task._pool().map(lambda _: barrier.wait(), range(expected))
    assert sorted(places) == list(range(expected))


def test_each_image_gets_its_own_values_whichever_axis_the_batch_is():
    backbone = load(Sequence(), size=(8, 8))
    for layer, width in (("steps", 6), (None, 2)):
        alone = np.concatenate([outputs(backbone, [image], layer) for image in SMALL])
        assert alone.shape == (6, width)
        np.testing.assert_allclose(outputs(backbone, SMALL, layer), alone, atol=1e-6)
    assert "told apart by image" in refusal(outputs, load(nn.Flatten(0), size=(8, 8)))


def test_one_output_for_a_whole_batch_is_announced(caplog):
    outputs(load(Sequence(), size=(8, 8)), SMALL)
    assert "whole batch" not in caplog.text
    pooled = nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (1, -1)), nn.AdaptiveAvgPool1d(2))
    outputs(load(pooled, size=(8, 8)), SMALL)
    assert "the model gives one output for a whole batch" in caplog.text


def test_a_module_without_convolutions_may_be_for_grey_images():
    grey = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    assert load(grey, size=(8, 8)).preprocessing.shape == (1, 8, 8)
    assert "given images of 3 x 9 x 9" in refusal(load, grey, size=(9, 9))
    assert "takes grey images" in refusal(load, grey, size=(8, 8), mean=[0.1, 0.2, 0.3])


def test_training_keeps_gradient_hooks_and_leaves_the_users_module_alone():
    module = normalized()
    module[0].weight.register_hook(lambda gradient: torch.full_like(gradient, 7))
    task = classification(load(module, size=(8, 8), classes=3))
    copy = task.model().train()
    task.loss(copy, task.make_batch(rows_of(SMALL), True, 0))["loss"].backward()
    assert (copy[0].weight.grad == 7).all()
    assert module[0].weight.grad is None
    assert (module.training, module[1].num_batches_tracked) == (True, 0)


def test_one_image_that_is_left_of_a_batch_trains():
    task = classification(load(normalized(), size=(8, 8), classes=3), batch_size=4)
    module = task.model().train()
    task.loss(module, task.make_batch(rows_of(SMALL[:1]), True, 0))["loss"].backward()
    assert module[0].weight.grad.any()
    assert (module[1].training, module[1].num_batches_tracked) == (True, 0)


def test_a_hub_model_is_the_hubs_own_module_with_a_new_head():
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    original = transformers.ResNetForImageClassification(config)
    original.save_pretrained("hub")
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}}
    Path("hub/preprocessor_config.json").write_text(json.dumps(settings))
    task = classification(load("hf:hub", classes=3))
    module = task.model()
    assert type(module) is type(original)
    torch.testing.assert_close(module.resnet.state_dict(), original.resnet.state_dict())
    assert not torch.equal(module.classifier[1].weight, original.classifier[1].weight)
    task.freeze(module, ["*"])
    assert learning_shapes(module) == [(3, 8), (3,)]


@pytest.mark.parametrize("training", [True, False])
def test_a_frozen_part_trains_in_the_mode_that_it_was_given_in(training):
    norm = nn.BatchNorm2d(3).requires_grad_(False).train(training)
    module = nn.Sequential(norm, nn.Flatten(), nn.Linear(192, 2))
    task = classification(load(module, classes=2, size=(8, 8)))
    fitted = Trainer(task).fit(pa.Table.from_batches([rows_of(SMALL)]))
    assert fitted[0].running_mean.any() == training
