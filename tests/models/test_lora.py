import copy

import pytest
import torch
from torch import nn

from sparkdl.engine.checkpoint.weights import serialize_weights
from sparkdl.engine.freezing import freeze
from sparkdl.models.lora import Adapter, fixed_weights, rank_or_config
from tests.support import refusal


def config(**settings):
    from peft import LoraConfig

    return LoraConfig(r=2, **settings)


def make_module():
    """The name "0" is also how that of the BatchNorm ends."""
    inner = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
    return nn.Sequential(nn.Linear(3, 4), inner, nn.Linear(4, 2))


@pytest.mark.parametrize(
    "settings",
    [None, {"target_modules": ["1.1"], "use_dora": True, "bias": "all", "lora_alpha": 5}],
    ids=["rank", "config"],
)
def test_the_merged_module_and_the_adapter_give_what_was_trained(settings):
    base = make_module().eval()
    lora = config(**settings) if settings else 2
    adapter = Adapter.create(lora, copy.deepcopy(base), head=["2"])
    module = adapter.attach(copy.deepcopy(base))
    inputs = torch.randn(5, 3)
    torch.testing.assert_close(module(inputs), base(inputs))
    for each in module.parameters():
        each.data += torch.randn_like(each) * each.requires_grad
    fixed = fixed_weights(module)
    assert {"1.0.running_mean", "1.1.base_layer.weight"} < fixed
    trained, merged = adapter.after_training(copy.deepcopy(base), serialize_weights(module, fixed))
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert not torch.allclose(merged[2].weight, base[2].weight)
    torch.testing.assert_close(merged(inputs), module(inputs))
    assert trained.merge_into(base, "base")(inputs).equal(merged(inputs))


def test_what_would_not_stand_as_an_adapter_is_refused():
    assert "changes the base model" in refusal(rank_or_config, config(init_lora_weights="pissa"))
    assert "must be a rank" in refusal(rank_or_config, {"r": 8})
    assert "must be a whole number" in refusal(rank_or_config, True)
    absent = config(target_modules=["query"])
    assert "query" in refusal(Adapter.create, absent, make_module(), head=())
    tied = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    assert "shares its weights" in refusal(Adapter.create, 2, tied, head=())


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("2.1", {"2.1.weight", "2.1.bias"}),
        ("2.0.bias", {"2.0.bias"}),
        ("0.weight", {"0.weight"}),
        ("2.1.*", set()),
    ],
)
def test_frozen_layers_keep_the_names_that_they_have_without_lora(pattern, frozen):
    base = nn.Sequential(
        nn.Linear(3, 4), nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    )
    adapter = Adapter.create(2, copy.deepcopy(base), head=["2"])
    module = adapter.attach(copy.deepcopy(base))
    fixed = fixed_weights(module)
    freeze(module, [pattern], head=["2"])
    for each in module.parameters():
        each.data += each.requires_grad
    _, merged = adapter.after_training(copy.deepcopy(base), serialize_weights(module, fixed))
    before = base.state_dict()
    unchanged = {name for name, each in merged.state_dict().items() if each.equal(before[name])}
    assert unchanged == frozen | {"0.bias", "1.bias"}
