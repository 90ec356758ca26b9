"""Whatever makes a step faster leaves its results as they were."""

import gc
import itertools
import threading

import numpy as np
import pytest
import torch
from torch import nn

from sparkdl import register_layer
from sparkdl.data.images.decoding import encode_image
from sparkdl.engine.accelerator import Accelerator, map_batch
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.net import compiling, fused_layers
from tests.parity.layers import one
from tests.parity.solver_cases import NORMALIZED, RECURRENT
from tests.support import (
    BODY,
    DROPOUT_BODY,
    assert_same_weights,
    data_layer,
    images_and_labels,
    make_net,
    make_solver,
    on_each_device,
    raw_datum,
    write_datums,
    write_project,
)


def trained(steps=8, **settings):
    (solver := make_solver(**settings)).step(steps)
    return solver


def program(net):
    return [type(step.node.layer) for step in list(net._fused_steps.values())[-1]]


@on_each_device
def test_fused_and_folded_layers_give_the_same_blobs(device):
    write_project(body=NORMALIZED)
    net, inputs = trained(accelerator=device).net.eval(), {"data": torch.randn(3, 3, 8, 8)}
    net.debug, net.write = True, len
    expected = net(inputs, ["ip", "pool"])
    net.debug = False
    torch.testing.assert_close(net(inputs, ["ip", "pool"]), expected)
    assert program(net)[1:3] == [fused_layers.ScaledNorm, fused_layers.PoolThenRectify]
    net.weights_are_final = True
    with torch.no_grad():
        torch.testing.assert_close(net(inputs, ["ip", "pool"]), expected)
    assert program(net)[0] is fused_layers.FinalConvolution
    assert len(program(net)) == 3


@register_layer("Branching")
class Branching(nn.Module):
    def __init__(self, reuses):
        super().__init__()
        self.conv, self.norm, self.reuses = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), reuses
        self.norm.running_mean += 1

    def forward(self, x):
        x = self.conv(x)
        return self.norm(x) + self.reuses * x


@pytest.mark.parametrize("reuses", [0, 1])
@pytest.mark.parametrize("bf16", [False, True])
@torch.no_grad()
def test_a_modules_batchnorm_is_folded_only_where_that_is_right(reuses, bf16):
    options = f"python_param {{ param_str: '{{\"reuses\": {reuses}}}' }}"
    net, inputs = (
        make_net(one("Branching", options, x=(2, 3, 4, 4)).prototxt()),
        {"x": torch.randn(2, 3, 4, 4)},
    )
    expected = net(inputs)
    net.weights_are_final = True
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        found = net(inputs)["y"].float()
    torch.testing.assert_close(found, expected["y"], rtol=0, atol=0.1 if bf16 else 1e-5)
    assert (list(net._fused_steps.values())[-1][0].node.layer.optimized is None) == reuses


@on_each_device
def test_bf16_learns_as_fp32_does(device):
    write_project(body=NORMALIZED, display=1, base_lr=0.01)
    exact, rough = (
        [row["loss"] for row in trained(precision=each, accelerator=device).history]
        for each in ("fp32", "bf16")
    )
    assert exact != rough
    np.testing.assert_allclose(rough, exact, atol=0.05)


def test_a_compiled_step_equals_an_eager_one(monkeypatch, capsys):
    """With torch's backend that needs no C++ compiler, so this checks only the tracing."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda graph, **_: compile(graph, backend="aot_eager"))
    write_project(body=NORMALIZED)
    assert_same_weights(trained(compile=True).net, trained().net, 1e-5)
    assert "eagerly" not in capsys.readouterr().err


def test_a_compiled_step_is_not_used_for_an_image_of_another_size(monkeypatch):
    """A traced global pooling keeps the first image's window."""
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    images, labels = images_and_labels(4, (3, 12, 12))
    sizes = [8, 12, 9, 8]
    cut = [image[:, :size, :size] for image, size in zip(images, sizes, strict=True)]
    write_datums("mixed", list(map(raw_datum, cut, labels)))
    body = BODY.replace("kernel_size: 3 stride: 2", "pool: AVE global_pooling: true")
    write_project(data_layer("mixed", batch=1), body)
    assert_same_weights(trained(compile=True).net, trained().net, 1e-5)


register_layer("TorchAverage", lambda: nn.AvgPool2d(3, 2, ceil_mode=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        BODY.replace("pooling_param {", "pooling_param { pool: AVE"),
        BODY.replace('"Pooling"', '"TorchAverage"'),
        NORMALIZED,
    ],
    ids=["AVE", "AvgPool2d", "BatchNorm"],
)
@on_each_device
def test_the_real_compiler_trains_as_eager_steps_do(body, device, capsys):
    """The averages' last windows overhang: a kernel of 3 moves over 6 values in steps of 2."""
    write_project(body=body)
    assert_same_weights(trained(compile=True, accelerator=device).net, trained().net, 1e-5)
    assert "eagerly" not in capsys.readouterr().err


