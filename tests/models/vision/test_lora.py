"""LoRA on image models."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from sparkdl import Trainer
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.checkpoint.weights import parse_state_dict, serialize_weights
from sparkdl.models.lora import Adapter
from sparkdl.models.vision.adapters import HubAdapter
from sparkdl.models.vision.hub_loading import lasting_name
from sparkdl.models.vision.saving import ImageModel
from tests.models.vision.hubs import IMAGES, write_timm, write_transformers
from tests.models.vision.images import classification, load, opened, outputs, rows_of, save
from tests.support import refusal

ROWS = rows_of(IMAGES, [0, 1, 2] * 2)


def own_module():
    norm = nn.BatchNorm2d(4, affine=False)
    return nn.Sequential(nn.Conv2d(3, 4, 32), norm, nn.Flatten(), nn.Linear(4, 9))


def write_vit():
    return write_timm("test_vit", arguments={"img_size": 32})


def fit(model):
    """The backbone with the merged weights, the adapter, and the module as it was trained."""
    backbone = load(model, classes=3, size=(32, 32))
    adapter = Adapter.create(2, backbone.build(1), backbone.head)
    task = classification(backbone, adapter=adapter)
    trainer = Trainer(task, epochs=4, learningRate=0.02, checkpointDir="checkpoints")
    module = trainer.fit(pa.Table.from_batches([ROWS])).eval()
    weights = serialize_weights(module, task.fixed_weights(module))
    return *task.after_training(TaskBundle(task, weights=weights)), module


@pytest.mark.parametrize(
    "write",
    [
        lambda: own_module,
        pytest.param(write_transformers, marks=pytest.mark.slow),
        pytest.param(write_timm, marks=pytest.mark.slow),
        pytest.param(write_vit, marks=pytest.mark.slow),
    ],
)
def test_only_the_adapter_and_the_head_learn_and_are_merged(write):
    model = write()
    merged, _, adapted = fit(model)
    start = load(model, classes=3, size=(32, 32))
    images = torch.from_numpy(outputs(merged, IMAGES, "data")).reshape(6, 3, 32, 32)
    expected = merged.run(adapted, images, None).detach()
    np.testing.assert_allclose(outputs(merged, IMAGES), expected, atol=1e-4)

    before, after = (each.build(1).state_dict() for each in (start, merged))
    assert list(before) == list(after)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    in_body = [name for name in changed if not name.startswith(start.head)]
    assert 0 < len(in_body) < len(changed)
    assert all(before[name].ndim > 1 for name in in_body)
    # Training itself has used the statistics that the merged model has.
    for name, statistic in adapted.named_buffers():
        assert torch.equal(statistic, before.get(name, statistic))
    checkpoint = next(Path("checkpoints").rglob("weights.safetensors"))
    for name in parse_state_dict(checkpoint.read_bytes()):
        assert "lora_" in name or "modules_to_save" in name


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_transformers, write_timm, write_vit])
def test_an_adapter_alone_loads_from_its_base_model(write, monkeypatch):
    name = write()
    merged, adapter, _ = fit(name)
    targets = classification(merged).objective.targets
    model = ImageModel(merged, targets, HubAdapter(adapter, lasting_name(name), 0))
    save(model, "stage", adapter_only=True)
    assert not Path("stage/weights.safetensors").exists()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("stage")
        again = ImageModel.load(opened("."))
    np.testing.assert_array_equal(outputs(again.backbone, IMAGES), outputs(merged, IMAGES))
    shutil.rmtree("hub")
    torch.manual_seed(1)
    write()
    assert "no longer has the weights" in refusal(ImageModel.load, opened("stage"))
