"""The forks' layers give OpenCV's numbers, or those of their definitions, in every mode."""

import numpy as np
import pytest
import torch

from sparkdl.engine.accelerator import Accelerator
from sparkdl.models.caffe.layers.base import FORK_TYPES
from sparkdl.models.caffe.net import fused_layers, fusion
from sparkdl.models.caffe.net.compiling import compile_function, is_repeatable
from tests.forks.cases import CASES, DEFINED_CASES, OPENCV_CASES, Case, convolution, layer, one
from tests.forks.definitions import DEFINITIONS
from tests.parity import recordings
from tests.parity.layers import agree
from tests.support import on_each_device

DETECTORS = [name for name, case in CASES.items() if "DetectionOutput" in case.layers]
READ_VALUES = [*DETECTORS, "roi", "roi_seven", "psroi"]
DIFFERENTIABLE = [name for name in CASES if name not in DETECTORS and "priors" not in name]
RECORDABLE = [name for name in CASES if name not in READ_VALUES]


def last_layer(net):
    return net.graph.nodes[-1].layer


def top_of(net, inputs):
    (top,) = net.run(inputs, net.graph.nodes[-1].tops[:1])
    return top


def top_and_gradients(net, inputs, forward=None):
    top = top_of(net, inputs) if forward is None else forward(inputs)
    if not top.requires_grad:
        return [top]
    leaves = [each for each in (*inputs.values(), *net.parameters()) if each.requires_grad]
    seed = torch.arange(top.numel(), device=top.device).cos().view(top.shape)
    return [top, *torch.autograd.grad((top * seed).sum(), leaves)]


def test_every_layer_type_has_a_case():
    text = "".join(case.layers for case in CASES.values())
    assert [kind for kind in FORK_TYPES if f'type: "{kind}"' not in text] == []


@on_each_device
@pytest.mark.parametrize("name", OPENCV_CASES)
def test_layer_agrees_with_opencv(name, device):
    case = CASES[name]
    net = case.net()
    accelerator = Accelerator.of(torch.device(device))
    accelerator.place(net)
    with accelerator.settings():
        ours = top_of(net, case.tensors(device=device))
    theirs = recordings.load("forks", name)["top"]
    if name in DETECTORS:
        # OpenCV fills up its top with zeros, and sorts an image's detections by score alone.
        rows = theirs[0, 0]
        rows = rows[rows[:, 2] > 0]
        assert len(rows) > 20
        theirs = rows[np.lexsort((rows[:, 1], rows[:, 0]))][None, None]
    else:
        assert net.shapes[net.graph.find("y")] == theirs.shape
    agree(name, ours, theirs)


@pytest.mark.parametrize("name", DEFINED_CASES)
def test_layer_agrees_with_its_definition(name):
    case = CASES[name]
    net = case.net()
    proto = last_layer(net).proto
    inputs = case.tensors()
    bottoms = [x.detach().double().numpy() for x in net(inputs, proto.bottom).values()]
    blobs = [blob.detach().double().numpy() for blob in last_layer(net).blobs]
    options = {"training": case.phase == "TRAIN"} if proto.type == "BN" else {}
    expected = DEFINITIONS[proto.type](proto, blobs, *bottoms, **options)

    for (blob, ours), theirs in zip(net(inputs, proto.top).items(), expected, strict=True):
        agree(blob, ours, theirs)
        assert net.shapes[net.graph.find(blob)] == theirs.shape or name in DETECTORS
    for ours, theirs in zip(last_layer(net).blobs, blobs, strict=True):
        agree("a tensor after the pass", ours, theirs)


@pytest.mark.parametrize("name", [each for each in DIFFERENTIABLE if "overlapping" not in each])
def test_gradients_are_those_of_small_steps(name):
    net = CASES[name].net().double()
    inputs = CASES[name].tensors(torch.float64)
    leaves = [each for each in (*inputs.values(), *net.parameters()) if each.requires_grad]
    # gradcheck changes the leaves in place, so the net sees its changes.
    assert torch.autograd.gradcheck(lambda *_: top_of(net, inputs), leaves, fast_mode=True)


def test_values_that_upsample_puts_in_one_place_all_get_its_gradient():
    mask = np.array([[[[3, 3, 0]]]])
    case = one("Upsample", "upsample_h: 2 upsample_w: 2", x=(1, 1, 1, 3), mask=mask)
    x = torch.tensor([[[[5.0, 6.0, 7.0]]]], requires_grad=True)
    top = case.net()({"x": x, "mask": mask})["y"]
    top.backward(torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]))
    assert top.flatten().tolist() == [7, 0, 0, 6]
    assert x.grad.flatten().tolist() == [4, 4, 1]


def test_the_first_of_equal_values_in_a_region_gets_the_gradient():
    regions = np.array([[0, 1, 0, 2, 1]])
    case = one("ROIPooling", "pooled_h: 1 pooled_w: 1", x=(1, 1, 2, 3), rois=regions)
    x = torch.zeros(1, 1, 2, 3, requires_grad=True)
    case.net()({"x": x, "rois": regions})["y"].sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["roi", "psroi"])
