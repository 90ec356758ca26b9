"""Every parity case through the real compiler, which needs a C++ compiler and minutes."""

import pytest
import torch
from torch._dynamo.utils import counters

from sparkdl.engine.accelerator import Accelerator
from sparkdl.models.caffe.net.compiling import compile_function, is_repeatable
from tests.parity.layer_cases import IMAGES, LAYER_CASES, pool, simple
from tests.parity.layers import Values
from tests.parity.modes import CPU, check_results, make_trial, uses_autocast
from tests.support import make_net

CARRIES_STATE = "it keeps its state from batch to batch"
RUNS_PYTHON = "it runs a Python layer"
#: The cases that `-compile` runs eagerly.
NOT_COMPILED = {
    "filter": "its tops' sizes depend on the values",
    "lstm": CARRIES_STATE,
    "lstm_static": CARRIES_STATE,
    "rnn": CARRIES_STATE,
    "python_data": RUNS_PYTHON,
    "python_early_gradient": RUNS_PYTHON,
    "python_edits_a_bottom": RUNS_PYTHON,
    "python_in_place": RUNS_PYTHON,
    "python_loss": RUNS_PYTHON,
    "python_with_weights": RUNS_PYTHON,
}
COMPILED = [name for name in LAYER_CASES if name not in NOT_COMPILED]
#: Most of the time goes into starting the C++ compiler, so several cases share one graph.
GROUPS = [COMPILED[start : start + 12] for start in range(0, len(COMPILED), 12)]


def test_only_the_listed_cases_are_left_uncompiled():
    refused = {
        name for name in LAYER_CASES if not all(map(is_repeatable, make_trial(name).net.layers))
    }
    assert refused == NOT_COMPILED.keys()


def run_compiled(trials, precision):
    """Each trial's results, by name, from one graph for them all."""
    inputs = {
        f"{name}/{blob}": x for name, trial in trials.items() for blob, x in trial.inputs.items()
    }

    def forward(given):
        with Accelerator.of(CPU, precision).autocast():
            return {
                name: trial.forward({blob: given[f"{name}/{blob}"] for blob in trial.inputs})
                for name, trial in trials.items()
            }

    graphs_before = counters["stats"]["unique_graphs"]
    compiled = compile_function(forward, inputs)
    results = {}
    for passes in sorted({trial.case.passes for trial in trials.values()}):
        for trial in trials.values():
            trial.load_weights()
        for _ in range(passes):
            outputs = compiled(inputs)
        due = {name: trial for name, trial in trials.items() if trial.case.passes == passes}
        for trial in due.values():
            for leaf in (*trial.inputs.values(), *trial.params.values()):
                leaf.grad = None
        total = sum(trial.weighted_sum(outputs[name]) for name, trial in due.items())
        total.backward()
        for name, trial in due.items():
            results[name] = {key: x.clone() for key, x in trial.results(outputs[name]).items()}
    assert counters["stats"]["unique_graphs"] == graphs_before + 1
    return results


@pytest.mark.slow
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}-{names[-1]}")
def test_compiled_layers_agree_with_caffe(names):
    trials = {name: make_trial(name) for name in names}
    for name, results in run_compiled(trials, "fp32").items():
        check_results(name, results, trials[name].answer)


@pytest.mark.slow
def test_compiled_layers_that_caffe_does_not_run_on_a_cpu():
    cases = {
        "clip": simple("Clip", "min: -1 max: 1"),
        "swish": simple("Swish", "beta: 0.5"),
        "floor": pool("pool: AVE kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR"),
        "stochastic": pool("pool: STOCHASTIC kernel_size: 3 stride: 2", Values(IMAGES, 0.5, 2)),
    }
    nets = {name: make_net(case.prototxt()) for name, case in cases.items()}
    inputs = {
        name: torch.tensor(case.draw()["x"], requires_grad=True) for name, case in cases.items()
    }

    def forward(given):
        return [net({"x": given[name]})["y"] for name, net in nets.items()]

    def tops_and_gradients(function):
        tops = function(inputs)
        total = sum(top.square().sum() for top in tops)
        return tops, torch.autograd.grad(total, list(inputs.values()))

    compiled = compile_function(forward, inputs)
    torch.testing.assert_close(tops_and_gradients(compiled), tops_and_gradients(forward))


@pytest.mark.slow
def test_compiled_layers_stay_near_caffe_in_bf16():
    names = ["fused_train", "fused_test", "lrn", "lstm_exposed", "pool_max_mask", "argmax_values"]
    trials = {name: make_trial(name) for name in names}
    for name, results in run_compiled(trials, "bf16").items():
        check_results(name, results, trials[name].answer, rounded=uses_autocast(trials[name]))
