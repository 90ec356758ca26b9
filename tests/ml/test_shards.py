"""The stages on Shards."""

import datetime
import decimal
import pickle
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from torch import nn

from sparkdl import Shards
from sparkdl.data.arrow_types import is_vector
from sparkdl.ml import ImageClassifier, TaskEstimator, TextClassifier, TextGenerator, TorchEstimator
from sparkdl.ml.image_columns import computed_image_columns, image_columns
from sparkdl.ml.number_columns import describe_columns
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.streamed import SparkShards, StreamedFrame
from tests.data.streams.files import write_parquet, write_tar
from tests.engine.tasks import Recording, assert_same_state, make_table, plain_loop
from tests.engine.test_trainer import Scheduled
from tests.models.text.tiny import reviews, write_bert, write_gpt
from tests.support import png, refusal

PNG = png(np.zeros((3, 2, 2), np.uint8))


def assert_same_rows(spark, path, columns_of, computed_of=lambda frame: {}):
    """Both ways of reading the files give a collate the same rows, with the same types."""
    frame = spark.read.parquet(str(path))
    with closing(evaluate_once(frame, columns_of(frame), None, seed=0)) as evaluated:
        expected = evaluated.sample(100)
    shards = SparkShards(Shards(path))
    found = shards.rows(columns_of(shards.frame), computed_of(shards.frame)).sample(100)
    # That is how rows reach a forked collate.
    found = pickle.loads(pickle.dumps(found))
    assert found.schema == expected.schema
    for one, other in zip(found.columns, expected.columns, strict=True):
        assert is_vector(one.type) == is_vector(other.type)
    assert sorted(map(str, found.to_pylist())) == sorted(map(str, expected.to_pylist()))


def test_files_of_spark_give_the_rows_of_its_dataframe(spark, tmp_path):
    vectors = [Vectors.dense(1, 0.1, 3), Vectors.sparse(3, {1: 5}), None]
    rows = [
        Row(
            label=number % 2,
            kind=f"a/{number}",
            vector=vector,
            inner=Row(vector=vectors[1], tokens=[number] * number) if number else None,
            vectors=[vector, vectors[0]],
            when=datetime.datetime(2020, 1, 2, number),
            day=datetime.date(2020, 1, 2),
            price=decimal.Decimal("1.25"),
            counts={"a": number},
        )
        for number, vector in enumerate(vectors)
    ]
    frame = spark.createDataFrame(rows).coalesce(1)
    frame.write.partitionBy("label", "kind").parquet(str(tmp_path / "data"))
    names = [*frame.columns, "inner.tokens", "INNER.vector"]
    assert_same_rows(spark, tmp_path / "data", lambda frame: {name: name for name in names})


def test_times_and_intervals_of_spark_keep_their_types(spark, tmp_path):
    local = "timestamp_ntz'2020-01-01 05:00:00'"
    frame = spark.range(1).selectExpr(
        f"named_struct('a', {local}, 'b', timestamp'2020-01-01 05:00:00', 'c', {local}) times",
        f"{local} local",
        "interval 3 days span",
        "named_struct('n', id, 'all', array(interval 2 hours), 'm', map(id, interval 1 second)) s",
    )
    frame.write.parquet(str(tmp_path / "data"))
    assert_same_rows(spark, tmp_path / "data", lambda frame: {name: name for name in frame.columns})


