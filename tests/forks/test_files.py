"""The forks' models and prototxt files: what loads, and what is said of the rest."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from google.protobuf.message import DecodeError

from sparkdl import Net, register_layer, user_code
from sparkdl.cli.main import main
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats import forks
from sparkdl.models.caffe.formats.blobs import array_to_blob
from sparkdl.models.caffe.formats.definitions import parse_net, parse_solver
from sparkdl.models.caffe.layers.base import LAYER_TYPES
from sparkdl.models.caffe.netspec import namespaces
from sparkdl.models.caffe.training.snapshots import model_bytes
from tests.forks.cases import CASES, MAPS, detections, layer, one, priors
from tests.support import (
    BODY,
    assert_same_weights,
    data_layer,
    input_layer,
    make_net,
    make_solver,
    refusal,
    weights_of,
    write_project,
)


def field(number, payload):
    """A length-delimited field, as protobuf writes a message or a string."""

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(payload)) + payload


def stored_layer(name, *arrays):
    proto = pb.LayerParameter(name=name)
    for array in arrays:
        array_to_blob(proto.blobs.add(), np.float32(array))
    return proto


def load(case, model):
    Path("model").write_bytes(model)
    return make_net(case.prototxt(), weights="model")


#: As a message, this text would begin a field of a wire type that does not exist.
TEXT = b"word.txt"


@pytest.mark.parametrize(
    "foreign",
    [
        field(147, TEXT),
        # Here, field 1 of number 143 is a shape.
        field(143, field(1, TEXT)),
        field(106, field(7, TEXT)),
        field(20000, TEXT),
        field(20009, field(1, TEXT)),
    ],
)
def test_a_model_loads_whatever_its_fork_means_by_other_numbers(foreign):
    saved = stored_layer("y", np.arange(6)).SerializeToString()
    model = field(100, saved + foreign) + field(8, TEXT)
    with pytest.raises(DecodeError):
        pb.NetParameter.FromString(field(100, saved + foreign))
    assert load(CASES["normalize_places"], model).params["y"][0].tolist() == list(range(6))


def test_an_old_style_model_of_a_fork_loads():
    old = pb.V1LayerParameter(name="y", blobs=stored_layer("y", np.arange(6)).blobs)
    model = field(2, old.SerializeToString() + field(41, TEXT))
    assert load(CASES["normalize_places"], model).params["y"][0].tolist() == list(range(6))


def test_the_numbers_in_files_that_sparkdl_has_written_keep_their_meaning():
    numbers = {each.name: each.number for each in pb.LayerParameter.DESCRIPTOR.fields}
    released = {"swish_param": 147, "clip_param": 148, "source_class": 10001, "torch_param": 20000}
    assert numbers.items() >= released.items()
    others = [number for number in numbers.values() if 148 < number <= 20000]
    assert others == [10001, 10010, 20000]


@pytest.mark.parametrize(
    ("kind", "dtype"), [("FLOAT16", "<f2"), ("FLOAT", "<f4"), ("DOUBLE", "<f8")]
)
def test_raw_weights_load(kind, dtype):
    values = [0.5, -2, 3, 1024, 0, 0.125]
    raw = np.array(values, dtype).tobytes()
    saved = pb.LayerParameter(name="y")
    blob = saved.blobs.add(shape=pb.BlobShape(dim=[6]), raw_data_type=kind, raw_data=raw)
    case = CASES["normalize_places"]
    assert load(case, field(100, saved.SerializeToString())).params["y"][0].tolist() == values
    blob.raw_data = raw[:-1]
    assert "holds 5 values" in refusal(load, case, field(100, saved.SerializeToString()))


@pytest.mark.parametrize("shape", [(1, 6), (6,), (1, 6, 1, 1)])
def test_bn_takes_its_vectors_in_any_shape(shape):
    vectors = np.arange(24).reshape(4, *shape)
    net = load(CASES["bn_test"], field(100, stored_layer("bn", *vectors).SerializeToString()))
    assert torch.cat(net.params["bn"]).flatten().tolist() == list(range(24))


def test_bn_refuses_other_weights():
    square = stored_layer("bn", *np.ones((4, 2, 3))).SerializeToString()
    assert "are 2 x 3, but" in refusal(load, CASES["bn_test"], field(100, square))
    segnets = model_bytes(CASES["segnet_bn"].net(), as_hdf5=False)
    assert "has 2 tensors for it, but this layer has 4. Check its bn_param" in refusal(
        load, CASES["bn_test"], segnets
    )


@pytest.mark.parametrize("as_hdf5", [False, True])
@pytest.mark.parametrize("name", ["ssd", "bn_test", "segnet_bn", "depthwise_doubled"])
def test_saved_weights_load_again(name, as_hdf5):
    net = CASES[name].net()
    assert_same_weights(load(CASES[name], model_bytes(net, as_hdf5)), net)


def test_a_net_of_fork_layers_learns_and_resumes():
    bn = "bn_param { slope_filler { value: 1 } momentum: 0.5 }"
    depthwise = 'convolution_param { kernel_size: 1 weight_filler { type: "xavier" } }'
    layers = layer("BN", "pool", "pool", bn, name="bn")
    layers += layer("ShuffleChannel", "pool", "pool", "shuffle_channel_param { group: 2 }", "mix")
    layers += layer("ConvolutionDepthwise", "pool", "pool", depthwise, "depthwise")
    layers += layer("Interp", "pool", "pool", "interp_param { zoom_factor: 2 }", "interp")
    head = 'layer { name: "ip"'
    body = BODY.replace(head, layers + head)
    write_project(data_layer(batch=16), body, base_lr=0.01, max_iter=40, snapshot=20, display=1)
    solver = make_solver()
    solver.solve()
    losses = [row["loss"] for row in solver.history if row["loss"] is not None]
    assert np.mean(losses[-10:]) < np.mean(losses[:5]) / 2
    assert weights_of(solver.net)["bn", 2].all()
    resumed = make_solver(snapshotStateFile="snap_iter_20.solverstate")
    assert resumed.iter == 20
    resumed.solve()
    assert_same_weights(resumed.net, solver.net)


def export(case, *flags):
    Path("net.prototxt").write_text(case.prototxt())
    Path("model").write_bytes(model_bytes(case.net(), as_hdf5=False))
    return main(["export", "-net", "net.prototxt", "-model", "model", "-output", "n.onnx", *flags])


def test_a_detector_is_exported_up_to_its_last_layer(capsys):
    case = CASES["ssd"]
    assert export(case) == 1
    assert '"found": this layer cannot be exported' in capsys.readouterr().err
    blobs = ["offsets", "shares_flat", "priors"]
    assert export(case, "-blobs", ",".join(blobs)) == 0
    three_images = {"data": case.arrays()["data"][[1, 0, 1]]}
    found = onnxruntime.InferenceSession("n.onnx").run(blobs, three_images)
    for ours, exported in zip(case.net()(three_images, blobs).values(), found, strict=True):
        np.testing.assert_allclose(exported, ours.detach(), atol=1e-5)


def test_a_layer_that_the_user_registers_takes_the_place_of_a_forks(monkeypatch):
    monkeypatch.setattr(user_code, "REGISTERED", {})
    options = "python_param { param_str: '{\"scale_factor\": 3}' }"
    text = input_layer("x", *MAPS) + layer("Upsample", "x", "y", options)
    assert "which is not registered" in refusal(make_net, text)
    register_layer("Upsample", torch.nn.Upsample)
    assert make_net(text)({"x": torch.ones(MAPS)})["y"].shape == (2, 6, 15, 21)


@pytest.mark.parametrize(
    ("text", "fork"),
    [
        ("layer { multibox_loss_param {} }", "weiliu89/caffe"),
        ("layer { transform_param { resize_param {} } }", "weiliu89/caffe"),
        ("layer { dropout_param { scale_train: false } }", "rbgirshick/caffe-fast-rcnn"),
        ("layer { loss_param { normalization: PRE_FIXED } }", "daijifeng001/caffe-rfcn"),
        ("layer { center_loss_param {} }", "ydwen/caffe-face"),
        ("layers { type: CONVOLUTION3D }", "C3D"),
        (layer("Interp", "x z", "y"), "later forks"),
        ('layer { type: "ReLU6" }', "chuanqi305/ssd"),
        (layer("Upsample", "x", "y"), "MobileNet-YOLO"),
    ],
)
def test_what_is_lacking_is_named_with_its_fork(text, fork):
    message = refusal(make_net, text)
    assert fork in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    "build",
    [
        lambda L, P: L.MultiBoxLoss(multibox_loss_param={}).to_proto(),
        lambda L, P: L.AnnotatedData(batch_size=1).to_proto(),
        lambda L, P: L.Data(transform_param={"resize_param": {}}).to_proto(),
        lambda L, P: P.Resize.WARP,
    ],
)
def test_netspec_names_the_fork_too(build):
    assert "weiliu89/caffe" in refusal(build, namespaces.layers, namespaces.params)


def test_a_solvers_field_is_named_with_its_fork():
    assert "weiliu89/caffe" in refusal(parse_solver, b'eval_type: "detection"', "solver.prototxt")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("layer { polling_param {} }", "pooling_param"),
        ("layer { convolution_params {} }", "convolution_param"),
        ("layer { innerproduct_param {} }", "inner_product_param"),
        ('layer { type: "Relu" }', "ReLU"),
        ("layer { roi_align_param {} }", None),
        ("layer { padding_param {} }", None),
        ("layer { pad_param {} }", None),
        ('layer { type: "DeformableConvolution" }', None),
    ],
)
def test_only_a_slip_of_the_hand_gets_a_spelling(text, meant):
    message = refusal(make_net, text)
    assert (f'Did you mean "{meant}"?' in message) if meant else ("Did you mean" not in message)


def test_nothing_that_sparkdl_has_is_listed_as_lacking():
    present = set(LAYER_TYPES)
    owners = set()
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        present |= {f"{message.name}.{each.name}" for each in message.fields}
        owners |= {message.name, *message.enum_types_by_name}
        for enum in message.enum_types:
            present |= {f"{enum.name}.{each.name}" for each in enum.values}
    assert present.isdisjoint(forks._FORK_OF)
    assert {name.partition(".")[0] for name in forks._FORK_OF if "." in name} <= owners


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (one("Permute", "order: 1 order: 1"), "names an axis twice"),
        (one("Permute", "order: 4"), "axis 4 is out of range"),
        (priors("max_size: 3"), "needs a min_size"),
        (priors("min_size: 9 max_size: 3"), "max_size of 3 must be above"),
        (priors("min_size: 9 variance: 1 variance: 2"), "one variance or four"),
        (priors("min_size: 9 step_h: 2"), "both step_h and step_w"),
        (detections("share_location: false"), "each image needs 16 for each of 48"),
        (detections("nms_param { eta: 0 }"), "eta must be above 0"),
        (one("ROIPooling", "pooled_h: 1 pooled_w: 1", x=MAPS, r=(3, 4)), "five values"),
        (one("ROIPooling", "pooled_h: 1", x=MAPS, r=(3, 5)), "pooled_w of 1 or more"),
        (
            one("PSROIPooling", "output_dim: 2 group_size: 2 spatial_scale: 1", x=MAPS, r=(3, 5)),
            "has 6 channels, but it needs output_dim x group_size x group_size, which is 8",
        ),
        (one("SmoothL1Loss", x=(2, 4), t=(2, 4), w=(2, 3)), "2 x 4 and 2 x 3"),
        (one("Interp", "height: 3"), "needs zoom_factor, shrink_factor, or height and width"),
        (one("Interp", "zoom_factor: 2 pad_end: 1"), "can only crop"),
        (one("BN", "bn_mode: LEARN frozen: true"), "SegNet's bn_mode and PSPNet's frozen"),
        (one("BN", "frozen: true", tops="y mean"), "has 2 tops"),
        (one("Upsample", "scale_h: 2", x=MAPS, m=MAPS), "both scale_h and scale_w"),
        (one("Axpy", a=MAPS, x=MAPS, z=MAPS), "one factor for each image and channel"),
        (one("ShuffleChannel", "group: 4"), "does not divide its bottom's 6 channels"),
    ],
)
def test_a_wrong_layer_is_refused(case, words):
    assert words in refusal(case.net)


@pytest.mark.parametrize(
    ("name", "blob", "value", "words"),
    [
        ("roi", "rois", 2, "the image index 2, but has 2 images"),
        ("psroi", "rois", np.nan, "not a finite number"),
        ("detections", "scores", np.nan, "hold NaN"),
    ],
)
def test_a_wrong_value_is_refused(name, blob, value, words):
    inputs = CASES[name].arrays()
    inputs[blob][1, 0] = value
    assert words in refusal(CASES[name].net(), inputs)


def test_a_mask_of_a_larger_pooling_is_refused():
    case = one("Upsample", x=(1, 1, 1, 1), mask=np.full((1, 1, 1, 1), 4))
    assert "mask value 4, but has 4 places" in refusal(case.net(), case.arrays())


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (priors("min_size: 35.84 clip: false"), "has a fraction"),
        (priors("min_size: 35"), "does not set clip"),
        (detections('save_output_param { output_directory: "out" }'), "save_output_param"),
        (one("Interp", "height: 3 width: 3 zoom_factor: 2"), "height, width has no effect"),
        (one("BN"), "taken for PSPNet's"),
        (one("ConvolutionDepthwise", "num_output: 4 kernel_size: 1"), "num_output of 4 has no"),
        (one("ConvolutionDepthwise", "group: 2 kernel_size: 1"), "group of 2 has no effect"),
    ],
)
def test_a_setting_without_its_plain_effect_is_announced(case, words, capsys):
    Net(parse_net(case.prototxt().encode(), "net.prototxt").proto)
    assert words in capsys.readouterr().err
