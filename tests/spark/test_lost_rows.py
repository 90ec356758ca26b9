"""Stored rows that are lost after they were found whole, and before a query has read them."""

import itertools
from contextlib import closing, contextmanager

import pytest

from sparkdl import Config, DataSource
from sparkdl.ml import ImageClassifier
from sparkdl.ml.number_columns import FrameLabels, describe_columns
from sparkdl.models.caffe.planning import plan_training
from sparkdl.spark import checkpointed
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.frames import Frames
from tests.spark.shards import lose_blocks, stored_rdds
from tests.support import images_and_labels, memory_layer, png, refusal, write_project


@contextmanager
def losing_rows(spark, queries):
    """Just before each of the queries with those numbers, the block's stored rows are lost."""
    before = stored_rdds(spark)
    numbers = itertools.count()
    frame_class = type(spark.range(0))
    is_losing = False

    def losing(action):
        def call(*arguments, **options):
            nonlocal is_losing
            if not is_losing and next(numbers) in queries:
                is_losing = True
                for rdd in stored_rdds(spark) - before:
                    lose_blocks(spark, rdd)
                is_losing = False
            return action(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        # Spark 3.5 has no toArrow, and all versions fetch Arrow batches through this.
        for name in ("collect", "_collect_as_arrow"):
            patch.setattr(frame_class, name, losing(getattr(frame_class, name)))
        yield
    assert stored_rdds(spark) <= before


def evaluated(spark):
    return closing(evaluate_once(spark.range(0, 5, 1, 1), {"label": "id"}, None, 0))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (lambda rows: sorted(rows.sample(9)["label"].to_pylist()), [0, 1, 2, 3, 4]),
        (lambda rows: FrameLabels(rows, "label").outside(2, whole=True), [3, 4]),
        (lambda rows: ImageClassifier()._objective(rows).targets.count, 5),
    ],
)
def test_a_query_before_a_fit_is_run_again(spark, query, expected, capsys):
    with losing_rows(spark, {1}), evaluated(spark) as rows:
        assert query(rows) == expected
    assert "stored rows were lost with an executor. Trying again" in capsys.readouterr().err


def test_a_search_for_large_numbers_is_run_again(spark):
    numbers = spark.range(2**40 + 1, 2**40 + 3, 1, 1)
    with losing_rows(spark, {2}), closing(evaluate_once(numbers, {"x": "id"}, None, 0)) as rows:
        assert describe_columns(rows, rows.sample(2))["x"].has_large_numbers


def test_rows_that_are_lost_while_they_are_counted_are_read_again_a_few_times(spark, monkeypatch):
    # As on a cluster, the rows are stored before they are counted.
    monkeypatch.setattr(checkpointed, "_may_wait_for_query", lambda session: False)
    with losing_rows(spark, {0, 1}), evaluated(spark) as rows:
        assert rows.train_count == 5
    with losing_rows(spark, range(99)):
        assert "stored rows were lost" in refusal(evaluated, spark)


def test_a_caffe_source_is_opened_although_each_of_its_queries_loses_the_rows(spark, capsys):
    write_project(memory_layer())
    images, _ = images_and_labels(3)
    frame = spark.createDataFrame(zip(map(png, images), "cab", strict=True), ["data", "label"])
    conf = Config(spark, protoFile="solver.prototxt")
    source = DataSource(spark).fromDataFrame(conf, frame.coalesce(1), True)
    # A loss is followed by the count of the new rows, and then by the same query again.
    with losing_rows(spark, {1, 4}), closing(Frames(spark, counted=True)) as frames:
        job = plan_training(source._inputs(frames), None)
    assert list(job.train.classes) == ["a", "b", "c"]
    assert capsys.readouterr().err.count("Trying again") == 2
