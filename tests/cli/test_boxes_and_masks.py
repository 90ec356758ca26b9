"""predict and features place a detector's boxes and a net's masks in each image's own pixels."""

import base64
import csv
import io
import os
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from sparkdl import CaffeOnSpark, Config, DataSource, Net, show_df
from sparkdl.data.images.masks import decode_mask
from sparkdl.data.images.specs import Decoding, ImageSpec
from sparkdl.ml import ImageFeaturizer
from sparkdl.models.caffe.inputs.opening import Replacement, detect_origin
from sparkdl.models.caffe.prediction import PredictRequest, plan_prediction
from sparkdl.models.caffe.training.snapshots import model_bytes
from sparkdl.storage.files import Storage
from tests.forks.cases import layer
from tests.support import (
    BODY,
    data_layer,
    input_layer,
    make_solver,
    png,
    raw_datum,
    refusal,
    write_datums,
    write_images,
    write_project,
)

#: Scores the background as 0.4, and the classes 1, 2 and 3 by how blue, green and red a pixel is.
COLOURS = """layer { name: "colours" type: "Convolution" bottom: "data" top: "colours"
  convolution_param { num_output: 4 kernel_size: 1 } }
"""
AXES = "permute_param { order: 0 order: 2 order: 3 order: 1 }"
#: Cuts the image into 2 x 4 cells, and finds each cell that has one of those colours.
DETECTOR = (
    COLOURS
    + layer("Pooling", "colours", "cells", "pooling_param { pool: AVE kernel_size: 4 stride: 4 }")
    + layer("Permute", "cells", "last", AXES)
    + layer("Reshape", "last", "scores", "reshape_param { shape { dim: 0 dim: -1 } }")
    + layer("Power", "scores", "offsets", "power_param { scale: 0 }")
    + layer("PriorBox", "cells data", "priors", "prior_box_param { min_size: 4 clip: false }")
    + layer(
        "DetectionOutput",
        "offsets scores priors",
        "found",
        "detection_output_param { num_classes: 4 confidence_threshold: 0.6 }",
    )
)
DEPLOY = input_layer("data", 1, 3, 8, 16)
PREDICT = "predict -net net.prototxt -model m -scale 1/255 -input"
NAMES = ["none", "blue", "=green", "<red>"]


def write_net(text):
    Path("net.prototxt").write_text(text)
    net = Net("net.prototxt")
    weight, bias = net.params["colours"]
    weight.detach()[1:, :, 0, 0] = torch.eye(3)
    bias.detach()[0] = 0.4
    Path("m").write_bytes(model_bytes(net, as_hdf5=False))


