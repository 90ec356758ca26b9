from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf import text_format
from pyspark.ml.linalg import Vectors

from sparkdl import Net
from sparkdl.data.sources.columns import to_store
from sparkdl.data.streams.formats import open_files
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.states import parse_state
from sparkdl.spark.columns import ColumnNames, select_records
from sparkdl.spark.compat import to_arrow
from sparkdl.spark.frames import store_of
from sparkdl.spark.records import StoredFrame
from sparkdl.spark.streamed_sources import record_columns_of
from tests.spark.test_frames import IMAGES, LABELS, PACKAGE, SCALE, interleaved, job
from tests.support import (
    assert_same_weights,
    data_layer,
    make_solver,
    memory_layer,
    png,
    refusal,
    write_lmdb,
    write_project,
)

MEMORY = """type: "MemoryData" top: "data" top: "label"
  memory_data_param { channels: 3 height: 8 width: 8 }"""
COLUMNS = """type: "CoSData" top: "a" top: "b" top: "c" cos_data_param {
  top { name: "a" type: RAW_IMAGE channels: 3 height: 8 width: 8 }
  top { name: "b" type: ENCODED_IMAGE } top { name: "c" type: FLOAT_ARRAY } }"""
RAW = interleaved(IMAGES[0])
#: Each is as long as raw pixels would be. The last only begins as a JPEG does.
DISGUISED = [
    b"\x89PNG\r\n\x1a\n".ljust(192),
    b"\xff\xd8\xff\n".ljust(190) + b"\xff\xd9",
    b"GIF87a".ljust(192),
    b"RIFF\n\x00\xff\x80WEBP".ljust(192),
    b"\xff\xd8\xff".ljust(192),
]
TRAIN = "include { phase: TRAIN }"
TEST = "include { phase: TEST }"


def assert_selected_as_by_spark(spark, layer_text=MEMORY, names=None):
    layer = text_format.Parse(layer_text, pb.LayerParameter())
    names = names or ColumnNames()
    frame = spark.read.parquet(str(Path("rows").absolute()))
    (expected,) = to_arrow(select_records(frame, layer, names)).combine_chunks().to_batches()
    columns = record_columns_of(frame.schema, layer, names)
    rows = open_files(["rows"], "parquet").index(columns.sources).first_rows(100)
    selected = columns.select(rows, pa.array(range(len(rows))))
    np.testing.assert_equal(to_store(selected), store_of(expected))


@pytest.mark.parametrize(
    "columns",
    [
        {"data": [RAW, png(IMAGES[0]), None, b"", *DISGUISED]},
        {"Content": pa.array([RAW], pa.binary(192)), "LABEL": ["cat"], "path": ["é"]},
        {
            "SampleID": [7, 8, 9, 10],
            "data": [RAW] * 4,
            "label": [True, False, None, True],
            "channels": [1, None, 2**40, 3],
            "height": [4.9, float("nan"), None, 8.0],
            "encoded": [None, 0, 2, None],
        },
        {
            "img": [{"bytes": b"x", "path": None}, None, {"bytes": RAW, "path": "a"}],
            "label": [2**60 + 1, None, 0],
        },
        {"image": [{"origin": "o", "height": 2, "width": 3, "nChannels": 1, "data": b"123456"}]},
        {"data": [{"image": RAW}], "label": [[[1, 2], [], [3, None]]]},
        {
            "data": pa.array([[1, 255], None, [3, 4]], pa.list_(pa.uint8())),
            "label": pa.array([[[1, 2]], [[3, 4], [5, 6]], None], pa.list_(pa.list_(pa.int8(), 2))),
        },
        {"data": pa.array([[0.5, 1e-3]], pa.list_(pa.float64(), 2)), "label": [None]},
    ],
)
def test_trainers_select_what_spark_does(spark, columns):
    pq.write_table(pa.table(columns), "rows")
    assert_selected_as_by_spark(spark)
    assert_selected_as_by_spark(spark, names=ColumnNames(encoded=True))


def test_vectors_partitions_and_named_columns_are_selected_as_by_spark(spark):
    rows = [
        (RAW, b"file", Vectors.dense(1, 2, 3), (5,), 1),
        (RAW, b"other", Vectors.sparse(3, {1: 0.1}), (6,), 1),
    ]
    frame = spark.createDataFrame(rows, ["a", "b", "c", "meta", "label"])
    frame.coalesce(1).write.partitionBy("label").parquet(str(Path("rows").absolute()))
    assert_selected_as_by_spark(spark, COLUMNS)
    assert_selected_as_by_spark(spark, names=ColumnNames({"data": "c"}))
    assert_selected_as_by_spark(spark, names=ColumnNames({"data": "a", "label": "meta._1"}))


def write_rows(labels=LABELS):
    """The records of the LMDB "db", in uneven files."""
    write_lmdb("db", 24)
    table = pa.table({"data": list(map(png, IMAGES)), "label": labels})
    Path("rows").mkdir()
    Path("rows/empty.parquet").touch()
    for number, part in enumerate([table[:13], table[13:14], table[14:]]):
        pq.write_table(part, f"rows/{number}.parquet", row_group_size=4)


def rows_layer(batch=3, **options):
    return memory_layer(
        "rows", batch, transform=SCALE, reader=f"{PACKAGE}ImageDataFrame", **options
    )


def train(spark, **settings):
    driver, sources, conf = job(spark, **{"stream": True, **settings})
    driver.train(sources.getSource(conf, True))
    return Net("net.prototxt", "m")


