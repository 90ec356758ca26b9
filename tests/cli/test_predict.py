"""predict prepares images as every other job does, and says when its answers mislead."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl import CaffeOnSpark, Config, DataSource, Net
from sparkdl.ml import ImageFeaturizer
from sparkdl.models.caffe.training.snapshots import model_bytes
from tests.support import (
    data_layer,
    images_and_labels,
    input_layer,
    memory_layer,
    png,
    raw_datum,
    write_blob,
    write_datums,
    write_images,
    write_project,
)

IMAGES, LABELS = images_and_labels(5, (3, 16, 16))
NAMES = [f"{index}.png" for index in range(5)]
CROP = "crop_size: 12 scale: 0.02 mirror: true"
SCORES = """layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
"""
LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }\n'
FRAME = "com.yahoo.ml.caffe.ImageDataFrame"


def listed(options, transform):
    return f"""layer {{ name: "data" type: "ImageData" top: "data" top: "label"
      image_data_param {{ source: "list.txt" root_folder: "pics/" batch_size: 2 {options} }}
      transform_param {{ {transform} }} }}"""


def columns(transform):
    return f"""layer {{ name: "data" type: "CoSData" top: "label" top: "data"
      cos_data_param {{ source: "rows" batch_size: 2
        top {{ name: "label" type: INT sample_num_axes: 0 }}
        top {{ name: "data" type: ENCODED_IMAGE channels: 3 height: 16 width: 16
               transform_param {{ {transform} }} }} }} }}"""


#: A data layer, and whether its images differ in size.
KINDS = {
    "Data": (data_layer(transform=f"{CROP} mean_value: 128"), False),
    "Data with a mean": (data_layer(transform=f'{CROP} mean_file: "mean"'), False),
    "Data of mixed sizes": (data_layer(transform=CROP), True),
    "ImageData resized": (listed("new_height: 14 new_width: 18", CROP), True),
    "ImageData as it is": (listed("", CROP), True),
    "ImageData in grey": (listed("is_color: false", "scale: 0.02"), False),
    "ImageData by its shorter side": (listed("", f"{CROP} resize_shorter: 13 rgb: true"), True),
    "MemoryData": (memory_layer("rows", 2, (3, 16, 16), CROP, reader=FRAME), False),
    "MemoryData of the crop's size": (memory_layer("db", 2, (3, 12, 12), CROP), False),
    "CoSData": (columns(CROP), False),
}


def write_model(text):
    Path("net.prototxt").write_text(text)
    torch.manual_seed(0)
    net = Net("net.prototxt", inputShapes={"data": (1, 3, 12, 12)} if "CoSData" in text else None)
    Path("m").write_bytes(model_bytes(net, as_hdf5=False))


def predicted(run, flags=""):
    """The score of each class for each image, and what the command printed."""
    line = f"predict -net net.prototxt -model m -input pics -output o.csv -overwrite {flags}"
    shown = run(line).err
    _, *rows = csv.reader(Path("o.csv").read_text("utf-8-sig").splitlines())
    pairs = [sorted(zip(row[1::2], row[2::2], strict=True)) for row in rows]
    return np.array([[float(score) for _, score in each] for each in pairs]), shown


@pytest.mark.parametrize("kind", KINDS)
def test_test_features_predict_and_the_stages_agree(spark, run, kind):
    layer, is_mixed = KINDS[kind]
    images = [
        image[:, : 16 - at * is_mixed, at % 2 * is_mixed :] for at, image in enumerate(IMAGES)
    ]
    write_images("pics", images, NAMES)
    Path("list.txt").write_text("".join(map("{} {}\n".format, NAMES, LABELS)))
    write_datums("db", list(map(raw_datum, images, LABELS)))
    write_blob("mean", IMAGES.mean(0, keepdims=True))
    rows = list(zip(NAMES, map(png, images), LABELS.tolist(), strict=True))
    frame = spark.createDataFrame(rows, "id string, data binary, label int").coalesce(1)
    frame.write.parquet(Path("rows").absolute().as_uri())
    write_project(layer, SCORES + LOSS)
    write_model(layer + SCORES + LOSS)

    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", features=["ip"])
    source = DataSource(spark).getSource(conf, False)
    features = torch.tensor(
        [row.ip for row in sorted(CaffeOnSpark(spark).features(source).collect())]
    )
    loss = torch.nn.functional.cross_entropy(features, torch.tensor(LABELS))
    assert CaffeOnSpark(spark).test(source)["loss"] == pytest.approx([loss.item()], rel=1e-4)
    scores, shown = predicted(run)
    np.testing.assert_allclose(scores, features.softmax(1), atol=1e-5)
    assert "Warning" not in shown
    stage = ImageFeaturizer(model="net.prototxt", weights="m", outputType="array")
    stage.save("stage")
    transformed = ImageFeaturizer.load("stage").transform(frame).orderBy("id").collect()
    np.testing.assert_allclose([row.features for row in transformed], features, atol=1e-4)


def test_images_that_a_test_takes_one_by_one_keep_their_sizes(spark, run, capsys):
    images = [image[:, : 16 - 2 * at, at:] for at, image in enumerate(IMAGES)]
    write_images("pics", images, NAMES)
    Path("list.txt").write_text("".join(map("{} {}\n".format, NAMES, LABELS)))
    pooling = """layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"
      pooling_param { pool: MAX global_pooling: true } }"""
    layer = listed("", "scale: 0.02").replace("batch_size: 2", "batch_size: 1")
    write_model(layer + pooling + SCORES.replace('bottom: "data"', 'bottom: "pool"') + LOSS)
    net = Net("net.prototxt", "m")
    expected = [net({"data": image[None] * 0.02}, ["ip"])["ip"].detach() for image in images]
    scores, shown = predicted(run)
    np.testing.assert_allclose(scores, torch.cat(expected).softmax(1), atol=1e-5)
    assert "not resized" in shown
    ImageFeaturizer(model="net.prototxt", weights="m").save("stage")
    assert "they are resized to 16 x 16" in capsys.readouterr().err


def centre_scores(size):
    start = (16 - size) // 2
    pixels = IMAGES[:, :, start : start + size, start : start + size] * 0.02
    net = Net("net.prototxt", "m", inputShapes={"data": pixels.shape})
    return net({"data": pixels}, ["ip"])["ip"].detach()


def test_a_training_net_crops_the_centre(run):
    write_images("pics", IMAGES, NAMES)
    write_model(listed("new_height: 16 new_width: 16", CROP) + SCORES + LOSS)
    scores, shown = predicted(run)
    np.testing.assert_allclose(scores, centre_scores(12).softmax(1), atol=1e-5)
    assert "resized to 16 x 16, and cropped to the central 12 x 12" in shown


def test_resize_gives_the_size_before_the_crop(run):
    write_images("pics", IMAGES, NAMES)
    write_model(input_layer("data", 1, 3, 12, 12) + SCORES)
    expected = centre_scores(12)
    np.testing.assert_allclose(predicted(run, "-scale 0.02 -resize 16")[0], expected, atol=1e-4)
    command = "predict -net net.prototxt -model m -input pics"
    assert "the net takes 12 x 12" in run(f"{command} -resize 8", 1).err
    Path("net.prototxt").write_text(data_layer("gone", transform=CROP) + SCORES + LOSS)
    assert "or give -resize" in run(command, 1).err
    np.testing.assert_allclose(predicted(run, "-resize 16")[0], expected.softmax(1), atol=1e-5)
    Path("net.prototxt").write_text(memory_layer("gone", 2, (3, 12, 12), CROP) + SCORES + LOSS)
    assert "so images are resized to 12 x 12" in predicted(run)[1]


def after(kind, options="", bottoms='bottom: "ip"'):
    return f'layer {{ name: "last" type: "{kind}" {bottoms} top: "last" {options} }}'


DEPLOY = input_layer("data", 2, 3, 16, 16)
TRAINING = listed("new_height: 16 new_width: 16", "")
CONVOLUTION = 'convolution_param { num_output: 1 kernel_size: 3 weight_filler { type: "xavier" } }'
NOT_CLASSES = "not a class for each image"
NEIGHBOURS = "depends on the rest of its batch"


@pytest.mark.parametrize(
    ("net", "kind", "cause"),
    [
        (DEPLOY + after("Convolution", CONVOLUTION, 'bottom: "data"'), NOT_CLASSES, "1 x 14 x 14"),
        (DEPLOY + SCORES.replace("output: 3", "output: 1"), NOT_CLASSES, "has one value"),
        (DEPLOY + SCORES + after("Reduction"), NOT_CLASSES, "not a row for each image"),
        (
            TRAINING + SCORES + after("EuclideanLoss", "", 'bottom: "ip" bottom: "ip"'),
            NOT_CLASSES,
            "to match the image itself",
        ),
        (
            TRAINING
            + input_layer("box", 2, 3)
            + SCORES
            + after("EuclideanLoss", "", 'bottom: "ip" bottom: "box"'),
            NOT_CLASSES,
            "trained by a EuclideanLoss",
        ),
        (
            DEPLOY + SCORES + after("BatchNorm", "batch_norm_param { use_global_stats: false }"),
            NEIGHBOURS,
            'Layer "last" normalizes by the batch',
        ),
        (DEPLOY + SCORES + after("Softmax", "softmax_param { axis: 0 }"), NEIGHBOURS, "mixes"),
        (DEPLOY + SCORES + after("Dropout", "phase: TRAIN"), NEIGHBOURS, "draws at random"),
    ],
)
def test_it_says_when_its_answer_misleads(run, net, kind, cause):
    write_images("pics", IMAGES, NAMES)
    write_model(net)
    shown = predicted(run, "-scale 0.002")[1]
    (warning,) = (line for line in shown.splitlines() if line.startswith("Warning"))
    assert kind in warning
    assert cause in warning


def test_an_auxiliary_loss_is_passed_over(run):
    write_images("pics", IMAGES, NAMES)
    auxiliary = (SCORES + LOSS).replace('"ip"', '"aux"').replace('"loss"', '"aux_loss"')
    auxiliary = auxiliary.replace('top: "aux_loss"', 'top: "aux_loss" loss_weight: 0.3')
    write_model(TRAINING + SCORES + LOSS + auxiliary)
    scores, _ = predicted(run, "-scale 0.02")
    np.testing.assert_allclose(scores, centre_scores(16).softmax(1), atol=1e-4)


def test_the_scores_before_an_argmax_are_ranked(run):
    write_images("pics", IMAGES, NAMES)
    write_model(DEPLOY + SCORES + after("ArgMax"))
    scores, shown = predicted(run, "-scale 0.02")
    np.testing.assert_allclose(scores, centre_scores(16), atol=1e-4)
    assert "Warning" not in shown
    assert "holds the numbers of classes" in predicted(run, "-blob last")[1]
