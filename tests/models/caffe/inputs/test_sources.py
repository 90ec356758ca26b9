"""The sources that need no Spark."""

import os
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from sparkdl import Config
from sparkdl.models.caffe.inference import Predictor
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.planning import plan_inference
from tests.models.caffe.inputs.test_batches import open_input, read
from tests.support import (
    BODY,
    assert_same_weights,
    data_layer,
    images_and_labels,
    make_solver,
    memory_layer,
    refusal,
    write_images,
    write_lmdb,
    write_project,
)

IMAGES, LABELS = images_and_labels(29)
NAMES = [f"{index:02d} é.JPG" for index in range(29)]
ANIMALS = ["cat", "dog", "emu"]
SCALE = "scale: 0.01 mean_value: 100"
READER = """import numpy as np
from tests.support import images_and_labels, png

class Reader:
    def __init__(self, source):
        self.images, self.labels = images_and_labels(int(source))
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, index):
        image = self.images[index]
        return png(image) if index % 2 else np.moveaxis(image, 0, 2), self.labels[index]
"""


def listed(options="", transform=SCALE):
    return f"""layer {{ name: "data" type: "ImageData" top: "data" top: "label"
      image_data_param {{ source: "photos/list.txt" batch_size: 4 {options} }}
      transform_param {{ {transform} }} }}"""


def write_list(labels=LABELS):
    write_images("photos", IMAGES, NAMES)
    Path("photos/list.txt").write_text("".join(map("{} {}\n".format, NAMES, labels)))


def write_folders(root="photos", indices=range(29)):
    names = [f"{ANIMALS[LABELS[index]]}/{NAMES[index]}" for index in indices]
    write_images(root, IMAGES[list(indices)], names)


def hdf5_layer():
    for name, rows in (("a.h5", slice(20)), ("b c.h5", slice(20, None))):
        with h5py.File(name, "w") as file:
            file["data"], file["label"] = (IMAGES[rows] - 100.0) * 0.01, LABELS[rows]
    Path("files.txt").write_bytes(b"a.h5\r\n\r\nb c.h5 \r\n")
    return """layer { name: "data" type: "HDF5Data" top: "data" top: "label"
      hdf5_data_param { source: "files.txt" batch_size: 4 } }"""


def predictor(blobs=None, **settings):
    conf = Config(protoFile="solver.prototxt", modelPath="m", **settings)
    return Predictor(plan_inference(Inputs(conf), False, blobs), torch.device("cpu"))


@pytest.mark.parametrize("kind", ["ImageData", "names", "imageRoot", "HDF5Data", "custom"])
def test_each_source_trains_as_an_lmdb_does(kind):
    write_project()
    (expected := make_solver(shuffle=False)).solve()
    write_list([ANIMALS[label] for label in LABELS] if kind == "names" else LABELS)
    Path("mine.py").write_text(READER)
    layers = {
        "imageRoot": data_layer("absent"),
        "HDF5Data": hdf5_layer(),
        "custom": memory_layer("29", transform=SCALE, reader="mine.Reader"),
    }
    write_project(layers.get(kind, listed()))
    settings = (
        {"imageRoot": "photos", "labelFile": "photos/list.txt"} if kind == "imageRoot" else {}
    )
    make_solver(shuffle=False, modelPath="m", **settings).solve()
    assert_same_weights("m", expected.net, 1e-5)
    assert Path("m.classes.txt").exists() == (kind == "names")
    labels = np.concatenate(
        [each.blobs[0] for each in predictor(["label"], **settings).features(range(29))]
    )
    assert labels.ravel().tolist() == LABELS.tolist()


def test_the_layers_own_shuffle_and_rand_skip():
    write_list()
    found = []
    for options, shuffle in (
        ("shuffle: false", None),
        ("", False),
        ("", None),
        ("rand_skip: 20", False),
    ):
        write_project(listed(options))
        (solver := make_solver(shuffle=shuffle)).step()
        found.append(solver.net.params["ip"][0].abs().sum().item())
    assert found[0] == found[1]
    assert len(set(found)) == 3


def test_subfolders_are_classes_and_litter_is_passed_over():
    write_folders()
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._00.jpg", "README", "dog/notes.txt"):
        Path("photos", name).write_text("x")
    os.symlink("..", "photos/cat/loop")
    assert open_input(data_layer(), imageRoot="photos").dataset.classes == ("cat", "dog", "emu")
    assert read(imageRoot="photos")[1].tolist() == sorted(LABELS)


