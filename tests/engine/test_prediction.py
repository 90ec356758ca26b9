import itertools
import math
import random
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparkdl import Task
from sparkdl.engine.accelerator import CPU, Accelerator
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.output_columns import conform, describe_type, to_columns
from sparkdl.engine.prediction import TaskPredictor, check_predict
from sparkdl.engine.task import BuiltInTask
from tests.support import refusal

BIG = 2**62 + 1


class Calling(Task):
    def __init__(self, function):
        self.function = function

    def model(self):
        return nn.Sequential(nn.Linear(1, 1), nn.Dropout())

    def predict(self, model, batch):
        return self.function(model, batch)


def rows_of(*values):
    return pa.record_batch({"x": pa.array(values, pa.float32())})


def predicted(task, *parts, batch_size=2, accelerator=CPU, **options):
    """The outputs as a table, with the types of the first part, and each batch's errors."""
    predictor = TaskPredictor(TaskBundle(task), accelerator)
    schema = options.pop("schema", None) or predictor.sample_types(parts[0], batch_size).schema
    found = list(predictor.predict(parts, schema, batch_size, **options))
    return pa.Table.from_batches([each.outputs for each in found]), [each.errors for each in found]


def column_of(values):
    return to_columns({"out": values}, 2, "Mine.predict").column("out")


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (torch.tensor([BIG, 1]), "bigint", [BIG, 1]),
        (torch.tensor([True, False]), "boolean", [True, False]),
        (torch.tensor([0.1, 1], dtype=torch.float64), "double", [0.1, 1]),
        (torch.tensor([0.5, 1], dtype=torch.float16), "float", [0.5, 1]),
        (torch.tensor([0.5, 1], dtype=torch.bfloat16), "float", [0.5, 1]),
        (torch.tensor([255, 1], dtype=torch.uint8), "smallint", [255, 1]),
        (torch.arange(4).reshape(2, 2).T[:, None], "array<array<bigint>>", [[[0, 2]], [[1, 3]]]),
        (torch.zeros(2, 1, 0), "array<array<float>>", [[[]], [[]]]),
        (torch.eye(2).to_sparse(), "array<float>", [[1, 0], [0, 1]]),
        (np.float16([1, 2]), "float", [1, 2]),
        (np.array([["a"], ["bc"]]), "array<string>", [["a"], ["bc"]]),
        (["a", None], "string", ["a", None]),
        ((b"\xff", b""), "binary", [b"\xff", b""]),
        ([None, BIG], "bigint", [None, BIG]),
        ([1, 0.5], "double", [1, 0.5]),
        ([None, torch.tensor(0.5)], "float", [None, 0.5]),
        ([np.float32(0.5), 0.1], "double", [0.5, 0.1]),
        ([None, None], "void", [None, None]),
        ([[], [["a"], None]], "array<array<string>>", [[], [["a"], None]]),
        ([torch.ones(0), None], "array<float>", [[], None]),
        ([torch.ones(1, 2), torch.ones(2, 1)], "array<array<float>>", [[[1, 1]], [[1], [1]]]),
        ([torch.ones(0, 2), torch.ones(1, 2)], "array<array<float>>", [[], [[1, 1]]]),
        (
            [{"a": torch.tensor([1])}, {"b": "x"}],
            "struct<a: array<bigint>, b: string>",
            [{"a": [1], "b": None}, {"a": None, "b": "x"}],
        ),
        ([None, [{"a": True}]], "array<struct<a: boolean>>", [None, [{"a": True}]]),
        ({"a": torch.tensor([1, 2])}, "struct<a: bigint>", [{"a": 1}, {"a": 2}]),
        (pa.array([1, None], pa.int32()), "int", [1, None]),
    ],
)
def test_an_output_keeps_its_type_and_nesting(values, kind, expected):
    column = column_of(values)
    column.validate(full=True)
    assert describe_type(column.type) == kind
    assert column.to_pylist() == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (torch.zeros(3), "has a length of 3, but needs one entry for each of the batch's 2 rows"),
        ({"a": [1, 2], "b": [1]}, "has a length of 1"),
        (torch.tensor(1.0), "is a single value"),
        ("ab", "is a str"),
        (None, "is a NoneType"),
        ([True, 0.5], "mixes booleans and numbers"),
        (["a", b"b"], "mixes bytes and strings"),
        ([[1], 1], "mixes lists and numbers"),
        ([BIG, 0.5], "does not fit"),
        ([2**64, 1], "does not fit"),
        (np.uint64([2**63, 1]), "does not fit"),
        ([{1: 1}, {}], "the key 1"),
        ([{1}, {2}], "holds a set"),
        (torch.zeros(2, dtype=torch.complex64), "complex64"),
    ],
)
def test_an_unusable_output_is_named(values, expected):
    message = refusal(column_of, values)
    assert message.startswith('the output "out" of Mine.predict ')
    assert expected in message


