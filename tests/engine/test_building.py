"""Models that are built on the meta device or on the disk, mapped, packed, or refused."""

import pickle
from functools import cache
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from sparkdl.config.training import TrainingOptions
from sparkdl.engine import capacity
from sparkdl.engine.building.on_disk import tensors_on_disk
from sparkdl.engine.bundle import TaskBundle, build_for_loading
from sparkdl.engine.capacity import Need, WeightSizes, check_devices
from sparkdl.engine.checkpoint.weights import (
    parse_state_dict,
    serialize_state_dict,
    serialize_weights,
)
from sparkdl.engine.packing import pack
from sparkdl.storage.large_files import LargeFile
from tests.engine.tasks import Large, Regression, assert_same_state, mapping_of
from tests.engine.test_trainer import fit
from tests.support import refusal


def test_safetensors_reads_our_files_and_we_read_its():
    state = {
        "odd": torch.arange(3, dtype=torch.int8),
        "turned": torch.randn(3, 5).T,
        "half": torch.randn(7).bfloat16(),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
        "flags": torch.tensor([True, False]),
    }
    Path("ours").write_bytes(serialize_state_dict(state))
    torch.testing.assert_close(safetensors.torch.load_file("ours"), state)
    theirs = safetensors.torch.save({name: each.contiguous() for name, each in state.items()})
    torch.testing.assert_close(parse_state_dict(theirs), state, rtol=0, atol=0)
    assert "damaged" in refusal(parse_state_dict, theirs[:-1])


def pretrained():
    """Weights that are drawn, copied, loaded, converted and computed from others."""
    layer = nn.TransformerEncoderLayer(512, 2, 1024, batch_first=True)
    model = nn.ModuleList([nn.TransformerEncoder(layer, 2), nn.Linear(600, 600).double()])
    model[1].load_state_dict({"weight": torch.randn(600, 600), "bias": torch.ones(600)})
    model.append(nn.Embedding.from_pretrained(model[1].weight.detach().float() * 2))
    return model


def test_a_build_on_the_disk_has_the_values_of_an_ordinary_one():
    torch.manual_seed(1)
    expected = pretrained()
    torch.manual_seed(1)
    with tensors_on_disk():
        found = pretrained()
    assert_same_state(found, expected, 0)
    large = [each for each in found.parameters() if each.nbytes >= 1 << 20]
    assert len(large) == 10
    assert all(map(mapping_of, large))
    assert not mapping_of(expected[1].weight)


class WithRandomFeatures(Large):
    """What it draws depends on the draws of the weights before."""

    def model(self):
        model = super().model()
        model.register_buffer("features", torch.randn(3), persistent=False)
        return model


class WithTeacher(Large):
    def model(self):
        self.teacher = nn.Linear(3, 3)
        model = super().model()
        model.features = self.teacher.bias.detach()
        return model


class WithScale(Large):
    def model(self):
        model = super().model()
        model.features = torch.tensor(model[0].weight.std().item())
        return model


class WithAnchors(Large):
    """On the meta device this would give garbage, and no error."""

    def model(self):
        model = super().model()
        model.features = nn.functional.linear(torch.eye(3), model[0].weight.detach())
        return model


def test_large_weights_are_mapped_into_a_model_that_never_had_its_own():
    trained = Large().model()
    weights = serialize_weights(trained)
    assert isinstance(weights, LargeFile)
    assert all(each.is_meta for each in build_for_loading(Large, 0, True)[1].parameters())
    _, module = TaskBundle(Large(), 0, weights).build_copy()
    assert_same_state(module, trained, 0)
    assert mapping_of(module[1].weight)
    module[1].weight.data.zero_()
    assert_same_state(TaskBundle(Large(), 0, weights).build_copy()[1], trained, 0)


@pytest.mark.parametrize("kind", [WithRandomFeatures, WithTeacher, WithScale, WithAnchors])
def test_what_the_weights_do_not_hold_is_as_in_an_ordinary_build(kind):
    trained = Large().model()
    _, module = TaskBundle(kind(), 5, serialize_weights(trained)).build_copy()
    assert torch.equal(module.features, TaskBundle(kind(), 5).build().features)
    assert_same_state(module, trained, 0)


def test_a_layer_of_the_users_own_keeps_its_values():
    outside = Large().model()
    before = outside[1].weight.clone()

    class Borrowing(Large):
        def model(self):
            model = super().model()
            model[1].weight = outside[1].weight
            return model

    trained = Large().model()
    assert_same_state(
        TaskBundle(Borrowing(), 0, serialize_weights(trained)).build_copy()[1], trained, 0
    )
    assert torch.equal(outside[1].weight, before)


