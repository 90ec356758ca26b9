"""Training never replaces what it reads."""

import os
from pathlib import Path

import pytest

from tests.models.caffe.inputs.test_sources import IMAGES, hdf5_layer, listed, write_list
from tests.support import (
    BODY,
    data_layer,
    make_solver,
    png,
    refusal,
    write_blob,
    write_project,
)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def train(**settings):
    make_solver(**settings).solve()


def assert_refused_and_unchanged(expected="would replace", **settings):
    before = contents()
    assert expected in refusal(train, **settings)
    assert contents() == before


@pytest.mark.parametrize(
    "model",
    [
        "start",
        "file:start",
        "link",
        "folder_link/start",
        "deep_link/../start",
        "solver.prototxt",
        "net.prototxt",
        "deploy.prototxt",
        "mean",
        "db/data.mdb",
    ],
)
def test_the_model_replaces_no_input(model):
    write_blob("mean", IMAGES[:1])
    write_project(data_layer(transform='mean_file: "mean" scale: 0.01'))
    train(modelPath="start")
    Path("deploy.prototxt").write_text(BODY)
    Path("a/b").mkdir(parents=True)
    os.symlink("start", "link")
    os.symlink(".", "folder_link")
    os.symlink("a/b", "deep_link")
    assert_refused_and_unchanged(modelPath=model, snapshotModelFile="start")


def test_listed_files_are_inputs_whatever_their_names():
    write_list()
    Path("photos/scan").write_bytes(png(IMAGES[0]))
    write_project(listed())
    assert_refused_and_unchanged(modelPath="photos/list.txt")
    assert_refused_and_unchanged("would replace images", modelPath="photos/scan")
    train(modelPath="photos/model")
    train(modelPath="photos/model")


def test_an_hdf5_output_layer_replaces_no_input():
    output = """layer { name: "out" type: "HDF5Output" bottom: "ip" bottom: "label"
      hdf5_output_param { file_name: "b c.h5" } }"""
    write_project(hdf5_layer(), BODY + output)
    assert_refused_and_unchanged("would replace b c.h5")


def test_the_classes_beside_a_model_may_be_given_as_its_classes():
    write_project()
    Path("m.classes.txt").write_text("a\nb\nc\n")
    train(modelPath="m", classes="m.classes.txt")
    assert Path("m.classes.txt").read_text() == "a\nb\nc\n"


def test_no_snapshot_replaces_or_prunes_the_starting_weights():
    write_project(snapshot=4)
    train()
    start = "snap_iter_4.caffemodel"
    weights = Path(start).read_bytes()
    assert_refused_and_unchanged("another snapshot_prefix", snapshotModelFile=start)
    assert "another snapshot_prefix" in refusal(make_solver(snapshotModelFile=start).step, 4)
    write_project(snapshot=3)
    train(snapshotModelFile=start, keepSnapshots=1, recoveryInterval=1e-9)
    assert Path(start).read_bytes() == weights
    assert not Path("snap_iter_6.caffemodel").exists()
    write_project(snapshot=3, max_iter=14)
    train(snapshotModelFile=start, snapshotStateFile="latest", keepSnapshots=1)
    assert Path(start).read_bytes() == weights
    assert Path("snap_iter_14.caffemodel").exists()


def test_a_run_resumes_although_its_weights_name_a_snapshot_of_its_own():
    write_project(snapshot=4)
    train()
    write_project(snapshot=4, max_iter=12)
    train(snapshotModelFile="snap_iter_8.caffemodel", snapshotStateFile="snap_iter_8.solverstate")
    write_project(snapshot=4, max_iter=16)
    train(snapshotModelFile="snap_iter_8.caffemodel", snapshotStateFile="latest")
    assert Path("snap_iter_16.caffemodel").exists()