def test_the_result_must_be_a_dict_of_columns():
    assert "returned a Tensor" in refusal(to_columns, torch.zeros(2), 2, "Mine.predict")
    assert "an empty dict" in refusal(to_columns, {}, 2, "Mine.predict")


def conformed(values, kind):
    columns = to_columns({"out": values}, 2, "Mine.predict")
    column = conform(columns, pa.schema({"out": kind}), "Mine.predict").column("out")
    assert column.type == kind
    return column.to_pylist()


def test_a_type_changes_only_where_no_value_does():
    pair = pa.struct({"b": pa.string(), "a": pa.list_(pa.float32())})
    assert conformed([{"a": [1, None]}, None], pair) == [{"b": None, "a": [1, None]}, None]
    assert conformed([[], None], pa.list_(pair)) == [[], None]
    assert repr(conformed([math.nan, 0.5], pa.float32())) == "[nan, 0.5]"
    for values, kind in (
        ([1.0, 2.0], pa.int64()),
        ([0.1, 1.0], pa.float32()),
        ([BIG, 1], pa.float64()),
        ([[2**31], []], pa.list_(pa.int32())),
        ([1, 2], pa.string()),
        ([1, 0], pa.bool_()),
        ([{"c": 1}, None], pair),
    ):
        assert 'the output "out" of Mine.predict is ' in refusal(conformed, values, kind)


def test_outputs_that_change_between_batches_are_refused():
    kinds = Calling(lambda _, batch: {"y": [1 if x < 3 else 0.5 for x in batch["x"]]})
    assert "is double in one batch" in refusal(predicted, kinds, rows_of(1, 2), rows_of(3))
    table, _ = predicted(kinds, rows_of(1, 2, 3))
    assert table["y"].to_pylist() == [1, 1, 0.5]
    names = Calling(lambda _, batch: {f"y{int(batch['x'][0])}": batch["x"]})
    assert "outputs y3, but y1 were" in refusal(predicted, names, rows_of(1, 2), rows_of(3))
    assert "y1 for one batch, and y3" in refusal(predicted, names, rows_of(1, 2, 3))


@given(st.lists(st.integers(0, 11), max_size=6))
def test_predictions_do_not_depend_on_how_the_rows_are_cut(cuts):
    def noisy(model, batch):
        return {"y": batch["x"] - batch["x"].mean() + torch.rand(len(batch["x"])) + random.random()}

    rows = rows_of(*range(11))
    edges = [0, *sorted(cuts), 11]
    parts = [rows[start:stop] for start, stop in itertools.pairwise(edges)]
    options = {"batch_size": 4, "schema": pa.schema({"y": pa.float32()})}
    whole, _ = predicted(Calling(noisy), rows, **options)
    assert len(whole) == 11
    assert predicted(Calling(noisy), *parts, **options)[0] == whole
    assert predicted(Calling(noisy), rows, partition=1, **options)[0] != whole