@pytest.mark.parametrize("has_statistics", [True, False])
def test_large_whole_numbers_are_found_in_any_row(spark, tmp_path, monkeypatch, has_statistics):
    odd = 2**24 + 1
    last_values = {
        "small": (0, 2**24),
        "id": (0, odd),
        "negative": ([0], [-odd]),
        "decimal": (decimal.Decimal(0), decimal.Decimal(odd)),
        "s": ({"small": 0, "id": 0}, {"small": 1, "id": odd}),
        "exact": (0, 2**30),
        "late": (None, [1.0, 2.0]),
    }
    table = {name: [first] * 1500 + [last] for name, (first, last) in last_values.items()}
    table |= {"between": [0] * 1499 + [odd, 2**30], "validated": [0] * 1501}
    options = {"row_group_size": 1000, "write_statistics": has_statistics}
    write_parquet(tmp_path / f"train/part={odd}/0.parquet", table, **options)
    write_parquet(tmp_path / "val/part=0/0.parquet", table | {"validated": table["id"]}, **options)
    shards = SparkShards(Shards(tmp_path / "train", validation=tmp_path / "val"))
    large = ["id", "negative", "decimal", "s.id", "between", "validated", "part"]
    rows = shards.rows({name: name for name in [*large, "small", "s.small", "exact", "late"]}, {})
    read = []
    frame_of = StreamedFrame.column_frame
    monkeypatch.setattr(StreamedFrame, "column_frame", lambda *a: read.extend(a[1]) or frame_of(*a))
    columns = describe_columns(rows, rows.sample(32))
    assert [name for name, each in columns.items() if each.has_large_numbers] == large
    assert columns["late"].shape == (2,)
    if has_statistics:
        assert read == ["between", "exact", "late"]


def test_types_that_spark_lacks_are_widened_as_spark_widens_them(spark, tmp_path):
    table = {
        "small": pa.array([255], pa.uint8()),
        "large": pa.array([2**63], pa.uint64()),
        "fixed": pa.array([[1, 2]], pa.list_(pa.uint16(), 2)),
        "coded": pa.array(["a"]).dictionary_encode(),
        "a.b": pa.array([b"xy"], pa.binary(2)),
    }
    write_parquet(tmp_path / "0.parquet", table)
    assert_same_rows(spark, tmp_path / "0.parquet", lambda frame: {name: name for name in table})


@pytest.mark.parametrize(
    "table",
    [
        {"id": [1, 2], "content": [PNG, None]},
        {"image": [{"bytes": PNG, "path": "a.png"}, None]},
        {"image": [{"origin": "a", "height": 1, "width": 2, "nChannels": 1, "data": b"ab"}]},
        {"data": [{"image": PNG}, {"image": b""}, None]},
        {"data": [[0.5, 1.0], None]},
        {
            "data": [b"ab", b"ab", b"abc", PNG, b"ab"],
            "channels": [1, 1, 1, 1, None],
            "height": [1] * 5,
            "width": [2, 2, 2, len(PNG), 2],
            "encoded": [True, None, None, None, False],
        },
    ],
    ids=["files", "of Hugging Face", "of Spark", "in a struct", "arrays", "converted"],
)
def test_images_are_those_of_the_dataframe(spark, tmp_path, table):
    write_parquet(tmp_path / "0.parquet", table)
    assert_same_rows(
        spark,
        tmp_path / "0.parquet",
        lambda frame: image_columns(frame, None),
        lambda frame: computed_image_columns(frame, None),
    )


def test_two_trainers_on_one_file_equal_a_plain_loop(spark):
    table = make_table(38)
    write_parquet(Path("train.parquet"), table.slice(0, 33))
    write_parquet(Path("val.parquet"), table.slice(37))
    task = Recording(Scheduled())
    estimator = TaskEstimator(task=task, inputCols=["id", "x", "y"], clusterSize=2, batchSize=4)
    shards = Shards("train.parquet", validation="val.parquet")
    (model,) = estimator.fit(shards, [{estimator.epochs: 2}])
    batches = task.batches()
    assert sorted(map(len, batches)) == [8, 10]
    steps = task.steps(epochs=2)
    assert sorted(np.concatenate(steps[:5])) == sorted(np.concatenate(steps[5:])) == list(range(33))
    assert task.batches("validation") == [[[37], [37]]]
    assert_same_state(model.module, plain_loop(Scheduled(), table, steps), 1e-5)
    assert estimator._shards is None
    assert "only for an estimator's own fit" in refusal(model.transform, shards)


