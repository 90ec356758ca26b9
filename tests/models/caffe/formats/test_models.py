from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.blobs import blob_to_array
from sparkdl.models.caffe.formats.models import SavedLayer, parse_model, serialize_model
from sparkdl.models.caffe.formats.states import State, parse_state, serialize_state
from tests.support import FIXTURES, input_layer, make_net, refusal

BLOBS = [np.arange(600, dtype=np.float32).reshape(2, 300), np.array(1.5, np.float32)]
STATE = State(
    7, "m\u00e9.caffemodel", BLOBS, 2, pb.ResumeState(version=1, seed=5, records_read=[28])
)
in_each_format = pytest.mark.parametrize("as_hdf5", [False, True])


def model(as_hdf5):
    layers = [SavedLayer(pb.LayerParameter(name=name), BLOBS) for name in ("a/1x1", "a/b")]
    return serialize_model("n", [*layers, SavedLayer(pb.LayerParameter(name="relu"), [])], as_hdf5)


def assert_is_the_state(state):
    assert replace(state, history=()) == replace(STATE, history=())
    np.testing.assert_equal(list(state.history), BLOBS)


@in_each_format
def test_model_round_trip(as_hdf5):
    expected = {name: dict(enumerate(BLOBS)) for name in ("a/1x1", "a/b")}
    np.testing.assert_equal(parse_model(model(as_hdf5), "m").layers, expected)


@in_each_format
def test_state_round_trip(as_hdf5):
    assert_is_the_state(parse_state(serialize_state(STATE, as_hdf5), "s"))


@pytest.mark.parametrize("name", ["version_1.solverstate", "version_1.solverstate.h5"])
def test_saved_states_of_version_1_still_open(name):
    assert_is_the_state(parse_state((FIXTURES / name).read_bytes(), name))


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_saved_states_with_checksums_still_open_and_know_their_models(suffix):
    state = parse_state((FIXTURES / f"version_1_checksums.solverstate{suffix}").read_bytes(), "s")
    saved_model = (FIXTURES / f"version_1.caffemodel{suffix}").read_bytes()
    assert state.fits(saved_model)
    assert not state.fits(saved_model[:-1])
    state.resume.ClearField("model_sha256")
    assert_is_the_state(state)


def test_the_saved_state_of_a_streamed_run_still_opens():
    state = parse_state((FIXTURES / "version_2.solverstate").read_bytes(), "s")
    assert state.resume == pb.ResumeState(
        version=2, seed=5, records_read=[28], stream_order=b"ab12"
    )


@in_each_format
def test_no_damage_to_a_state_goes_unnoticed(as_hdf5):
    data = serialize_state(STATE, as_hdf5, b"model")
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ (1 << at % 8)]) + data[at + 1 :]
        refusal(parse_state, flipped, "s")
    for at in range(0, len(data), 37 if as_hdf5 else 1):
        refusal(parse_state, data[:at], "s")
        zeroed = data[:at] + bytes(len(data[at : at + 512])) + data[at + 512 :]
        if zeroed != data:
            refusal(parse_state, zeroed, "s")


@in_each_format
def test_a_state_from_a_later_release_is_refused(as_hdf5):
    later = serialize_state(replace(STATE, resume=pb.ResumeState(version=3)), as_hdf5)
    assert "Upgrade sparkdl" in refusal(parse_state, later, "s")


@in_each_format
def test_wrong_and_damaged_files_are_called_what_they_are(as_hdf5):
    state = serialize_state(STATE, as_hdf5)
    assert "is a solver state, not a model" in refusal(parse_model, state, "m")
    assert "give it as -weights" in refusal(parse_state, model(as_hdf5), "s")
    assert "truncated" in refusal(parse_model, model(as_hdf5)[:3000], "m")
    assert "truncated" in refusal(parse_state, state[:2000], "s")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "a Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>", "an HTML page"),
        (b'name: "LeNet"\nlayer {}', "a text file"),
        (b"", "empty"),
    ],
)
def test_other_files_saved_as_a_model(data, message):
    assert f"m is {message}" in refusal(parse_model, data, "m")


def dense_net(weights, names=("ip",)):
    layers = [
        f'layer {{ name: "{name}" type: "InnerProduct" bottom: "x" top: "y{index}" '
        "inner_product_param { num_output: 1 } }"
        for index, name in enumerate(names)
    ]
    net = make_net(input_layer("x", 1, 2) + "".join(layers), weights=weights)
    return [top.item() for top in net({"x": [[1, 2]]}).values()]


def dense_model(name="ip"):
    blobs = [np.float32([[3, 4]]), np.float32([5])]
    return serialize_model("n", [SavedLayer(pb.LayerParameter(name=name), blobs)], as_hdf5=False)


def test_a_damaged_layer_fails_only_a_net_that_has_it():
    proto = pb.NetParameter.FromString(dense_model())
    proto.layer.add(name="other").blobs.add().shape.dim.append(3)
    Path("m").write_bytes(proto.SerializeToString())
    assert dense_net("m") == [16]
    assert 'm, layer "other": a blob of 3 holds 0' in refusal(dense_net, "m", ["ip", "other"])


def test_a_name_that_is_not_utf8_finds_its_layer():
    Path("m").write_bytes(dense_model("cafe").replace(b"cafe", b"caf\xe9"))
    assert dense_net("m", [r"caf\351"]) == [16]


def test_hdf5_models_of_other_writers():
    with h5py.File("m.h5", "w", userblock_size=512) as file:
        file["data/ip/0"] = [[3.0, 4.0]]
        file["data/ip/1"] = [5]
        file["data/hard"] = file["data/ip"]
        file["data/soft"] = h5py.SoftLink("/data/ip")
        file["data/notes/circle"] = h5py.SoftLink("/data")
        file["data/notes/author"] = "me"
        file["history"] = [0.5]
    assert dense_net("m.h5", ["ip", "hard", "soft"]) == [16, 16, 16]


def test_an_hdf5_dataset_that_was_never_written_is_zeros_if_it_is_small(capsys):
    with h5py.File("m.h5", "w") as file:
        file["data/ip/0"] = [[3.0, 4.0]]
        file.create_dataset("data/ip/1", (1,), "f4")
    assert dense_net("m.h5") == [11]
    assert "/data/ip/1 was never written" in capsys.readouterr().err
    with h5py.File("m.h5", "a") as file:
        file.create_dataset("data/huge/0", (2**30,), "f4")
    assert "holds no values" in refusal(dense_net, "m.h5")


def test_old_and_double_precision_blobs():
    blob = pb.BlobProto(num=1, channels=1, height=1, width=2, double_data=[0.5, -2])
    np.testing.assert_array_equal(blob_to_array(blob), np.float32([[[[0.5, -2]]]]), strict=True)
    blob.width = 3
    assert "holds 2 values" in refusal(blob_to_array, blob)
