import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from sparkdl import Net, register_layer
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.training.snapshots import model_bytes
from tests.parity.layers import one
from tests.support import (
    BODY,
    FIXTURES,
    assert_same_weights,
    make_net,
    make_solver,
    refusal,
    write_project,
)


@register_layer("Block")
class Block(nn.Module):
    def __init__(self, size=3):
        super().__init__()
        self.linear, self.norm = nn.LazyLinear(size), nn.BatchNorm1d(size)
        self.register_buffer("large", torch.tensor(2**40 + 1))

    def forward(self, x):
        return self.norm(self.linear(x.view(len(x), -1)))


def with_block(options=""):
    start, end = BODY.index('layer { name: "ip"'), BODY.index('layer { name: "loss"')
    block = f'layer {{ name: "ip" type: "Block" bottom: "pool" top: "ip" {options} }}'
    return BODY[:start] + block + BODY[end:]


@register_layer("Rows")
class Rows(nn.Module):
    """cuDNN wants a recurrent module's weights in one buffer of its own."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(9, 3, batch_first=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x.flatten(2))[0][:, -1]


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("frozen", ["", 'frozen: "rnn"'], ids=["trained", "frozen"])
def test_a_recurrent_module_learns_on_a_gpu_as_on_the_cpu(frozen, cuda_graph):
    options = f'torch_param {{ factory: "{__name__}:Rows" {frozen} }}'
    body = with_block(options).replace('"Block"', '"Torch"') if frozen else with_block()
    write_project(body=body.replace('"Block"', '"Rows"'), test_iter=1, test_interval=3)
    (on_cpu := make_solver()).step(8)
    (on_gpu := make_solver(accelerator="cuda", cudaGraph=cuda_graph)).step(8)
    assert_same_weights(on_gpu.net, on_cpu.net, 1e-5)


@register_layer("Clamping")
class Clamping(nn.Linear):
    def __init__(self, in_place):
        super().__init__(36, 3)
        self.in_place = in_place

    def forward(self, x):
        if self.in_place:
            self.weight.data.clamp_(-0.1, 0.1)
        else:
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        return super().forward(x.flatten(1))


def test_a_module_that_gives_its_weights_new_memory_still_learns():
    nets = []
    for in_place in (0, 1):
        options = f"python_param {{ param_str: '{{\"in_place\": {in_place}}}' }}"
        body = with_block(options).replace('"Block"', '"Clamping"')
        write_project(body=body, test_iter=1, test_interval=3)
        (solver := make_solver()).step(8)
        nets.append(solver.net)
    assert_same_weights(*nets)


def python_layer(module, name="Gain", **settings):
    options = f'python_param {{ module: "{module}" layer: "{name}" param_str: "2" }}'
    return one("Python", options, **settings).prototxt()


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_a_registered_module_trains_validates_and_resumes(form):
    write_project(body=with_block(), test_iter=4, test_interval=10, snapshot_format=form)
    solver = make_solver()
    solver.step(15)
    state = solver.snapshot()
    solver.step(16)
    assert [row for row in solver.history if row["validation"]][-1]["validation"]["accuracy"] > [
        0.9
    ]
    (resumed := make_solver(snapshotStateFile=state)).step(16)
    assert_same_weights(resumed.net, solver.net)
    large, *_, batches = resumed.net.params["ip"]
    assert (large.item(), batches.item()) == (2**40 + 1, 31)


@pytest.mark.parametrize("name", ["version_1.caffemodel", "version_1.caffemodel.h5"])
def test_a_saved_module_of_version_1_loads(name):
    net = make_net(one("Block", x=(2, 2)).prototxt(), weights=FIXTURES / name)
    large, weight, *_ = net.params["it"]
    assert (large.item(), weight.tolist()) == (7, [[0, 1], [2, 3], [4, 5]])


def test_a_modules_tensors_are_matched_by_name():
    net = make_net(text := one("Block", x=(2, 2)).prototxt())
    saved = pb.NetParameter.FromString(model_bytes(net, as_hdf5=False))
    saved.layer[1].blobs.reverse()
    Path("m").write_bytes(saved.SerializeToString())
    assert_same_weights(make_net(text, weights="m"), net)
    saved.layer[1].blobs[0].sparkdl.name = "other"
    Path("m").write_bytes(saved.SerializeToString())
    assert "norm.num_batches_tracked, other are in only one" in refusal(make_net, text, weights="m")
    saved.layer[1].blobs[0].sparkdl.version = 2
    Path("m").write_bytes(saved.SerializeToString())
    assert "Upgrade sparkdl" in refusal(make_net, text, weights="m")


def test_one_param_block_is_for_the_whole_module():
    write_project(body=with_block("param { lr_mult: 0 }"))
    solver = make_solver()
    before = solver.net.params["ip"][1].clone()
    solver.step(2)
    assert torch.equal(before, solver.net.params["ip"][1])


def test_modules_take_keywords_and_are_shared_by_name():
    layers = [
        f'''layer {{ name: "{top}" type: "Block" bottom: "x" top: "{top}" param {{ name: "s" }}
          python_param {{ param_str: "{{'size': 5}}" }} }}'''
        for top in "ab"
    ]
    outputs = make_net('input: "x" input_shape { dim: [2, 3] }' + "".join(layers))(
        {"x": torch.randn(4, 3)}
    )
    assert outputs["a"].shape == (4, 5)
    assert torch.equal(outputs["a"], outputs["b"])


def test_mistakes_with_register_layer():
    assert "built-in" in refusal(register_layer, "ReLU", nn.ReLU)
    assert "a class or a function" in refusal(register_layer, "GELU", nn.GELU())
    assert "name first" in refusal(register_layer, nn.GELU)
    for options, expected in (("size=2", "not a dict"), ("{'sise': 2}", "Block raised TypeError")):
        case = one("Block", f'python_param {{ param_str: "{options}" }}', x=(2, 2))
        assert expected in refusal(make_net, case.prototxt())
    assert "each of the layer's tops" in refusal(
        make_net, one("Block", tops="a b", x=(2, 2)).prototxt()
    )


def test_a_python_layer_is_found_beside_its_prototxt_and_is_saved():
    Path("project").mkdir()
    shutil.copy(FIXTURES / "pycaffe_layers.py", "project/mine.py")
    Path("project/net.prototxt").write_text(python_layer("mine", x=(2,)))
    net = Net("project/net.prototxt")
    assert net({"x": [1, 2, 3]})["y"].tolist() == [2, 4, 6]
    net.params["it"][0].data += 1
    Path("m").write_bytes(model_bytes(net, as_hdf5=False))
    assert Net("project/net.prototxt", weights="m")({"x": [1]})["y"].tolist() == [3]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, 'there is no Python module "mine"'),
        ("class Gains: pass", 'no class "Gain". Did you mean "Gains"?'),
        ("print 'hello'", "port it to Python 3"),
        ("import missing_one", "No module named 'missing_one'"),
        ("class Gain: pass", "Gain has no setup method"),
        ("class Gain:\n def setup(self, b, t):\n  xrange(2)", 'mine.py", line 3'),
        ("import caffe\ncaffe.Classifier", "not Classifier"),
    ],
)
def test_mistakes_in_a_python_layer(source, expected):
    if source:
        Path("mine.py").write_text(source)
    message = refusal(make_net, python_layer("mine", x=(2,)))
    assert 'layer "it"' in message
    assert expected in message
