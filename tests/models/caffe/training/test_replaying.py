"""Under cudaGraph, the passes and the update are replayed, and give what eager steps give."""

import pytest

from sparkdl.engine.accelerator import Accelerator
from sparkdl.models.caffe.training.rules import RULES
from tests.replaying import ReplayingCpu
from tests.support import (
    DROPOUT_BODY,
    assert_same_weights,
    make_solver,
    on_each_device,
    write_project,
)

STEPS = 9
#: The rate changes at every step, so a graph that had kept one would give other weights.
FALLING_RATE = {"base_lr": 0.02, "lr_policy": '"exp"', "gamma": 0.7, "weight_decay": 0.01}


def trained(**settings):
    solver = make_solver(**settings)
    solver.step(STEPS)
    return solver


def losses_of(solver):
    return [row["loss"] for row in solver.history if row["loss"] is not None]


def assert_replays_equal_eager_steps(device, monkeypatch, capsys):
    """Returns how often each graph was replayed, which is known only on the CPU."""
    eager = trained(accelerator=device)
    cpu = ReplayingCpu()
    if device == "cpu":
        monkeypatch.setattr(Accelerator, "of", lambda *_: cpu)
    replayed = trained(accelerator=device, cudaGraph=True)
    assert_same_weights(replayed.net, eager.net, 1e-4)
    assert losses_of(replayed) == pytest.approx(losses_of(eager), rel=1e-3)
    assert "eagerly" not in capsys.readouterr().err
    return cpu.replays


@on_each_device
@pytest.mark.parametrize("rule", RULES)
def test_a_replayed_update_follows_the_rate_and_the_step(rule, device, monkeypatch, capsys):
    momentum = 0.9 if RULES[rule].takes_momentum else 0
    write_project(type=f'"{rule}"', momentum=momentum, delta=1e-3, display=1, **FALLING_RATE)
    replays = assert_replays_equal_eager_steps(device, monkeypatch, capsys)
    assert replays == ([STEPS - 1, STEPS - 3] if device == "cpu" else [])


@on_each_device
@pytest.mark.parametrize(
    "solver",
    [{"iter_size": 3}, {"clip_gradients": 0.1}, {"test_iter": 1, "test_interval": 2}],
    ids=str,
)
def test_replays_go_with_the_solvers_other_settings(solver, device, monkeypatch, capsys):
    write_project(body=DROPOUT_BODY, display=1, **FALLING_RATE, **solver)
    replays = assert_replays_equal_eager_steps(device, monkeypatch, capsys)
    if device == "cpu":
        assert replays
        assert all(replays)