def test_the_module_evaluates_with_no_gradients_in_the_given_precision():
    def facts(model, batch):
        output = model(batch["x"][:, None])
        return {"facts": [f"{model.training} {output.requires_grad} {output.dtype}"]}

    table, _ = predicted(Calling(facts), rows_of(1), accelerator=Accelerator.of("cpu", "bf16"))
    assert table["facts"].to_pylist() == ["False False torch.bfloat16"]


def test_bad_rows_get_nulls_and_their_causes():
    task = Calling(lambda _, batch: {"y": batch["x"][:, None]})
    table, errors = predicted(task, rows_of(None, 1, None, None, 4))
    assert table["y"].to_pylist() == [None, [1], None, None, [4]]
    assert [list(each) for each in errors] == [[0], [0, 1], []]
    assert '"x" has a null' in errors[0][0]


def test_a_users_collate_runs_inline_and_leaves_the_generators_alone():
    class Drawing(Calling):
        def collate(self, rows, training):
            assert not training
            assert threading.current_thread() is threading.main_thread()
            return torch.rand(len(rows)) + random.random() + np.random.rand()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    table, _ = predicted(Drawing(lambda _, batch: {"y": batch}), rows_of(1, 2, 3, 4))
    assert len(set(table["y"].to_pylist())) == 4
    assert states() == before


def test_a_built_in_task_makes_the_next_batch_while_the_model_computes(loader_threads):
    is_computing = threading.Event()
    has_made_second = threading.Event()

    class Overlapping(BuiltInTask):
        def model(self):
            return nn.Identity()

        def make_batch(self, rows, training, seed):
            if rows["x"][0].as_py() == 2:
                assert is_computing.wait(10)
                has_made_second.set()
            return super().make_batch(rows, training, seed)

        def predict(self, model, batch):
            is_computing.set()
            assert has_made_second.wait(10)
            return {"y": batch["x"]}

    schema = pa.schema({"y": pa.float32()})
    table, _ = predicted(Overlapping(), rows_of(0, 1, 2, 3, 4), schema=schema)
    assert table["y"].to_pylist() == [0, 1, 2, 3, 4]
    assert loader_threads() == 0


def test_a_missing_input_column_is_named_and_makes_no_row_bad():
    class Collating(Calling):
        def collate(self, rows, training):
            return self.function(rows)

    options = {"schema": pa.schema({"y": pa.float32()}), "absent": ["w", "ids"]}
    for task, expected in (
        (Calling(lambda _, batch: batch["ids_mask"]), 'Calling.predict needs the column "ids"'),
        (Calling(lambda _, batch: batch.get("w") + 1), "lacks these of inputCols: w, ids"),
        (Collating(lambda rows: rows["w"]), 'Collating.collate needs the column "w"'),
    ):
        assert expected in refusal(predicted, task, rows_of(1), **options)
    _, errors = predicted(Collating(lambda rows: {}["a word"]), rows_of(1), **options)
    assert "KeyError" in errors[0][0]


def test_check_predict_finds_faults_early_and_leaves_the_task_alone():
    def check(function):
        check_predict(TaskBundle(Calling(function)), rows_of(1, 2, None))

    message = refusal(check, lambda model, batch: 1 / 0)
    assert "Calling.predict raised ZeroDivisionError" in message
    assert "test_prediction.py" in message
    assert "squeeze()" in refusal(check, lambda model, batch: {"y": batch["x"].squeeze()})
    check(lambda model, batch: {"y": [None] * len(batch["x"])})
    check_predict(TaskBundle(Task()), rows_of(1))

    holding = Calling(lambda model, batch: {"y": batch["x"]})
    holding.net = nn.Linear(1, 1)
    holding.model = holding.net.requires_grad_
    check_predict(TaskBundle(holding), rows_of(1))
    assert holding.net.training
