"""Columns as published data sets have them."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from torch import nn

from sparkdl import CaffeOnSpark, Config, DataSource, show_df
from sparkdl.ml import ImageClassifier, ImageFeaturizer
from sparkdl.spark.compat import to_arrow
from tests.models.caffe.inputs.test_sources import IMAGES, LABELS
from tests.support import make_solver, memory_layer, png, refusal, write_project

SCHEMA = "img struct<bytes: binary, path: string>, meta struct<`fine.label`: long, held: boolean>"


@pytest.fixture
def frame(spark):
    """As Hugging Face stores images. The last has no path."""
    paths = [*(f"{index}.png" for index in range(5)), None]
    rows = [((png(IMAGES[at]), paths[at]), (int(LABELS[at]), at == 0)) for at in range(6)]
    return spark.createDataFrame(rows, SCHEMA).coalesce(1)


@pytest.mark.parametrize("column", [None, "img", "img.bytes", "IMG.Bytes"])
def test_a_stage_reads_a_struct_of_bytes_and_path(frame, column):
    stage = ImageFeaturizer(model=nn.Flatten(), imageSize=8, inputCol=column, outputType="array")
    features = [row.features for row in stage.transform(frame).collect()]
    np.testing.assert_allclose(features, IMAGES[:6, ::-1].reshape(6, -1) / 255, atol=1e-6)


def test_the_only_image_struct_may_be_nested(frame):
    stage = ImageFeaturizer(model=nn.Flatten(), imageSize=8, outputType="array")
    features = stage.transform(frame.selectExpr("struct(img, meta) as sample")).first().features
    np.testing.assert_allclose(features, IMAGES[0, ::-1].ravel() / 255, atol=1e-6)


def test_a_column_with_a_dot_in_its_name_comes_before_a_nested_one(frame):
    frame = frame.selectExpr("*", f"X'{png(IMAGES[9]).hex()}' as `img.bytes`")
    stage = ImageFeaturizer(model=nn.Flatten(), imageSize=8, outputType="array")
    features = stage.setInputCol("img.bytes").transform(frame).first().features
    np.testing.assert_allclose(features, IMAGES[9, ::-1].ravel() / 255, atol=1e-6)
    assert 'Did you mean "img.path"?' in refusal(stage.setInputCol("img.pth").transform, frame)


def test_a_fit_takes_nested_labels(frame, capsys):
    classifier = ImageClassifier(
        model=nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
        imageSize=8,
        labelCol="meta.fine.label",
        validationIndicatorCol="meta.held",
    )
    assert classifier.fit(frame).numClasses == max(LABELS[:6]) + 1
    shown = " ".join(capsys.readouterr().err.split())
    assert 'records: 5 columns: images in "img", labels in "meta.fine.label"' in shown


@pytest.mark.slow
def test_a_job_reads_such_parquet_with_a_label_column(spark, frame, capsys):
    write_project()
    make_solver(modelPath="m").solve()
    frame.write.parquet(Path("rows").absolute().as_uri())
    write_project(memory_layer("rows", reader="com.yahoo.ml.caffe.ImageDataFrame"))
    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", features=["data"])
    conf.label = "label"
    conf.labelColumn = "meta.fine.label"
    source = DataSource(spark).getSource(conf, False)
    rows = CaffeOnSpark(spark).features(source).collect()
    assert [row.SampleID for row in rows[:5]] == [f"{index}.png" for index in range(5)]
    assert rows[5].SampleID
    assert [row.label[0] for row in rows] == LABELS[:6].tolist()
    np.testing.assert_array_equal([row.data for row in rows], IMAGES[:6].reshape(6, -1))
    CaffeOnSpark(spark).test(source)
    assert "Tested on 6 records." in capsys.readouterr().err
    conf.labelColumn = "coarse"
    assert 'no column "coarse"' in refusal(CaffeOnSpark(spark).features, source)


def test_files_for_training_and_for_testing_in_one_folder_are_announced(spark, frame, capsys):
    Path("rows").mkdir()
    for part in ("train", "test"):
        pq.write_table(to_arrow(frame), f"rows/{part}-00000-of-00001.parquet")
    write_project(memory_layer("rows", reader="com.yahoo.ml.caffe.ImageDataFrame"))
    DataSource(spark).getSource(Config(spark, protoFile="solver.prototxt"), True)
    assert "rows has both train and test" in capsys.readouterr().err


def test_show_df_draws_such_images(frame):
    assert show_df(frame)._repr_html_().count("<img") == 6