def picture(height, width, *cells):
    """A black image with some of its 2 x 4 cells filled. Each is row, column, class and value."""
    grid = np.zeros((3, 2, 4), np.uint8)
    for row, column, label, value in cells:
        grid[label - 1, row, column] = value
    return grid.repeat(height // 2, 1).repeat(width // 4, 2)


PICTURES = {
    "a.png": picture(40, 200, (0, 1, 1, 204), (1, 3, 3, 255)),
    "b.png": picture(8, 16),
    "more/c.png": picture(96, 32, (1, 0, 2, 255)),
}
#: Each image's boxes, as label, score and corners.
BOXES = {
    "a.png": [[3, 1, 150, 20, 200, 40], [1, 0.8, 50, 0, 100, 20]],
    "b.png": [],
    "more/c.png": [[2, 1, 0, 48, 8, 96]],
}


def mask_of(image):
    return np.where(image.any(0), image.argmax(0) + 1, 0)


def read_csv(path="o.csv"):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def boxes_in_csv():
    found = {}
    for path, *cells in read_csv()[1:]:
        boxes = found.setdefault(path, [])
        if cells[0]:
            boxes.append([round(float(cell), 3) for cell in cells])
    return found


@pytest.fixture(autouse=True)
def _pictures():
    write_images("pics", PICTURES.values(), PICTURES)
    Path("names.txt").write_text("\n".join(NAMES))


def test_boxes_are_in_each_images_own_pixels(run):
    write_net(DEPLOY + DETECTOR)
    assert "Detecting" in run(f"{PREDICT} pics -output o.csv").err
    assert read_csv()[0] == ["path", "class", "score", "left", "top", "right", "bottom"]
    assert boxes_in_csv() == BOXES
    for flag in ("-topK 1", "-minScore 0.9"):
        run(f"{PREDICT} pics -output o.csv -overwrite {flag}")
        assert boxes_in_csv() == BOXES | {"a.png": BOXES["a.png"][:1]}
    assert re.search(r"a.png +<red> +1.0000 +150.0", run(f"{PREDICT} pics -classes names.txt").out)


def test_a_skipped_image_moves_no_box_to_another(run):
    write_net(DEPLOY + DETECTOR)
    Path("pics/0.png").write_text("broken")
    run(f"{PREDICT} pics -output o.csv -onBadRecord skip")
    assert boxes_in_csv() == BOXES


def test_a_net_with_a_fixed_batch_gives_the_same_boxes(run):
    write_net(input_layer("data", 2, 3, 8, 16) + DETECTOR.replace("dim: 0 dim", "dim: 2 dim"))
    run(f"{PREDICT} pics -output o.csv")
    assert boxes_in_csv() == BOXES


def test_boxes_are_those_of_the_upright_photo(run):
    write_net(DEPLOY + DETECTOR)
    upright = Image.fromarray(PICTURES["a.png"][::-1].transpose(1, 2, 0))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    run(f"{PREDICT} turned.png -output o.csv")
    assert list(boxes_in_csv().values()) == [BOXES["a.png"]]


def test_boxes_and_masks_are_placed_inside_a_crop(run):
    """The image is halved to 12 x 16, and its central 8 x 8 is cut into 2 x 2 cells."""
    image = np.zeros((3, 24, 32), np.uint8)
    image[2, 12:20, 8:16] = 255
    write_images(".", [image], ["one.png"])
    write_net(input_layer("data", 1, 3, 8, 8) + DETECTOR)
    run(f"{PREDICT} one.png -resize 12x16 -output o.csv")
    assert list(boxes_in_csv().values()) == [[[3, 1, 8, 12, 16, 20]]]
    shown = run(f"{PREDICT} one.png -resize 12x16 -blob colours -output o -outputFormat png").err
    assert "outside the crop get 255" in shown
    expected = np.full((24, 32), 255)
    expected[4:20, 8:24] = mask_of(image)[4:20, 8:24]
    np.testing.assert_array_equal(Image.open("o/one.png.mask.png"), expected)
    assert [row[1:3] for row in read_csv("o/_masks.csv")[1:]] == [
        ["0", "0.25"],
        ["3", "0.08333334"],
    ]


@pytest.mark.parametrize("size", [(20, 50), (70, 20), (10, 400)])
def test_the_seen_part_is_where_the_crops_pixels_come_from(size):
    """Each pixel holds its own row and column. The last image is so long that its ends are cut."""
    spec = ImageSpec(Decoding(None, False, resize_shorter=10), (2, 6, 6), crop_size=6)
    resized = spec.decoding.pixels(np.indices(size, np.float32) + 0.5)
    top, left = ((each - 6) // 2 for each in resized.shape[1:])
    rows, columns = spec.seen_part(size)
    for place in (0, 5):
        expected = [each.start + each.length * (place + 0.5) / 6 for each in (rows, columns)]
        np.testing.assert_allclose(resized[:, top + place, left + place], expected, atol=1e-3)


SOFTMAX = layer("Softmax", "colours", "shares")
ENDINGS = {
    "scores": "",
    "softmax": SOFTMAX,
    "argmax": SOFTMAX + layer("ArgMax", "shares", "best", "argmax_param { axis: 1 }"),
    "classes last": layer("Permute", "colours", "last", AXES)
    + layer("Softmax", "last", "shares", "softmax_param { axis: -1 }"),
    "moved": SOFTMAX + layer("Permute", "shares", "last", AXES),
    "moved scores": layer("Permute", "colours", "last", AXES) + layer("Sigmoid", "last", "shares"),
    "small": layer("Pooling", "colours", "cells", "pooling_param { kernel_size: 4 stride: 4 }"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_mask_has_its_images_size(run, ending):
    write_net(DEPLOY + COLOURS + ENDINGS[ending])
    run(f"{PREDICT} pics -output masks -outputFormat png -classes names.txt")
    for name, image in PICTURES.items():
        np.testing.assert_array_equal(Image.open(f"masks/{name}.mask.png"), mask_of(image))
    assert read_csv("masks/_masks.csv")[-2:] == [
        ["more/c.png", "none", "0.875", "more/c.png.mask.png"],
        ["more/c.png", "'=green", "0.125", "more/c.png.mask.png"],
    ]


def test_a_sigmoid_of_one_channel_gives_two_classes(run):
    red = layer("Slice", "colours", "others red", "slice_param { slice_point: 3 }")
    red += layer("Power", "red", "logits", "power_param { shift: -0.5 }")
    write_net(DEPLOY + COLOURS + red + layer("Sigmoid", "logits", "is_red"))
    run(f"{PREDICT} pics -output masks -outputFormat png")
    expected = mask_of(PICTURES["a.png"]) == 3
    np.testing.assert_array_equal(Image.open("masks/a.png.mask.png"), expected)
    assert "no Sigmoid layer" in run(f"{PREDICT} pics -blob logits -task segment", 1).err


def test_a_mask_of_many_classes_has_16_bits(run):
    many = layer("Power", "colours", "low", "power_param { scale: 0 }")
    many += layer("Tile", "low", "lows", "tile_param { tiles: 75 }")
    write_net(DEPLOY + COLOURS + many + layer("Concat", "lows colours", "all"))
    run(f"{PREDICT} pics -output masks -outputFormat png")
    expected = mask_of(PICTURES["a.png"]) + 300
    np.testing.assert_array_equal(Image.open("masks/a.png.mask.png"), expected)


def test_masks_stay_in_their_folder_whatever_their_ids(run):
    write_net(DEPLOY + COLOURS)
    Path("list.txt").write_text("../pics/a.png\n../pics/a.png\n../pics/b.png\n")
    Path("lists").mkdir()
    Path("list.txt").rename("lists/list.txt")
    run(f"{PREDICT} lists/list.txt -output masks -outputFormat png")
    written = sorted(str(path) for path in Path().rglob("*.mask.png"))
    assert written == [f"masks/pics/{name}.mask.png" for name in ("a.png-2", "a.png", "b.png")]


def test_masks_replace_only_earlier_masks(run):
    write_net(DEPLOY + COLOURS)
    command = f"{PREDICT} pics -outputFormat png -output"
    run(f"{command} masks")
    assert "exists already" in run(f"{command} masks", 1).err
    run(f"{command} masks -overwrite")
    Path("list.txt").write_text("masks/a.png.mask.png 0\n")
    Path("links").mkdir()
    Path("links/a.png").symlink_to("../masks/a.png.mask.png")
    for source in ("list.txt", "links"):
        again = f"{PREDICT} {source} -outputFormat png -output masks -overwrite"
        assert "png, which this job needs" in run(again, 1).err
    other_output = f"{PREDICT} list.txt -outputFormat csv -output masks -overwrite"
    assert "would replace images" in run(other_output, 1).err
    assert "lies inside the source" in run(f"{command} pics/masks", 1).err
    write_images("masks", [PICTURES["b.png"]], ["mine.png"])
    assert "would replace images" in run(f"{command} masks -overwrite", 1).err
    write_images("truth", [PICTURES["b.png"]], ["b.mask.png"])
    assert "would replace images" in run(f"{command} truth -overwrite", 1).err


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("-minScore 50", 0, "scores are most often 0 to 1"),
        ("-task segment", 1, "holds detections"),
        ("-output o -outputFormat png", 2, "png is for masks"),
        ("-classes three.txt", 1, "3 class names, but the net has 4 classes"),
        ("-blob colours -task detect", 1, "not the top of a DetectionOutput"),
        ("-blob colours -minScore 0.5", 2, "-minScore applies to a detector's boxes"),
        ("-blob colours -output o", 2, "Give -outputFormat png"),
        ("-blob scores -task segment", 1, "a mask needs images x classes x height x width"),
        ("-blob colours -mean 0,0,1e99", 1, "NaN"),
        ("-blob colours -task classify", 0, "is a map of 4 x 8 x 16"),
    ],
)
def test_flags_that_do_not_fit_the_net(run, flags, status, words):
    write_net(DEPLOY + DETECTOR)
    Path("three.txt").write_text("\n".join(NAMES[1:]))
    assert words in run(f"{PREDICT} pics {flags}", status).err
    assert not Path("o").exists()


def test_a_net_with_large_maps_gets_small_batches():
    def batch_size(side):
        write_net(input_layer("data", 1, 3, side, side) + COLOURS)
        opener = Replacement(detect_origin(Storage(), "pics"))
        job, _ = plan_prediction(PredictRequest("net.prototxt", "m"), Storage(), opener)
        return job.net_with_inputs.inputs[0].spec.batch_size

    assert [batch_size(side) for side in (8, 2048, 5000)] == [32, 4, 1]


def test_segnets_bn_in_its_training_mode_is_pointed_out(run):
    write_net(DEPLOY + COLOURS + layer("BN", "colours", "normal", "bn_param { bn_mode: LEARN }"))
    assert "compute_bn_statistics.py has folded in" in run(f"{PREDICT} pics").err


def test_a_validation_refuses_detections():
    write_project(
        body=BODY + DETECTOR.replace("stride: 4", "stride: 2"), test_iter=1, test_interval=4
    )
    assert "have no mean" in refusal(make_solver)


def test_a_label_map_names_the_classes(run):
    write_net(DEPLOY + DETECTOR)
    items = [f'item {{ name: "{at}" label: {at} display_name: "c{at}" }}' for at in (3, 1, 2)]
    Path("map.prototxt").write_text("\n".join(items))
    command = f"{PREDICT} pics -classes map.prototxt -output o.csv"
    assert "the label 1 where 0 is due" in run(command, 1).err
    Path("map.prototxt").write_text("\n".join([*items, 'item { name: "none" label: 0 }']))
    run(command)
    assert [row[1] for row in read_csv()[1:]] == ["c3", "c1", "", "c2"]


def drawn_boxes(html):
    found = re.findall(r'<rect x="(.*?)" y="(.*?)" width="(.*?)" height="(.*?)"', html)
    return [list(map(float, box)) for box in found]


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_spark_writes_boxes_that_show_df_draws(spark, run, kind):
    write_net(DEPLOY + DETECTOR)
    run(f"{PREDICT} pics -classes names.txt -output o.{kind}")
    frame = spark.read.load(Path(f"o.{kind}").absolute().as_uri(), kind).orderBy("path")
    first, second, _ = frame.collect()
    assert (first.file, first.height, first.width) == (str(Path("pics/a.png").absolute()), 40, 200)
    assert (first.classes, first.labels) == (["<red>", "blue"], [3, 1])
    assert first.scores == pytest.approx([1, 0.8])
    assert first.boxes == [box[2:] for box in BOXES["a.png"]]
    assert second.boxes == second.classes == second.scores == []

    html = show_df(frame, 1)._repr_html_()
    # The drawing is 320 x 64.
    assert drawn_boxes(html) == [[80, 0, 80, 32], [240, 32, 80, 32]]
    assert "&lt;red&gt; 1.00</text>" in html
    assert "<red>" not in html
    assert html.count("<image ") == 1
    Path("pics/a.png").unlink()
    html = show_df(frame, 1)._repr_html_()
    assert len(drawn_boxes(html)) == 2
    assert "<image " not in html
    assert "2 boxes (no image found)" in html


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_spark_writes_the_masks_of_a_dataframe(spark, run, kind):
    write_net(DEPLOY + COLOURS)
    rows = [(name, png(image)) for name, image in PICTURES.items()]
    images = spark.createDataFrame(rows, "id string, data binary").repartition(5)
    images.write.parquet(Path("rows").absolute().as_uri())
    run(f"{PREDICT} rows -classes names.txt -output o.{kind}")
    frame = spark.read.load(Path(f"o.{kind}").absolute().as_uri(), kind)
    if kind == "parquet":
        for row in frame.collect():
            np.testing.assert_array_equal(decode_mask(bytes(row.mask)), mask_of(PICTURES[row.path]))
        run(f"{PREDICT} rows -output masks -outputFormat png")
        expected = mask_of(PICTURES["a.png"])
        np.testing.assert_array_equal(Image.open("masks/a.png.mask.png"), expected)

    joined = frame.where("path = 'a.png'").join(images, frame.path == images.id)
    html = show_df(joined)._repr_html_()
    photo, colours = (
        np.array(Image.open(io.BytesIO(base64.b64decode(data))))
        for data in re.findall(r'href="data:image/png;base64,(.*?)"', html)
    )
    np.testing.assert_array_equal(photo, PICTURES["a.png"][::-1].transpose(1, 2, 0))
    (red,) = re.findall(r'color: #(\w+)">■</span>&nbsp;&lt;red&gt;', html)
    is_red = (colours == list(bytes.fromhex(red))).all(2)
    np.testing.assert_array_equal(is_red, mask_of(picture(64, 320, (1, 3, 3, 255))) == 3)


@pytest.mark.usefixtures("_on_spark")
def test_spark_takes_any_file_name_and_counts_only_what_it_writes(run):
    write_net(DEPLOY + DETECTOR)
    Path("pics/a.png").rename(os.fsdecode(b"pics/caf\xe9.png"))
    Path("pics/b.png").write_text("broken")
    shown = run(f"{PREDICT} pics -output o.parquet -onBadRecord skip").err
    assert "Wrote the boxes of 2 images" in shown
    rows = pq.read_table("o.parquet").sort_by("path").to_pylist()
    assert [(row["path"], row["labels"]) for row in rows] == [
        ("caf\\xe9.png", [3, 1]),
        ("more/c.png", [2]),
    ]


@pytest.mark.usefixtures("_on_spark")
def test_spark_gives_the_same_table(run):
    write_net(DEPLOY + DETECTOR)
    run(f"{PREDICT} pics -output o.csv -master local")
    assert boxes_in_csv() == BOXES


def detector_job(spark, batch, blobs, ending="", crop=0):
    """The records have 2, 0, 0, 0 and 1 boxes, so a batch of two can have none."""
    cells = [[(0, 1, 1, 204), (1, 3, 3, 255)], [], [], [], [(1, 0, 2, 255)]]
    write_datums("db", [raw_datum(picture(8, 16, *each)) for each in cells])
    data = data_layer(batch=batch, transform=f"scale: {1 / 255} crop_size: {crop}")
    write_project(data, DETECTOR + ending)
    write_net(data + DETECTOR + ending)
    conf = Config(spark, protoFile="solver.prototxt", modelPath="m", features=blobs, label="")
    return DataSource(spark).getSource(conf, False)


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_features_have_each_records_own_detections(spark, batch):
    frame = CaffeOnSpark(spark).features(detector_job(spark, batch, ["found", "scores"]))
    found = [row.found for row in sorted(frame.collect())]
    assert found[0] == pytest.approx([0, 1, 0.8, 0.25, 0, 0.5, 0.5, 0, 3, 1, 0.75, 0.5, 1, 1])
    assert found[1:] == [[], [], [], pytest.approx([0, 2, 1, 0, 0.5, 0.25, 1])]
    html = show_df(frame.orderBy("SampleID"), 1)._repr_html_()
    assert drawn_boxes(html) == [[80, 0, 80, 160], [240, 160, 80, 160]]


def test_detections_in_a_crop_are_not_drawn_over_the_whole_image(spark):
    frame = CaffeOnSpark(spark).features(detector_job(spark, 2, ["found"], crop=8))
    assert "<svg" not in show_df(frame)._repr_html_()


def test_show_df_draws_the_best_of_many_boxes(spark):
    boxes = [[float(left), 0.0, left + 1.0, 1.0] for left in range(32)]
    row = (boxes, [left / 32 for left in range(32)], 1, 32)
    schema = "boxes array<array<float>>, scores array<float>, height int, width int"
    html = show_df(spark.createDataFrame([row], schema))._repr_html_()
    assert [box[0] for box in drawn_boxes(html)] == list(range(120, 320, 10))
    assert "the best 20 of 32 boxes" in html


def test_show_df_shows_a_file_that_is_held_as_signed_bytes(spark):
    numbers = np.frombuffer(png(PICTURES["a.png"]), np.int8).tolist()
    frame = spark.createDataFrame([((numbers,),)], "data struct<image: array<long>>")
    assert "<img " in show_df(frame)._repr_html_()


def test_detections_are_never_mixed_or_averaged(spark):
    driver = CaffeOnSpark(spark)
    source = detector_job(spark, 2, ["flat"], layer("Flatten", "found", "flat"))
    assert "cannot be told apart by record" in refusal(driver.features, source)
    Path("net.prototxt").write_text(data_layer() + DETECTOR)
    assert "have no mean" in refusal(driver.test, source)
    Path("net.prototxt").write_text(DEPLOY + DETECTOR)
    images = spark.createDataFrame([(png(PICTURES["b.png"]),)], "image binary")

    def featurize():
        return ImageFeaturizer(model="net.prototxt", weights="m", layer="found").transform(images)

    assert "holds detections" in refusal(featurize)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("boxes array<string>", ["a", "b"]),
        ("boxes array<array<int>>", [[1, 2], [3, 4, 5]]),
        ("boxes array<array<int>>", [[1, 2], [3, 4]]),
        ("boxes array<array<float>>", [[1.0, 2.0, None, 4.0]]),
        ("boxes int", 3),
        ("mask array<int>", [1, 0]),
        ("mask binary", b"no image"),
        ("mask binary", png(PICTURES["b.png"])),
    ],
)
def test_show_df_leaves_other_columns_of_those_names_alone(spark, column, value):
    schema = f"{column}, height int, width int, labels array<int>"
    html = show_df(spark.createDataFrame([(value, 8, 16, [1])], schema))._repr_html_()
    assert "<svg" not in html
