import numpy as np
import pytest

from tests.parity.solver_cases import RULES, rule
from tests.support import make_solver, refusal, weights_of, write_project

# Least squares on constant data, whose gradient is known in closed form.
LEAST_SQUARES = """
layer { name: "data" type: "DummyData" top: "x" top: "y" dummy_data_param {
  shape { dim: [4, 3] } shape { dim: 4 } data_filler { value: 0.5 } data_filler { value: 2 } } }
layer { name: "ip" type: "InnerProduct" bottom: "x" top: "ip"
  inner_product_param { num_output: 1 bias_term: false weight_filler { type: "gaussian" } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "ip" bottom: "y" top: "loss" }
"""


def by_definition(name, settings, gradient, first, second, step):
    """The change and the two histories, from the rule's paper."""
    rate, delta, momentum = settings["base_lr"], settings.get("delta"), settings["momentum"]
    if name in ("SGD", "Nesterov"):
        new = momentum * first + rate * gradient
        return new if name == "SGD" else (1 + momentum) * new - momentum * first, new, second
    if name in ("AdaGrad", "RMSProp"):
        decay = settings.get("rms_decay")
        new = decay * first + (1 - decay) * gradient**2 if decay else first + gradient**2
        return rate * gradient / (np.sqrt(new) + delta), new, second
    if name == "AdaDelta":
        new = momentum * first + (1 - momentum) * gradient**2
        change = gradient * np.sqrt((second + delta) / (new + delta))
        return rate * change, new, momentum * second + (1 - momentum) * change**2
    decay = settings["momentum2"]
    first = momentum * first + (1 - momentum) * gradient
    second = decay * second + (1 - decay) * gradient**2
    correction = np.sqrt(1 - decay**step) / (1 - momentum**step)
    return rate * correction * first / (np.sqrt(second) + delta), first, second


@pytest.mark.parametrize("name", RULES)
def test_the_update_is_the_analytic_one(name):
    settings = {"base_lr": 0.05, "momentum": 0.8} | rule(name)
    write_project("", LEAST_SQUARES, records=0, **settings)
    solver = make_solver()
    weights, history = weights_of(solver.net)["ip", 0].astype(float), (0, 0)
    for step in range(1, 6):
        gradient = (0.5 * weights.sum() - 2) * 0.5 + 0.01 * weights
        change, *history = by_definition(name, settings, gradient, *history, step)
        weights = weights - change
        solver.step()
        np.testing.assert_allclose(weights_of(solver.net)["ip", 0], weights, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"type": '"adam"'}, 'is unknown. Did you mean "Adam"?'),
        ({"type": '"AdaGrad"'}, "AdaGrad takes no momentum"),
        (rule("RMSProp") | {"rms_decay": 1}, "rms_decay is 1"),
        (rule("Adam") | {"momentum": 1}, "momentum is 1"),
    ],
)
def test_settings_that_a_rule_cannot_take(settings, expected):
    write_project(**settings)
    assert expected in refusal(make_solver)


def test_a_delta_of_zero_gives_no_nan():
    write_project(**rule("Adam") | {"delta": 0, "clip_gradients": 1, "weight_decay": 0})
    solver = make_solver()
    solver.step(3)
    assert all(np.isfinite(each).all() for each in weights_of(solver.net).values())


@pytest.mark.parametrize("rate", [1e-20, 2e-8, 0.1, 3])
def test_the_history_of_sgd_is_exact_at_any_rate(rate):
    write_project("", LEAST_SQUARES, records=0, base_lr=rate, weight_decay=0)
    solver = make_solver()
    gradient = (0.5 * weights_of(solver.net)["ip", 0].sum() - 2) * 0.5
    solver.step()
    np.testing.assert_allclose(solver._state.updater.history()[0], rate * gradient, rtol=1e-5)