@pytest.mark.parametrize("regions", [np.zeros((0, 5)), np.array([[0, 900, 900, 990, 990]])])
def test_no_region_or_one_outside_gives_zeros_and_can_be_trained(name, regions):
    x = CASES[name].tensors()["x"]
    top = CASES[name].net()({"x": x, "rois": regions})["y"]
    top.sum().backward()
    assert len(top) == len(regions)
    assert not top.any()
    assert not x.grad.any()


def test_a_batch_with_no_detection_has_a_row_of_minus_one_for_each_image():
    inputs = CASES["detections"].tensors()
    inputs["scores"] *= 0.5
    top = CASES["detections"].net()(inputs)["y"]
    assert top.tolist() == [[[[image, *[-1] * 6] for image in range(3)]]]


def test_boxes_with_no_area_suppress_nothing():
    options = "num_classes: 1 background_label_id: -1 variance_encoded_in_target: true"
    boxes = [0.5, 0.5, 0.5, 0.5] * 2 + [0.6, 0.2, 0.4, 0.8] * 2 + [0, 0, 1, 1] * 2
    case = one(
        "DetectionOutput",
        options,
        offsets=np.zeros((1, 24)),
        scores=np.array([[-1, -2, -3, -4, -5, -6]]),
        priors=np.array([[boxes, np.ones(24)]]),
    )
    assert case.net()(case.tensors())["y"][0, 0, :, 2].tolist() == [-1, -2, -3, -4, -5]


def test_a_bn_that_no_loss_depends_on_still_gathers_statistics():
    case = CASES["bn_train"]
    net = case.net()
    means = net.params["bn"][2].clone()
    net.run(case.tensors(), (), with_effects=True)
    assert (net.params["bn"][2] != means).all()


def test_a_frozen_bn_learns_nothing():
    net = CASES["bn_frozen"].net()
    assert [each.lr_mult for each in net.tensors.learnables] == [0] * 4
    assert net.statistics() == []
    net = CASES["bn_train"].net()
    assert [each.lr_mult for each in net.tensors.learnables] == [1, 1, 0, 0]
    assert list(map(id, net.statistics())) == list(map(id, net.params["bn"][2:]))


@pytest.mark.parametrize("options", ["frozen: true", "bn_mode: INFERENCE"])
@pytest.mark.parametrize("kind", ["Convolution", "ConvolutionDepthwise"])
@torch.no_grad()
def test_bn_is_folded_into_a_final_convolution(kind, options):
    layers = convolution("x", "map", 6, kind=kind)
    layers += layer("BN", "map", "map", f"bn_param {{ {options} }}", name="bn")
    case = Case(layers + layer("ReLU", "map", "y"), {"x": (2, 6, 5, 7)})
    net = case.net()
    expected = top_of(net, case.tensors())
    net.weights_are_final = True
    (_, node) = fusion.fuse(net.graph.nodes, {net.graph.find("y")}, final=True)
    assert isinstance(node.layer, fused_layers.FinalConvolution)
    torch.testing.assert_close(top_of(net, case.tensors()), expected)


@pytest.mark.parametrize("name", CASES)
def test_layer_takes_bottoms_with_channels_last(name):
    case = CASES[name]
    inputs = {
        blob: x.to(memory_format=torch.channels_last) if x.dim() == 4 else x
        for blob, x in case.tensors().items()
    }
    expected = top_and_gradients(case.net(), case.tensors())
    torch.testing.assert_close(top_and_gradients(case.net(), inputs), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_layer_takes_bf16_bottoms(name):
    """As it does after a convolution. Regions come from a data layer, in float32."""
    case = CASES[name]
    rounded = {blob: x.bfloat16() if x.requires_grad else x for blob, x in case.tensors().items()}
    expected = top_and_gradients(case.net(), {blob: x.float() for blob, x in rounded.items()})
    with Accelerator.of(torch.device("cpu"), "bf16").autocast():
        found = top_and_gradients(case.net(), rounded)
    for ours, exact in zip(found, expected, strict=True):
        tolerance = 2**-5 * max(1, exact.abs().max().item())
        torch.testing.assert_close(ours.float(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", RECORDABLE)
def test_layer_stays_on_its_device(name):
    """The meta device finds a tensor that was made on the CPU, as a GPU would."""
    case = CASES[name]
    found = top_and_gradients(case.net().to("meta"), case.tensors(device="meta"))
    assert all(each.is_meta for each in found)


def test_only_the_layers_that_read_values_are_left_uncompiled():
    refused = {name for name in CASES if not all(map(is_repeatable, CASES[name].net().layers))}
    assert refused == set(READ_VALUES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "permute", "normalize_places", "priors_ssd", "interp_cropped", "axpy_batch", "shuffle",
        "depthwise", "bn_train", "segnet_bn", "upsample_overlapping", "smooth_l1_faster_rcnn",
    ],
)  # fmt: skip
def test_compiled_layer_gives_the_same(name):
    case = CASES[name]
    net = case.net()
    compiled = compile_function(lambda inputs: top_of(net, inputs), case.tensors())
    expected = top_and_gradients(case.net(), case.tensors())
    torch.testing.assert_close(top_and_gradients(net, case.tensors(), compiled), expected)