def test_a_modules_average_pooling_is_rewritten_to_the_same_values(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    inputs = {"x": torch.randn(1, 2, 5, 6)}
    edges = [(0, True), (1, True), ((1, 0), True), (1, False)]
    for kernel, stride, (padding, ceil_mode) in itertools.product([2, (3, 4)], [None, 3], edges):
        pooling = nn.AvgPool2d(kernel, stride, padding, ceil_mode)
        graph = compiling.compile_function(lambda given, pool=pooling: pool(given["x"]), inputs)
        torch.testing.assert_close(graph(inputs), pooling(inputs["x"]))
        (call,) = graph.graph.find_nodes(
            op="call_function", target=torch.ops.aten.avg_pool2d.default
        )
        assert call.args[3:] == ([0, 0], ceil_mode, False)


def test_what_cannot_be_compiled_or_replayed_falls_back(capsys):
    write_project(body=RECURRENT)
    assert_same_weights(trained(compile=True).net, trained().net)
    assert 'layer "rows" cannot be compiled' in capsys.readouterr().err
    write_project()
    trained(cudaGraph=True, precision="tf32")
    shown = capsys.readouterr().err
    assert "cudaGraph needs a GPU" in shown
    assert "only GPUs have tf32" in shown


def test_batches_that_are_uploaded_ahead_keep_their_order(monkeypatch, loader_threads):
    uploaders = set()

    class UploadingAhead(Accelerator):
        def uploads_ahead(self, size):
            return True

        def upload_ahead(self, batch):
            uploaders.add(threading.current_thread().name)
            return map_batch(batch, torch.clone)

    write_project(test_iter=2, test_interval=3)
    expected = trained()
    monkeypatch.setattr(Accelerator, "of", lambda *_: UploadingAhead(torch.device("cpu"), "fp32"))
    found = trained()
    assert_same_weights(found.net, expected.net)
    assert uploaders == {"sparkdl-read_0"}
    del found, expected
    assert loader_threads() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("replays", [False, True])
def test_large_batches_of_jpegs_reach_the_gpu_whole(replays):
    """They are decoded into pinned memory, and uploaded on the side stream."""
    images, labels = images_and_labels(96, (3, 64, 64))
    files = [encode_image(image.transpose(1, 2, 0), "jpg") for image in images]
    datums = [
        pb.Datum(data=file, label=int(label), encoded=True)
        for file, label in zip(files, labels, strict=True)
    ]
    write_datums("photos", datums)
    body = BODY.replace("kernel_size: 3 stride: 2", "pool: AVE global_pooling: true")
    write_project(data_layer("photos", batch=16), body)
    on_gpu = trained(40, accelerator="cuda", cudaGraph=replays)
    assert_same_weights(on_gpu.net, trained(40, accelerator="cpu").net, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("body", [NORMALIZED, DROPOUT_BODY])
def test_graph_replay_equals_eager_steps_and_resumes(body, capsys):
    write_project(body=body, snapshot=5)
    eager = trained(12, accelerator="cuda").net
    assert_same_weights(trained(12, accelerator="cuda", cudaGraph=True).net, eager, 1e-4)
    resumed = trained(
        7, accelerator="cuda", cudaGraph=True, snapshotStateFile="snap_iter_5.solverstate"
    )
    assert_same_weights(resumed.net, eager, 1e-4)
    assert "eagerly" not in capsys.readouterr().err


def before_scores(body, kind, options=""):
    layer = f'layer {{ name: "own" type: "{kind}" bottom: "pool" top: "pool" {options} }}\n'
    return body.replace('layer { name: "ip"', layer + 'layer { name: "ip"')


@register_layer("ReadsOnHost")
class ReadsOnHost(nn.Module):
    """A CUDA graph cannot hold a step in which the host reads a result. It also takes 1 GiB."""

    def forward(self, x):
        torch.empty(1 << 28, device=x.device if x.is_cuda else "meta")
        return x / max(1, x.abs().max().item())


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_goes_on_eagerly(capsys):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    write_project(body=before_scores(DROPOUT_BODY, "ReadsOnHost"))
    eager = trained(12, accelerator="cuda").net
    assert_same_weights(trained(12, accelerator="cuda", cudaGraph=True).net, eager, 1e-4)
    assert "could not be captured" in capsys.readouterr().err
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device="cuda").isfinite().all()

    # While the allocator believes in a capture, it keeps all that a second stream has used.
    gc.collect()
    torch.empty(1 << 28, device="cuda").record_stream(torch.cuda.Stream())
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + (1 << 29)
    write_project(body=DROPOUT_BODY)
    assert_same_weights(
        trained(12, accelerator="cuda", cudaGraph=True).net,
        trained(12, accelerator="cuda").net,
        1e-4,
    )
    assert "eagerly" not in capsys.readouterr().err


@register_layer("Changing")
class Changing(nn.Module):
    """Changes itself in each call, in the way that it is told."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))
        self.mean = 0
        self.count = 0

    def forward(self, x):
        if not self.training:
            if self.way == "in validation":
                self.calls = self.calls + 1
        elif self.way == "in place":
            self.calls.add_(1)
        elif self.way == "buffer":
            self.calls = self.calls + 1
        elif self.way == "weight":
            self.gain.data = self.gain.data * 0.9
        elif self.way == "attribute":
            self.mean = 0.5 * self.mean + x.detach().mean()
        elif self.way == "number":
            self.count += 1
        return self.gain * (x - self.mean) / (1 + self.calls + self.count)


@pytest.mark.parametrize(
    "settings",
    [
        {"compile": True},
        pytest.param({"accelerator": "cuda", "cudaGraph": True}, marks=pytest.mark.gpu),
    ],
    ids=["compiled", "replayed"],
)
@pytest.mark.parametrize(
    "way", ["in place", "buffer", "weight", "attribute", "number", "in validation"]
)
def test_a_module_that_replaces_its_state_runs_eagerly(way, settings, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    options = f'python_param {{ param_str: \'{{"way": "{way}"}}\' }}'
    write_project(body=before_scores(BODY, "Changing", options), test_iter=1, test_interval=5)
    assert_same_weights(trained(12, **settings).net, trained(12).net, 1e-4)
    notes = capsys.readouterr().err.count('eagerly: layer "own" replaces its')
    assert notes == (0 if way == "in place" else 1)
