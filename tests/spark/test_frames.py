import struct
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import functions as F

from sparkdl import CaffeOnSpark, Config, DataSource, Net
from sparkdl.models.caffe.formats.sequence_keys import Key, parse_key, serialize_key
from sparkdl.spark.compat import IS_SPARK_3
from tests.spark.shards import stored_rdds
from tests.support import (
    assert_same_weights,
    data_layer,
    images_and_labels,
    make_solver,
    memory_layer,
    png,
    refusal,
    write_images,
    write_lmdb,
    write_project,
)

IMAGES, LABELS = images_and_labels(24)
SCALE = "scale: 0.01 mean_value: 100"
PACKAGE = "com.yahoo.ml.caffe."


def interleaved(image):
    return image.transpose(1, 2, 0).tobytes()


def job(spark, **settings):
    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", **settings)
    return CaffeOnSpark(spark), DataSource(spark), conf


def in_java(spark, kind, *values):
    jvm = spark.sparkContext._jvm
    stream = jvm.java.io.ObjectOutputStream(sink := jvm.java.io.ByteArrayOutputStream())
    stream.writeObject(getattr(jvm.scala, kind)(*values))
    stream.close()
    return bytearray(sink.toByteArray())


def test_java_reads_our_keys_and_we_read_its(spark):
    key, jvm = Key("é\U0001f408", "1", 3, 3, 900, False), spark.sparkContext._jvm
    assert parse_key(bytes(in_java(spark, "Tuple6", *key))) == key
    ours = serialize_key(key)
    if IS_SPARK_3:
        # Keys are the same on every Spark, and have the serialVersionUID of Scala 2.13, not 2.12.
        in_2_13 = struct.pack(">q", -8509888996511846352)
        ours = ours.replace(in_2_13, struct.pack(">q", -210811755729329306))
    stream = jvm.java.io.ObjectInputStream(jvm.java.io.ByteArrayInputStream(bytearray(ours)))
    assert stream.readObject().toString() == "(é\U0001f408,1,3,3,900,false)"


@pytest.mark.slow
def test_every_form_of_the_same_images_gives_the_same_features(spark):
    write_lmdb("db", 24)
    write_project()
    make_solver(modelPath="m").solve()
    expected = Net("net.prototxt", "m")({"data": (IMAGES - 100.0) * 0.01}, ["ip"])["ip"].detach()
    ids = [f"{index:08d}" for index in range(24)]
    rows = list(zip(ids, map(str, LABELS), map(interleaved, IMAGES), map(png, IMAGES), strict=True))
    frame = spark.createDataFrame(rows, "SampleID string, label string, data binary, file binary")
    frame.write.parquet(str(Path("parquet").absolute()))
    frame.write.json("viewfs://test/d/json")
    pairs = [
        (in_java(spark, "Tuple2", name, label), bytearray(file))
        if index % 2
        else (in_java(spark, "Tuple6", name, label, 3, 8, 8, False), bytearray(raw))
        for index, (name, label, raw, file) in enumerate(rows)
    ]
    spark.sparkContext.parallelize(pairs, 2).saveAsSequenceFile(str(Path("sequence").absolute()))
    write_images("photos", IMAGES, [f"{name}.png" for name in ids])
    select = 'dataframe_column_select: ["SampleID as id", "file as data"] image_encoded: true'
    forms = [
        ("parquet", "ImageDataFrame", ""),
        ("parquet", "ImageDataFrame", select),
        ("viewfs://test/d/json", "ImageDataFrame", 'dataframe_format: "json"'),
        ("sequence", "SeqImageDataSource", ""),
        *[(None, "LMDB", each) for each in ("binaryFile", "image", "folder")],
    ]
    for source, reader, options in forms:
        write_project(
            memory_layer(
                source,
                5,
                transform=SCALE,
                options=options if source else "",
                reader=PACKAGE + reader,
            )
        )
        driver, sources, conf = job(
            spark, features=["ip"], imageRoot="photos" if options == "folder" else None
        )
        if options in ("binaryFile", "image"):
            live = spark.read.format(options).load(str(Path("photos").absolute()))
            records = sources.fromDataFrame(conf, live, False)
        else:
            records = sources.getSource(conf, False)
        found = sorted(driver.features(records).collect())
        assert [Path(row.SampleID).stem for row in found] == ids
        np.testing.assert_allclose([row.ip for row in found], expected, atol=1e-5)
        if reader == "SeqImageDataSource":
            assert records.makeRDD(spark).first() == (
                ids[0],
                rows[0][1],
                3,
                8,
                8,
                False,
                rows[0][2],
            )