def test_an_unshuffled_stream_trains_and_validates_as_an_lmdb_does(spark, monkeypatch, capsys):
    write_rows(np.array(["ant", "bee", "cat"])[LABELS])
    solver = {"test_interval": 4, "test_iter": 3}
    write_project(data_layer(batch=6, extra=TRAIN) + data_layer(batch=5, extra=TEST), **solver)
    (alone := make_solver(shuffle=False)).solve()
    write_project(rows_layer(extra=TRAIN) + rows_layer(5, extra=TEST), **solver)
    monkeypatch.delattr(StoredFrame, "__init__")
    driver, sources, conf = job(
        spark, stream=True, shuffle=False, clusterSize=2, reportPath="report.html"
    )
    scores = driver.trainWithValidation(*(sources.getSource(conf, each) for each in (True, False)))
    assert_same_weights(Net("net.prototxt", "m"), alone.net, 1e-5)
    expected = [list(row["validation"].values()) for row in alone.history if row["validation"]]
    np.testing.assert_allclose(scores.collect(), expected, 1e-4)
    assert "streamed:     from 3 files" in capsys.readouterr().err
    assert "bee" in Path("report.html").read_text()


@pytest.mark.slow
def test_a_shuffled_stream_resumes_with_the_same_batches(spark, caplog):
    write_rows()
    write_project(rows_layer(), snapshot=3)
    unbroken = train(spark, clusterSize=2)
    assert parse_state(Path("snap_iter_3.solverstate").read_bytes(), "").resume.version == 2
    # Only a run that reads on from the snapshot's seed and position can equal the first.
    write_project(rows_layer(), random_seed=8)
    resumed = train(spark, clusterSize=2, snapshotStateFile="snap_iter_3.solverstate")
    assert_same_weights(resumed, unbroken)
    assert "another order" not in caplog.text


def test_an_epoch_has_each_record_once_and_mixes_them(spark):
    write_rows(np.arange(24))
    body = """layer { name: "seen" type: "HDF5Output" bottom: "data" bottom: "label"
      hdf5_output_param { file_name: "seen.h5" } }"""
    write_project(rows_layer(), body=body, max_iter=4)
    train(spark, clusterSize=2, cacheSize="1m")
    with h5py.File("seen.h5") as file:
        seen = file["label"][:].ravel().tolist()
    assert sorted(seen) == list(range(24))
    assert seen[:3] != sorted(seen)[:3]


@pytest.mark.slow
def test_resuming_in_another_order_is_announced(spark, caplog):
    write_rows()
    write_project(rows_layer(), max_iter=2)
    train(spark, stream=False)
    assert parse_state(Path("snap_iter_2.solverstate").read_bytes(), "").resume.version == 1
    changes = [
        ({}, "was made without -stream"),
        ({"cacheSize": "1m"}, "another -cacheSize"),
        ({"stream": False}, "was made with -stream"),
    ]
    for end, (settings, expected) in enumerate(changes, 3):
        write_project(rows_layer(), max_iter=end)
        caplog.clear()
        train(spark, snapshotStateFile="latest", **settings)
        assert expected in caplog.text


@pytest.mark.slow
def test_trainers_may_outnumber_the_records(spark):
    pq.write_table(pa.table({"data": [png(IMAGES[0])], "label": [1]}), "rows")
    write_project(rows_layer(batch=1), max_iter=3)
    alone = train(spark)
    assert_same_weights(train(spark, clusterSize=2), alone, 1e-6)


def test_what_cannot_be_streamed_is_refused(spark):
    write_rows()
    write_project()
    assert "this source is an LMDB" in refusal(train, spark)
    assert "Add that, or remove it" in refusal(train, spark, stream=False, cacheSize="1g")
    assert "Use CaffeOnSpark" in refusal(make_solver, stream=True)
    write_project(rows_layer(options='dataframe_column_select: ["data", "label"]'))
    assert "only Spark can compute" in refusal(train, spark)
    second = rows_layer().replace('"data"', '"more"').replace('"label"', '"same"')
    write_project(rows_layer() + second)
    assert "would not stay paired" in refusal(train, spark)
    write_project(rows_layer())
    driver, sources, conf = job(spark, stream=True)
    frame = spark.read.parquet(str(Path("rows").absolute()))
    source = sources.fromDataFrame(conf, frame, True)
    assert "this source is a DataFrame" in refusal(driver.train, source)
    Path("rows/2.parquet").rename("rows/2 %20.txt")
    assert "would leave out rows/2 %20.txt" in refusal(train, spark)
    Path("rows/2 %20.txt").rename("rows/2.parquet")
    Path("rows/held").mkdir()
    Path("rows/1.parquet").rename("rows/held/0.parquet")
    assert "held/0.parquet, which Spark does not count" in refusal(train, spark)
    frame = spark.read.parquet(str(Path("rows").absolute()))
    frame.write.parquet("viewfs://test/d/unstreamed")
    write_project(rows_layer().replace('"rows"', '"viewfs://test/d/unstreamed"'))
    assert "viewfs: cannot be streamed" in refusal(train, spark)


@pytest.mark.slow
def test_a_validation_source_of_another_kind_is_read_as_usual(spark, caplog):
    write_rows()
    write_project(rows_layer(extra=TRAIN) + data_layer(extra=TEST), test_interval=8, test_iter=1)
    driver, sources, conf = job(spark, stream=True)
    scores = driver.trainWithValidation(*(sources.getSource(conf, each) for each in (True, False)))
    assert scores.count() == 2
    assert "not streamed, since it is an LMDB" in caplog.text
