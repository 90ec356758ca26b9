"""Models whose weights are files on the disk, through fit, save, load and transform."""

import numpy as np
import pytest
import torch
from torch import nn

from sparkdl.ml import (
    ImageClassifier,
    TaskEstimator,
    TaskModel,
    TextClassifier,
    TextClassifierModel,
    TorchEstimator,
    TorchModel,
)
from tests.engine.tasks import Large, assert_same_state, make_table
from tests.models.text.tiny import reviews, write_bert
from tests.support import images_and_labels, png

TABLE = make_table(12)


def frame_of(session):
    rows = [(row["id"], row["x"], row["y"]) for row in TABLE.to_pylist()]
    return session.createDataFrame(rows, "id long, x array<float>, y float").repartition(4)


def round_trip(session, path, kind=Large):
    """Returns the files from which the workers have mapped the weights."""
    frame = frame_of(session)
    params = {"inputCols": ["x", "y"], "clusterSize": 2, "batchSize": 4, "learningRate": 1e-4}
    fitted = TaskEstimator(task=kind(), sharding="full", **params).fit(frame)
    fitted.save(path)
    rows = sorted(TaskModel.load(path).transform(frame).collect(), key=lambda row: row.id)
    inputs = torch.tensor(TABLE["x"].to_pylist())
    with torch.no_grad():
        expected = fitted.module(inputs)[:, 0]
        torch.manual_seed(0)
        assert (kind().model()(inputs)[:, 0] - expected).abs().max() > 0.01
    np.testing.assert_allclose([row.estimate for row in rows], expected, atol=1e-4)
    return {row.source for row in rows}


def test_the_workers_of_a_sharded_fits_model_map_one_copy(spark):
    (source,) = round_trip(spark, "viewfs://test/d/large-model")
    assert source


@pytest.mark.slow
def test_a_module_that_is_given_whole_is_sharded_and_left_as_it_is(spark):
    module = Large().model()
    before = Large().model()
    before.load_state_dict(module.state_dict())
    frame = frame_of(spark)
    params = {"inputCols": ["x"], "labelCol": "y", "clusterSize": 2, "batchSize": 4}
    estimator = TorchEstimator(model=module, optimizer="sgd", learningRate=1e-3, **params)
    expected = estimator.fit(frame)
    estimator.fit(frame, {estimator.sharding: "full"}).save("model")
    loaded = TorchModel.load("model")
    assert_same_state(module, before, 0)
    assert_same_state(loaded.module, expected.module, 1e-5)
    rows = loaded.transform(frame).collect()
    with torch.no_grad():
        values = expected.module(torch.tensor([row.x for row in rows]))[:, 0]
    np.testing.assert_allclose([row.prediction for row in rows], values, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_a_large_text_model_is_sharded_saved_and_applied(spark, lora):
    frame = spark.createDataFrame(
        [tuple(row.values()) for row in reviews(12)], "text string, label string"
    )
    estimator = TextClassifier(
        model=f"hf:{write_bert('bert', width=1280)}",
        inputCol="text",
        lora=lora,
        clusterSize=2,
        batchSize=4,
        optimizer="sgd",
        learningRate=1e-4,
        clipGradNorm=1,
    )
    expected = estimator.fit(frame)
    estimator.setSharding("full").fit(frame).save("model")
    loaded = TextClassifierModel.load("model")
    assert_same_state(loaded.module, expected.module, 1e-5)
    found, wanted = (
        [row.probability for row in each.transform(frame).collect()] for each in (loaded, expected)
    )
    np.testing.assert_allclose(found, wanted, atol=1e-2)


def small_net(classes):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(4 * 6 * 6, classes))


@pytest.mark.slow
def test_an_image_classifier_is_sharded(spark):
    images, labels = images_and_labels(13)
    rows = [
        (bytearray(png(image)), int(label)) for image, label in zip(images, labels, strict=True)
    ]
    frame = spark.createDataFrame(rows, "content binary, label long")
    estimator = ImageClassifier(
        model=small_net, imageSize=8, clusterSize=2, batchSize=3, optimizer="sgd"
    )
    expected = estimator.fit(frame).module
    assert_same_state(estimator.setSharding("full").fit(frame).module, expected, 1e-5)
