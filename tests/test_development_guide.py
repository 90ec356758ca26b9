"""The examples of docs/development.md, run as they are written."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from sparkdl.engine import program
from tests.engine.tasks import Regression, assert_same_state
from tests.engine.test_strategies import train

PAGE = (Path(__file__).parents[1] / "docs" / "development.md").read_text()


def example(heading):
    code = re.search(f"## {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    # The classes of a main module travel to the trainers by value.
    names = {"__name__": "__main__"}
    exec(code, names)
    return SimpleNamespace(**names)


def test_the_source():
    images = np.arange(40, dtype=np.uint8).reshape(5, 2, 2, 2)
    np.save("images.npy", images)
    dataset = example("Adding a source").index_numpy("images.npy")
    Path("images.npy").rename("sent.npy")
    records = dataset.moved({"images.npy": "sent.npy"}).open()([4, 1])
    assert len(dataset) == 5
    assert records.id_of(0) == "4"
    np.testing.assert_array_equal(records.columns[0], images[[4, 1]])


class WithTheExamplesStrategy:
    """Stands in for the fixture `ranks`."""

    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, train_rank, *arguments):
        return self.ranks.run(self.train_rank, train_rank, *arguments)

    @staticmethod
    def train_rank(world, emit, train_rank, *arguments):
        with patch.object(program, "create_strategy", example("Adding a strategy").AverageWeights):
            return train_rank(world, emit, *arguments)


@pytest.mark.slow
def test_the_strategy(ranks):
    params = {"sizes": (12, 12, 12), "batchSize": 4, "epochs": 2}
    own = train(WithTheExamplesStrategy(ranks), Regression(), **params)
    assert_same_state(own.module, train(ranks, Regression(), modelAvg=True, **params).module, 1e-5)


@pytest.mark.slow
def test_the_stage(spark):
    frame = spark.createDataFrame([(x, 2.0 * x + 1) for x in (-1, 0, 1, 2)], ["x", "label"])
    line = example("Adding a stage").Line(epochs=100, learningRate=0.3)
    scored = line.fit(frame).transform(frame).orderBy("x").collect()
    assert [row.prediction for row in scored] == pytest.approx([-1, 1, 3, 5], abs=0.05)