def test_torch_estimator_learns_from_partitions_by_label(spark, tmp_path):
    rows = [(Vectors.sparse(3, {each % 3: 1}), each, each % 3) for each in range(90)]
    frame = spark.createDataFrame(rows, ["features", "unused", "label"]).coalesce(1)
    frame.write.partitionBy("label").parquet(str(tmp_path / "data"))
    estimator = TorchEstimator(
        model=nn.Linear(3, 3), loss="cross_entropy", learningRate=0.3, batchSize=6
    )
    model = Pipeline(stages=[estimator]).fit(Shards(tmp_path / "data")).stages[0]
    assert model.module(torch.eye(3)).argmax(1).tolist() == [0, 1, 2]
    estimator.setModel(nn.Linear(3, 2))
    assert refusal(estimator.fit, Shards(tmp_path / "data")) == refusal(estimator.fit, frame)


def write_photos(path, labels):
    members = []
    for number, label in enumerate(labels):
        image = png(np.full((3, 8, 8), 100 * label, np.uint8))
        members += [(f"{number}.{'jpg' if number % 2 else 'png'}", image)]
        members += [(f"{number}.cls", str(label).encode())]
    write_tar(Path(path), members)


def small_net():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


def test_image_classifier_learns_from_tars_and_reviews_its_validation(spark):
    write_photos("train/0.tar", [0] * 30)
    write_photos("train/1.tar", [1] * 10)
    write_photos("val/0.tar", [0, 1, 2])
    estimator = ImageClassifier(
        model=small_net(),
        imageSize=8,
        imageMean=0.2,
        imageStd=0.2,
        labelCol="cls",
        classWeight="balanced",
        patience=3,
        learningRate=0.2,
        epochs=3,
        batchSize=8,
        reportPath="report.html",
    )
    model = estimator.fit(Shards("train", "webdataset", validation="val"))
    assert model.numClasses == 3
    assert model.history[-1]["validation"]["accuracy"] == [pytest.approx(2 / 3)]
    assert "data:image/" in Path("report.html").read_text()
    assert not spark._jsc.getPersistentRDDs().size()


def test_weights_and_classes_are_those_of_the_dataframe(spark, tmp_path):
    table = {"data": [PNG] * 4, "label": ["b", "a", "b", None], "w": [1, 2, 5, 1]}
    write_parquet(tmp_path / "0.parquet", table)
    estimator = ImageClassifier(model=small_net(), weightCol="w", classWeight="balanced")
    frame = spark.read.parquet(str(tmp_path / "0.parquet"))
    with closing(evaluate_once(frame, estimator._label_columns(frame), None, 0)) as rows:
        expected = estimator._objective(rows)
    shards = SparkShards(Shards(tmp_path / "0.parquet"))
    columns = image_columns(shards.frame, None) | estimator._label_columns(shards.frame)
    with closing(shards.rows(columns, estimator._computed_columns(shards.frame))) as rows:
        assert rows.label_frame(["label"]).columns == ["label"]
        assert estimator._objective(rows) == expected
    assert expected.class_weights == (2, pytest.approx(2 / 3))


@pytest.mark.slow
def test_the_text_stages_learn_from_shards(spark):
    table = pa.Table.from_pylist(list(reviews(200, 0))).rename_columns(["text", "label"])
    write_parquet(Path("train.parquet"), table.sort_by("label"), row_group_size=20)
    write_parquet(Path("val.parquet"), table.slice(0, 20))
    shards = Shards("train.parquet", validation="val.parquet")
    params = {"learningRate": 0.003, "epochs": 4, "batchSize": 8}
    classifier = TextClassifier(model=f"hf:{write_bert('bert', width=32)}", **params).fit(shards)
    assert classifier.labels == sorted(set(table["label"].to_pylist()))
    assert classifier.history[-1]["validation"]["accuracy"][0] > 0.9
    generator = TextGenerator(model=f"hf:{write_gpt('gpt')}", maxNewTokens=2, **params).fit(shards)
    losses = [row["validation"]["loss"][0] for row in generator.history if row.get("validation")]
    assert losses[-1] < losses[0]
