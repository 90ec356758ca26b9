import numpy as np
import pytest
import torch

from sparkdl import Config, Net
from sparkdl.models.caffe.inference import Predictor
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.planning import plan_inference
from tests.support import (
    BODY,
    DROPOUT_BODY,
    data_layer,
    make_solver,
    raw_datum,
    refusal,
    write_datums,
    write_lmdb,
    write_project,
)

MODEL = "snap_iter_0.caffemodel"
MIRRORED = "scale: 0.01 mirror: true crop_size: 6"


def predictor(blobs=None, training_data=False):
    conf = Config(protoFile="solver.prototxt", snapshotModelFile=MODEL)
    return Predictor(plan_inference(Inputs(conf), training_data, blobs), torch.device("cpu"))


def in_one_batch(images, labels, blobs=None):
    inputs = {"data": images[..., 1:7, 1:7] * np.float32(0.01), "label": labels}
    return {name: blob.detach() for name, blob in Net("net.prototxt", MODEL)(inputs, blobs).items()}


@pytest.mark.parametrize("training_data", [False, True])
@pytest.mark.parametrize("batch", [1, 4, 11, 50])
def test_features_have_one_unaugmented_row_for_each_record(batch, training_data):
    images, labels = write_lmdb("db", 11)
    write_project(data_layer(batch=batch, transform=MIRRORED), DROPOUT_BODY)
    make_solver().snapshot()
    batches = list(predictor(["pool", "label", "loss"], training_data).features(range(11)))
    assert [key for each in batches for key in each.ids] == [f"{index:08d}" for index in range(11)]
    pool, label, loss = (np.concatenate([each.blobs[at] for each in batches]) for at in range(3))
    np.testing.assert_allclose(
        pool, in_one_batch(images, labels, ["pool"])["pool"].flatten(1), atol=1e-5
    )
    assert label.tolist() == labels[:, None].tolist()
    first = in_one_batch(images[:batch], labels[:batch])["loss"].item()
    assert loss[:batch, 0].tolist() == pytest.approx([first] * min(batch, 11), rel=1e-5)


@pytest.mark.parametrize("batch", [1, 4, 50])
def test_scores_equal_those_of_one_large_batch(batch):
    images, labels = write_lmdb("db", 23)
    body = BODY.replace('top: "loss"', 'top: "loss" loss_param { ignore_label: 1 }').replace(
        'top: "accuracy"', 'top: "accuracy" top: "by_class" accuracy_param { ignore_label: 0 }'
    )
    body += 'layer { name: "p" type: "Softmax" bottom: "ip" top: "p" }'
    write_project(data_layer(batch=batch, transform=MIRRORED), body)
    make_solver().snapshot()
    expected = in_one_batch(images, labels)
    expected["p"] = expected["p"].mean(0)
    scores = predictor().score(range(23))
    assert list(scores) == ["accuracy", "by_class", "loss", "p"]
    for name, mean in scores.items():
        np.testing.assert_allclose(mean.values(), expected[name].flatten(), atol=1e-5)


def test_layers_with_no_weights_in_the_model_are_refused_only_if_needed():
    write_project()
    make_solver().snapshot()
    write_project(body=BODY.replace('name: "ip"', 'name: "head"'))
    assert predictor(["pool"]).blobs == ["pool"]
    assert "has no weights for head" in refusal(predictor, ["ip"])


def test_images_that_differ_in_size_give_features_but_no_mean():
    images = [np.full((1, size, size), size, np.uint8) for size in (1, 3, 2)]
    write_datums("mixed", list(map(raw_datum, images)))
    body = """layer { name: "s" type: "Scale" bottom: "data" top: "s" loss_weight: 1 }"""
    write_project(data_layer("mixed", batch=1, transform=""), body)
    make_solver().snapshot()
    rows = [each.blobs[0][0].tolist() for each in predictor(["s"]).features(range(3))]
    assert rows == [[1], [3] * 9, [2] * 4]
    assert 'the blob "s" changes from batch to batch' in refusal(predictor().score, range(3))