def test_a_test_folder_that_lacks_a_class_keeps_the_models_numbers():
    write_folders("photos/train")
    write_folders("photos/val", np.flatnonzero(LABELS == 2))
    write_project(records=0, max_iter=40, base_lr=0.02, test_iter=2, test_interval=40)
    (solver := make_solver(imageRoot="photos", modelPath="m")).solve()
    assert solver.history[-1]["validation"]["accuracy"] == [1]
    assert Path("m.classes.txt").read_text() == "cat\ndog\nemu\n"
    test = predictor(imageRoot="photos/val")
    assert test.score(range(test.count))["accuracy"].values() == [1]
    Path("photos/val/emu").rename("photos/val/emus")
    assert 'Did you mean "emu"?' in refusal(predictor(imageRoot="photos/val").score, range(1))


def test_images_without_labels_give_features_but_do_not_train():
    write_images("photos", IMAGES, NAMES)
    write_project()
    make_solver(modelPath="m").solve()
    assert next(predictor(["ip"], imageRoot="photos").features(range(29))).ids == NAMES[:4]
    assert "photos has no labels" in refusal(make_solver, imageRoot="photos")


def test_grey_among_colour_mixed_sizes_and_accents_from_macos():
    write_images("photos", [IMAGES[0, :1], IMAGES[1, :, :5]], ["é.png", "b.png"])
    Path("photos/list.txt").write_text(unicodedata.normalize("NFD", "é.png 0\nb.png 1"))
    message = refusal(read, listed())
    assert 'record "b.png": it is 3 x 5 x 8' in message
    assert "-resize" in message
    data, _ = read(listed(transform=""), resize=True)
    np.testing.assert_array_equal(data[0], IMAGES[0, [0, 0, 0]])
    assert read(listed("new_height: 3 new_width: 4 is_color: false"))[0].shape == (2, 1, 3, 4)


def test_bad_records_fail_the_job_or_are_skipped(capsys):
    write_list([*LABELS[:-1], 7])
    bad = [*range(5), 28]
    Path("photos", NAMES[0]).unlink()
    for name in NAMES[1:5]:
        Path("photos", name).write_text("not an image")
    write_project(listed("shuffle: false"), max_iter=16)
    message = refusal(make_solver)
    assert f'record "{NAMES[0]}": its file' in message
    assert "-onBadRecord skip" in message
    (solver := make_solver(onBadRecord="skip", modelPath="m")).solve()
    assert sorted(solver.skippedRecords) == [f'photos/list.txt, record "{NAMES[at]}"' for at in bad]
    assert "skipped 6 bad records" in capsys.readouterr().err
    found = predictor(["ip", "loss"], onBadRecord="skip").features(range(29))
    assert [name for each in found for name in each.ids] == NAMES[5:28]


def test_a_source_with_only_bad_records_ends():
    write_list([9] * 29)
    write_project(listed())
    assert "every record is bad" in refusal(make_solver(onBadRecord="skip").step)


def test_a_net_of_fixed_batch_scores_each_record_once():
    write_lmdb("db", 5)
    write_project()
    make_solver(modelPath="m").solve()
    expected = predictor().score(range(5))["loss"].values()
    fixed = """layer { name: "r" type: "Reshape" bottom: "pool" top: "rows"
      reshape_param { shape { dim: [4, 36] } } }
    layer { name: "ip" type: "InnerProduct" bottom: "rows" """
    write_project(
        body=BODY.replace('layer { name: "ip" type: "InnerProduct" bottom: "pool"', fixed)
    )
    assert predictor().score(range(5))["loss"].values() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (listed().replace("ImageData", "WindowData"), "list them for an ImageData layer"),
        (listed("new_height: 3"), "both new_height and new_width"),
        (listed('root_folder: "."'), "are not in"),
        (memory_layer(reader="mine.Raeder"), 'Did you mean "Reader"?'),
        (memory_layer("x", reader="mine.Reader"), "mine.Reader raised ValueError"),
        (memory_layer(reader="com.example.Reader"), "is a Python class"),
    ],
)
def test_mistakes_in_a_source(layer, expected):
    write_list()
    Path("mine.py").write_text(READER)
    assert expected in refusal(open_input, layer)


def test_mistakes_in_hdf5_files():
    layer = hdf5_layer()
    assert 'Did you mean "label"?' in refusal(open_input, layer.replace('"label"', '"labels"'))
    with h5py.File("a.h5", "a") as file:
        del file["label"]
        file["label"] = [1]
    assert '"label" in a.h5 is 1, but should be 20' in refusal(open_input, layer)
    Path("a.h5").write_text("junk")
    assert "cannot read a.h5 as HDF5" in refusal(open_input, layer)


def test_a_source_that_numbers_its_classes_otherwise_is_matched_by_name():
    _, labels = write_lmdb("db", 5)
    Path("db/_classes.txt").write_text("dog\nemu\ncat")
    Path("names").write_text('"cat",\ndog,\nemu,')
    assert read(classes="names")[1].tolist() == ((labels + 1) % 3).tolist()
    Path("names").write_text("cat\ndog")
    assert "classes that the model does not: emu" in refusal(read, classes="names")
