import pyarrow as pa
import pytest
import torch

from sparkdl.engine import length_order
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.prediction import TaskPredictor
from sparkdl.engine.task import BuiltInTask
from sparkdl.errors import BadRecord

SCHEMA = pa.schema({"id": pa.int64(), "draw": pa.float32(), "wide": pa.list_(pa.float32())})
COUNT = 37


class Noting(BuiltInTask):
    """It keeps the ids of each batch. Rows whose id ends in 7 are bad."""

    def __init__(self, width=1):
        self.width = width
        self.batches = []

    def model(self):
        return torch.nn.Identity()

    def make_batch(self, rows, training, seed):
        ids = rows["id"].to_pylist()
        for id in ids:
            if id % 10 == 7:
                raise BadRecord(f"{id} is bad.")
        return ids

    def truncated_count(self, batch):
        return batch.count(20)

    def predict(self, model, batch):
        self.batches.append(batch)
        wide = torch.zeros(len(batch), self.width)
        return {"id": batch, "draw": torch.rand(len(batch)), "wide": wide}


def predict(task, parts, columns=("text",)):
    predictor = TaskPredictor(TaskBundle(task), CPU)
    return predictor.predict(parts, SCHEMA, batch_size=4, length_columns=columns)


def rows_of(count, make=lambda length: "x" * length):
    texts = [make(id * 11 % COUNT) for id in range(count)]
    return pa.record_batch({"id": list(range(count)), "text": texts})


def test_outputs_and_errors_come_back_to_their_rows():
    rows = rows_of(COUNT)
    found = list(predict(Noting(), [rows.slice(0, 3), rows.slice(3)]))
    assert pa.Table.from_batches([each.rows for each in found]) == pa.table(rows)
    outputs = pa.Table.from_batches([each.outputs for each in found])
    assert outputs["id"].to_pylist() == [None if id % 10 == 7 else id for id in range(COUNT)]
    errors = {
        4 * number + place: cause
        for number, each in enumerate(found)
        for place, cause in each.errors.items()
    }
    assert errors == {id: f"{id} is bad." for id in (7, 17, 27)}
    assert sum(each.truncated for each in found) == 1
    assert len(outputs["draw"].drop_null().unique()) == COUNT - 3


@pytest.mark.parametrize(
    "make",
    [
        lambda length: "x" * length or None,
        lambda length: b"x" * length,
        lambda length: [0.5] * length or None,
        lambda length: [{"role": "user", "content": "x" * length}, None],
    ],
)
def test_the_rows_of_a_window_are_taken_from_the_longest_to_the_shortest(make):
    task = Noting()
    list(predict(task, [rows_of(36, make)]))
    window = [id for id in range(4, 36) if id % 10 != 7]
    taken = [id for batch in task.batches[1:] for id in batch]
    assert taken == sorted(window, key=lambda id: -(id * 11 % COUNT))


def test_the_lengths_of_a_pair_are_added():
    task = Noting()
    first = ["a", "a", "a", "a", "aaa", "a", "aa"]
    second = ["b", "b", "b", "b", "b", "bbbbbb", "bbb"]
    rows = pa.record_batch({"id": list(range(7)), "text": first, "pair": second})
    list(predict(task, [rows], columns=("text", "pair")))
    assert task.batches[1] == [5, 6, 4]


def most_rows_held(task, rows):
    """The most rows that were read and had not yet been given back."""
    read = []

    def parts():
        for start in range(0, len(rows), 4):
            read.append(start + 4)
            yield rows.slice(start, 4)

    return max(read[-1] - 4 * number for number, _ in enumerate(predict(task, parts())))


def test_a_window_is_bounded_by_its_rows_and_by_its_outputs(monkeypatch):
    monkeypatch.setattr(length_order, "_MOST_BYTES", 50_000)
    assert most_rows_held(Noting(), rows_of(600)) == 4 * 64
    assert most_rows_held(Noting(width=1000), rows_of(600)) == 4 * 3
    assert most_rows_held(Noting(), rows_of(600, lambda _: "x" * 5000)) == 4 * 3
