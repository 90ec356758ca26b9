import copy

import pytest
import torch
from torch import nn

from sparkdl import Task
from sparkdl.config.training import TrainingOptions
from sparkdl.engine.optimization import Optimization


def optimization_of(model, **params):
    options = TrainingOptions.of({"schedule": "constant", "weightDecay": 0.1} | params)
    return Optimization(Task(), model, options, steps=3)


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("gradient_format", [torch.contiguous_format, torch.channels_last])
def test_adamw_is_torchs_plain_one_in_any_layout(weight_format, gradient_format):
    model = nn.Conv2d(3, 4, 3, bias=False).to(memory_format=weight_format)
    plain_model = copy.deepcopy(model)
    optimization = optimization_of(model)
    plain = torch.optim.AdamW(plain_model.parameters(), weight_decay=0.1, foreach=False)
    for _ in range(3):
        plain_model.weight.grad = torch.randn(4, 3, 3, 3)
        model.weight.grad = plain_model.weight.grad.clone(memory_format=gradient_format)
        optimization.apply()
        plain.step()
    torch.testing.assert_close(model.weight, plain_model.weight)
    is_fused = bool(optimization.optimizer.defaults["fused"])
    assert is_fused == (weight_format == torch.contiguous_format)


@pytest.mark.parametrize("first_step", [0, 2])
def test_adamw_stays_right_if_the_task_changes_the_layout_later(first_step):
    model = nn.Conv2d(3, 4, 3)
    plain_model = copy.deepcopy(model)
    optimization = optimization_of(model)
    plain = torch.optim.AdamW(plain_model.parameters(), weight_decay=0.1, foreach=False)
    for step in range(4):
        if step == first_step:
            model.to(memory_format=torch.channels_last)
        images = torch.randn(2, 3, 5, 5)
        model(images).sum().backward()
        optimization.apply()
        plain_model(images).sum().backward()
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(model.weight, plain_model.weight)


def test_a_sharded_run_does_not_take_up_the_fused_kernel_of_its_checkpoint():
    model = nn.Linear(2, 2)
    sharded = optimization_of(model, sharding="full")
    sharded.load_state(optimization_of(model).state())
    assert not sharded.optimizer.param_groups[0]["fused"]