def test_uneven_partitions_train_and_validate_as_an_lmdb_does(spark):
    settings = {"test_interval": 4, "test_iter": 3}
    test = "include { phase: TEST }"
    write_lmdb("db", 24)
    write_project(
        data_layer(batch=6, extra="include { phase: TRAIN }") + data_layer(extra=test), **settings
    )
    (alone := make_solver(shuffle=False)).solve()
    write_project(
        data_layer(batch=3, extra="include { phase: TRAIN }") + data_layer(extra=test), **settings
    )
    rows = [(png(image), int(label)) for image, label in zip(IMAGES, LABELS, strict=True)]
    parts = spark.sparkContext.parallelize([rows[:1], [], rows[1:21], rows[21:]], 4).flatMap(list)
    frame = spark.createDataFrame(parts, "`a.b` binary, y int")
    driver, sources, conf = job(spark, clusterSize=2, shuffle=False, isRddPersistent=True)
    training, testing = (
        sources.fromDataFrame(conf, frame, each, imageCol="a.b", labelCol="y")
        for each in (True, False)
    )
    before = stored_rdds(spark)
    scores = driver.trainWithValidation(training, testing).collect()
    assert_same_weights("m", alone.net, 1e-5)
    expected = [list(row["validation"].values()) for row in alone.history if row["validation"]]
    np.testing.assert_allclose(scores, expected, rtol=1e-4)
    assert frame.is_cached
    frame.unpersist()
    assert stored_rdds(spark) <= before


@pytest.mark.slow
def test_a_row_that_fills_a_validation_batch_counts_once(spark):
    phases = ("include { phase: TRAIN }", "include { phase: TEST }")
    layers = "".join(memory_layer(batch=8, extra=each) for each in phases)
    write_project(layers, records=0, max_iter=1, test_interval=1, test_iter=2, base_lr=0)
    rows = [(png(image), int(label)) for image, label in zip(IMAGES[:9], LABELS, strict=False)]
    frame = spark.createDataFrame(rows, "data binary, label int")
    driver, sources, conf = job(spark, devices=2)
    training, testing = (sources.fromDataFrame(conf, frame, each) for each in (True, False))
    found = driver.trainWithValidation(training, testing).first()
    assert found.loss == pytest.approx(driver.test(testing)["loss"], rel=1e-4)


@pytest.mark.slow
def test_a_file_as_long_as_the_pixels_is_still_a_file(spark):
    file = png(np.full((3, 8, 8), 7, np.uint8)).ljust(3 * 8 * 8, b"\0")
    write_project(memory_layer(), records=0)
    frame = spark.createDataFrame([(file, 0), (bytes(len(file)), 0)], "data binary, label int")
    _, sources, conf = job(spark)
    rows = sources.fromDataFrame(conf, frame, False).makeRDD(spark).collect()
    assert [encoded for *_, encoded, _ in rows] == [True, False]


def test_opening_a_frame_reads_only_its_first_partition(spark):
    write_project(memory_layer(), records=0)
    label = F.when(F.col("id") < 20, 1).otherwise(F.raise_error(F.lit("read too far")))
    frame = spark.range(0, 60, 1, 3).select(F.lit(png(IMAGES[0])).alias("data"), label.alias("y"))
    _, sources, conf = job(spark)
    rows = sources.fromDataFrame(conf, frame, False, labelCol="y").makeRDD(spark)
    assert rows.first()[1] == "1"


