import pytest
import torch
from torch import nn

from sparkdl.models.modules.arguments import call, possible_bindings
from tests.support import refusal


def module_with(parameters):
    """Its forward returns what each parameter was given."""
    namespace = {}
    exec(f"def forward(self, {parameters}): return locals()", namespace)
    return type("Spy", (nn.Module,), {"forward": namespace["forward"]})()


def given(parameters, columns):
    """For each binding, the places of the columns that each parameter gets."""

    def places(value):
        if isinstance(value, dict):
            return {
                key: places(each)
                for key, each in value.items()
                if key != "self" and each is not None and places(each) != []
            }
        return [places(each) for each in value] if isinstance(value, tuple) else value[0].tolist()

    module = module_with(parameters)
    tensors = [torch.tensor([[place]]) for place in range(len(columns))]
    bindings = possible_bindings(module, columns)
    return [places(call(module, each.arguments, tensors)) for each in bindings]


@pytest.mark.parametrize(
    ("parameters", "columns", "expected"),
    [
        ("ids, mask=None", ["ids", "mask"], {"ids": [0], "mask": [1]}),
        ("ids, mask", ["mask", "ids"], {"ids": [1], "mask": [0]}),
        ("ids, /, kinds=None, mask=None", ["mask", "ids"], {"ids": [1], "mask": [0]}),
        ("ids, *, mask", ["mask", "ids"], {"ids": [1], "mask": [0]}),
        ("ids=None, mask=None", ["Mask", "tokens.ids"], {"ids": [1], "mask": [0]}),
        ("x, X", ["X", "x"], {"x": [1], "X": [0]}),
    ],
)
def test_names_settle_it(parameters, columns, expected):
    assert given(parameters, columns) == [expected]
    (binding,) = possible_bindings(module_with(parameters), columns)
    assert binding.is_by_name
    assert not binding.is_doubtful


@pytest.mark.parametrize(
    ("parameters", "columns", "expected", "is_doubtful"),
    [
        ("input", ["a", "b"], [{"input": [0, 1]}], False),
        ("x", ["x", "y"], [{"x": [0, 1]}], False),
        ("key, value", ["id", "x"], [{"key": [0], "value": [1]}], False),
        ("*all", ["a", "b"], [{"all": [[0], [1]]}], False),
        ("**all", ["a", "b"], [{"all": {"a": [0], "b": [1]}}], False),
        ("x, mask=None", ["a", "b"], [{"x": [0, 1]}, {"x": [0], "mask": [1]}], True),
        ("x, mask=None", ["x", "b"], [{"x": [0], "mask": [1]}, {"x": [0, 1]}], True),
        ("x, w=None", ["a", "w", "b"], [{"x": [0, 2], "w": [1]}, {"x": [0, 1, 2]}], True),
        ("x, mask=None", ["mask"], [{"x": [0]}], True),
        ("x, **all", ["x", "b"], [{"x": [0], "all": {"b": [1]}}, {"x": [0, 1]}], True),
    ],
)
def test_guesses_in_order(parameters, columns, expected, is_doubtful):
    found = given(parameters, columns)
    assert [{key: each for key, each in one.items() if each} for one in found] == expected
    assert possible_bindings(module_with(parameters), columns)[0].is_doubtful == is_doubtful


def test_columns_that_cannot_fill_the_arguments():
    assert 'none called "mask"' in refusal(given, "ids, *, mask", ["ids", "other"])
    assert 'none called "b"' in refusal(given, "a, b", ["a"])
    assert "takes a, b, but inputCols has a, b, c" in refusal(given, "a, b", ["a", "b", "c"])
