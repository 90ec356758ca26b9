"""Odd data layers and records that Caffe 1.0 reads. The expected values are the ones it gave."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from tests.models.caffe.inputs.test_batches import open_input, read
from tests.support import (
    data_layer,
    encoded_datum,
    make_solver,
    raw_datum,
    refusal,
    write_blob,
    write_datums,
    write_images,
    write_project,
)

IMAGE = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
BOTH = "force_color: true force_gray: true"
HDF5_LAYER = """layer { name: "data" type: "HDF5Data" top: "x"
  hdf5_data_param { source: "list.txt" batch_size: 2 } }"""


def first_image(layer):
    return read(layer)[0][0].tolist()


def with_option(option):
    return data_layer(transform="").replace("backend", f"{option} backend")


@pytest.mark.parametrize(
    ("layer", "warning"),
    [
        (data_layer(transform=BOTH), "force_gray has no effect on raw pixels"),
        (data_layer(transform="force_gray: true"), "force_gray has no effect on raw pixels"),
        (with_option("scale: 2"), "scale has no effect in data_param"),
        (with_option('mean_file: "absent" crop_size: 9'), "crop_size has no effect in data_param"),
        (
            data_layer(transform="", extra="image_data_param { new_height: 1 }"),
            "does not read image_data_param",
        ),
    ],
)
def test_settings_that_caffe_passes_over(layer, warning, capsys):
    write_datums("db", [raw_datum(IMAGE)])
    assert first_image(layer) == IMAGE.tolist()
    assert warning in capsys.readouterr().err


def test_another_layers_block_does_not_change_the_order():
    write_datums("db", [raw_datum(IMAGE)])
    block = "image_data_param { shuffle: false rand_skip: 5 }"
    spec = open_input(data_layer(extra=block)).spec
    assert (spec.shuffle, spec.rand_skip) == (None, 0)


def test_encoded_records_cannot_be_both_colour_and_grey():
    write_datums("db", [encoded_datum(IMAGE)])
    assert "both force_color and force_gray" in refusal(read, data_layer(transform=BOTH))


@pytest.mark.parametrize(
    ("is_color", "transform", "expected"),
    [("true", BOTH, IMAGE), ("true", "force_gray: true", IMAGE), ("false", BOTH, IMAGE[1:2])],
)
def test_image_data_follows_is_color_alone(is_color, transform, expected, capsys):
    write_images(".", [IMAGE], ["a.png"])
    Path("list.txt").write_text("a.png 0")
    layer = f"""layer {{ name: "data" type: "ImageData" top: "data" top: "label"
      image_data_param {{ source: "list.txt" is_color: {is_color} }}
      transform_param {{ {transform} }} }}"""
    assert first_image(layer) == expected.tolist()
    assert "Set is_color" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("image", "mean", "expected"),
    [
        (IMAGE, [np.ones_like(IMAGE), IMAGE], list(range(-1, 11))),
        (IMAGE[:, :, :1], np.ones((1, 3, 2)), [-1, 1, 3, 5, 7, 9]),
        (IMAGE[:, :1, :1], [[1, 2, 3]], [-1, 2, 5]),
        (IMAGE[:1, :1, :1], [7], [-7]),
    ],
)
def test_means_of_odd_shapes(image, mean, expected):
    write_datums("db", [raw_datum(image)])
    write_blob("mean", np.float32(mean))
    assert np.ravel(first_image(data_layer(transform='mean_file: "mean"'))).tolist() == expected


def test_a_datum_with_more_values_than_it_declares(capsys):
    write_datums("db", [pb.Datum(channels=1, height=2, width=2, data=IMAGE.tobytes())])
    assert first_image(data_layer(transform="")) == [[[0, 1], [2, 3]]]
    assert "declares 1 x 2 x 2 but holds more values" in capsys.readouterr().err


@pytest.mark.parametrize("label", [None, 0, 256])
def test_a_datum_padded_with_zeros(label):
    datum = pb.Datum(channels=2, height=1, width=1, float_data=[1, 0], label=label)
    write_datums("db", [datum.SerializeToString() + bytes(9)])
    data, labels = read()
    assert data.ravel().tolist() == [1, 0]
    assert labels.tolist() == [label or 0]


@pytest.mark.parametrize("transform", ["", "mirror: true"])
def test_batches_of_one_image_may_differ_in_size(transform):
    write_datums("db", [raw_datum(IMAGE), raw_datum(IMAGE[:, :1, :1])])
    body = """layer { name: "s" type: "Scale" bottom: "data" top: "s" loss_weight: 1 }"""
    layer = data_layer(batch=1, transform=transform)
    write_project(layer, body, base_lr=0.1, momentum=None, weight_decay=None)
    solver = make_solver(shuffle=False)
    solver.step(2)
    assert solver.net.params["s"][0].tolist() == pytest.approx([0.4, -1.6, -3.6])


def write_rows(name, rows):
    with h5py.File(name, "w") as file:
        file["x"] = np.float32(rows)


@pytest.mark.parametrize(
    ("first", "text"), [("a", "a b"), ("a", "a\tb\n"), ("#a", "#a\nb"), ("c\\a", "c\\a\nb")]
)
def test_each_word_of_an_hdf5_list_is_a_path(first, text):
    write_rows(first, [[1, 2]])
    write_rows("b", [[3, 4]])
    Path("list.txt").write_text(f"# a comment\n{text}")
    assert read(HDF5_LAYER)[0].tolist() == [[1, 2], [3, 4]]


def test_hdf5_rows_take_the_shape_of_the_first_file(capsys):
    write_rows("a", [[1, 2]])
    write_rows("b", [[[3], [4]]])
    Path("list.txt").write_text("a\nb")
    assert read(HDF5_LAYER)[0].tolist() == [[1, 2], [3, 4]]
    assert "is 1 x 2 x 1, and is read as 1 x 2" in capsys.readouterr().err
    write_rows("b", [[3, 4, 5]])
    assert "is 1 x 3, but should be 1 x 2" in refusal(read, HDF5_LAYER)