def test_sorted_class_names_bad_records_and_kept_columns(spark):
    names = ["cat", "dog", "emu"]
    rows = [
        (f"r{at}", png(IMAGES[at]), names[LABELS[at]], [at]) for at in map(int, LABELS.argsort())
    ]
    rows[20:20] = [("broken", b"junk", "cat", []), ("absent", None, "cat", None)]
    frame = spark.createDataFrame(rows, "id string, data binary, label string, extra array<int>")
    write_project(memory_layer(transform=SCALE), records=0, max_iter=40, base_lr=0.02)
    driver, sources, conf = job(spark, devices=2, features=["ip"], label="label")
    source = sources.fromDataFrame(conf, frame, True, keepCols=["extra"])
    conf.onBadRecord = "skip"
    driver.train(source)
    assert len(driver.skippedRecords) == 2
    assert Path("m.classes.txt").read_text().split() == names
    assert driver.test(source)["accuracy"] == [1]
    found = driver.features(source).collect()
    assert {(row.SampleID, *row.label, *row.extra) for row in found} == {
        (f"r{at}", LABELS[at], at) for at in range(24)
    }
    assert len(driver.skippedRecords) == 2
    conf.onBadRecord = "fail"
    assert 'the DataFrame, record "broken"' in refusal(driver.test, source)
    assert 'Did you mean "label"?' in refusal(
        sources.fromDataFrame, conf, frame, True, labelCol="lable"
    )
    assert "is string, not an image" in refusal(
        sources.fromDataFrame, conf, frame, True, imageCol="id"
    )
    assert "has no rows" in refusal(driver.train, sources.fromDataFrame(conf, frame.limit(0), True))
    assert driver.features(sources.fromDataFrame(conf, frame.limit(0), False)).collect() == []


IMAGE = "channels: 3 height: 8 width: 8"
COLUMNS = {
    "text": "STRING",
    "int": "INT",
    "float": "FLOAT sample_num_axes: 0",
    "ints": "INT_ARRAY channels: 3 sample_num_axes: 1 transpose: true",
    "floats": "FLOAT_ARRAY channels: 2 height: 2 sample_num_axes: 2",
    "file": f"ENCODED_IMAGE {IMAGE}",
    "raw": f"RAW_IMAGE {IMAGE} transform_param {{ scale: 0.5 }}",
    "sized": f"ENCODED_IMAGE_WITH_DIM {IMAGE} out_height: 6 "
    "out_width: 6 transform_param { crop_size: 6 }",
}
CAPTIONS = """
layer { name: "embed" type: "Embed" bottom: "ints" top: "embed"
  embed_param { num_output: 4 input_dim: 9 weight_filler { type: "xavier" } } }
layer { name: "cont" type: "Threshold" bottom: "ints" top: "cont" threshold_param { threshold: 5 } }
layer { name: "lstm" type: "LSTM" bottom: "embed" bottom: "cont" bottom: "floats" top: "lstm"
  recurrent_param { num_output: 9 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "lstm" bottom: "ints" top: "loss"
  softmax_param { axis: 2 } }"""


def test_all_eight_kinds_of_column(spark):
    rows = [
        (
            str(at),
            at,
            at / 2,
            [at, 6, 7],
            [at * 1.0, 0.5, 1.0, 2.0],
            png(image),
            interleaved(image),
            (8, 8, np.frombuffer(png(image), np.int8).tolist()),
        )
        for at, image in enumerate(IMAGES[:5])
    ]
    schema = """text string, int int, float float, ints array<int>, floats array<double>,
      file binary, raw binary, sized struct<height: int, width: int, image: array<byte>>"""
    spark.createDataFrame(rows, schema).coalesce(1).write.parquet(str(Path("rows").absolute()))
    tops = " ".join(f'top: "{name}"' for name in COLUMNS)
    described = " ".join(f'top {{ name: "{name}" type: {kind} }}' for name, kind in COLUMNS.items())
    data = f"""layer {{ name: "data" type: "CoSData" {tops} source_class: "{PACKAGE}DataFrameSource"
      cos_data_param {{ source: "rows" batch_size: 2 {described} }} }}"""
    write_project(data, CAPTIONS, records=0, base_lr=0.5, max_iter=20, display=1)
    driver, sources, conf = job(spark, clusterSize=2, features=list(COLUMNS))
    driver.train(sources.getSource(conf, True))
    assert driver.history[-1]["loss"] < 0.9 * driver.history[0]["loss"]
    found = driver.features(sources.getSource(conf, False)).collect()
    image = IMAGES[4].astype(float)
    images = [each.ravel().tolist() for each in (image, image / 2, image[:, 1:7, 1:7])]
    assert list(found[4][1:]) == [[4], [4], [2], [4, 6, 7], [4, 0.5, 1, 2], *images]
    write_project(data.replace("channels: 3 sample", "channels: 4 sample"), CAPTIONS, records=0)
    assert "its ints has 3 values, but the data layer takes 4" in refusal(
        driver.test, sources.getSource(conf, False)
    )