def test_saving_and_packing_leave_a_tensor_resizable():
    module = nn.Module()
    module.register_buffer("seen", torch.zeros(100_000))
    serialize_weights(module)
    pack(module, "it")
    assert module.seen.resize_(200_000).numel() == 200_000


def test_packing_keeps_large_tensors_out_of_the_pickle():
    module = Large().model()
    value = {
        "module": module,
        "view": module[1].weight.data[5:7],
        "file": serialize_weights(module),
    }
    packed, files = pack(value, "it")
    assert len(pickle.dumps(packed)) < 100_000
    by_key = {each.key: each for each in files}
    found = packed.unpack(lambda reference: by_key[reference.key])
    assert_same_state(found["module"], module, 0)
    assert found["file"] is value["file"]
    assert mapping_of(found["module"][1].weight)
    found["view"].zero_()
    assert not found["module"][1].weight[5:7].any()
    assert packed.unpack(lambda reference: by_key[reference.key])["view"].all()


class OneHugeLayer(Regression):
    def model(self):
        return nn.Linear(1_000_000, 1_000_000, bias=False)


class ManyLayers(Regression):
    def model(self):
        layers = []
        for _ in range(1000):
            layers.append(nn.Linear(1000, 1000, bias=False))
            assert len(layers) < 50 or layers[-1].weight.is_meta, "it is being built in full"
        return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("task", "params", "expected"),
    [
        (
            OneHugeLayer(),
            {},
            "are 4,000.0 GB, their gradients 4,000.0 GB and the optimizer's state 8,000.0 GB",
        ),
        (OneHugeLayer(), {}, "Even under sharding, 4,000.0 GB are gathered at once"),
        (ManyLayers(), {}, 'Set sharding="full", and spread it over 17 or more'),
        (ManyLayers(), {"sharding": "full", "devices": 2}, "needs at least 8.0 GB, but"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(task, params, expected, monkeypatch):
    monkeypatch.setattr(capacity, "host_memory", lambda: 10**9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert expected in refusal(fit, task, **params)


def test_a_model_that_was_measured_first_gets_the_same_weights(monkeypatch):
    expected = fit(Large(), epochs=0.1, learningRate=0)
    monkeypatch.setattr(capacity, "host_memory", lambda: 200 * 10**6)
    assert_same_state(fit(Large(), epochs=0.1, learningRate=0), expected, 0)
    monkeypatch.setattr(capacity, "host_memory", lambda: 100 * 10**6)
    assert "does not fit" in refusal(fit, Large(), accelerator="cpu")


def test_a_cache_that_keeps_a_measured_model_is_noticed(monkeypatch):
    make = cache(Large().model)

    class Cached(Large):
        def model(self):
            return make()

    monkeypatch.setattr(capacity, "host_memory", lambda: 200 * 10**6)
    assert "Let each call make new layers" in refusal(fit, Cached())


def test_each_gpu_and_host_must_hold_its_own_trainers():
    sizes = WeightSizes(saved=28 * 10**9, trained=28 * 10**9, fixed=0, sparse=0)
    facts = [
        {
            "host": host,
            "gpus": [f"{host}0"],
            "memory": {"host": 64 * 10**9, "gpus": [80 * 10**9], "containers": {}},
        }
        for host in "aabb"
    ]
    sharded = Need.of(sizes, TrainingOptions.of({"sharding": "full"}), "adamw")
    check_devices(sharded, facts, ["cpu"] * 4)
    assert "a has 64.0 GB for 2 trainers" in refusal(check_devices, sharded, facts[:3], ["cpu"] * 3)
    for number, fact in enumerate(facts):
        fact["memory"]["containers"] = {str(number): 30 * 10**9}
    check_devices(sharded, facts, ["cpu"] * 4)
    facts[3]["memory"]["containers"] = facts[2]["memory"]["containers"]
    assert "container 2 on b has 30.0 GB for 2" in refusal(
        check_devices, sharded, facts, ["cpu"] * 4
    )
    whole = Need.of(sizes, TrainingOptions.of({}), "adamw")
    message = refusal(check_devices, whole, facts[1:3], ["cuda:0"] * 2)
    assert "needs at least 112.0 GB, but the GPU a0 on a has 80.0 GB" in message
