import importlib
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from sparkdl import pickling
from sparkdl.engine import fingerprint as fingerprint_module
from sparkdl.engine.fingerprint import fingerprint

#: A notebook's cell. Each number from 101 up stands in a different kind of place.
CELL = """
import abc, collections, dataclasses, enum, functools, logging, re, sys, threading, typing
from random import random
import numpy as np, pandas as pd, pyarrow as pa, torch
from numpy.random import rand
from torch import nn
from torch.nn.functional import gelu, relu
import sparkdl

log = logging.getLogger("mine")
SCALE = 101
ONLY_IN_A_COMPREHENSION = 102
WORDS = {"a", "b", "c", "d", ("e", 103), frozenset({"f", "g"})}
Pair = collections.namedtuple("Pair", "left right", defaults=[104])

class Mode(enum.Enum):
    FAST = 105

@dataclasses.dataclass(frozen=True)
class Options:
    width: int = 106
    names: typing.Optional[tuple[str, ...]] = dataclasses.field(default_factory=lambda: (107,))

class Slotted:
    __slots__ = ("value",)
    def __init__(self, value):
        self.value = value

def helper(x, by=108, *, plus=109):
    return helper(x - 1) if x in {"p", "q", "r", 110} else x * SCALE + random() + rand()

@functools.lru_cache
def cached():
    return 111

@torch.no_grad()
def decorated():
    return 112

def make_closure(factor):
    return lambda x: x * factor

class Base(nn.Module, abc.ABC):
    rate = 113
    @property
    def size(self):
        return 114
    @staticmethod
    def static():
        return 115
    @functools.cached_property
    def once(self):
        return 116

class Net(Base):
    def __init__(self):
        super().__init__()
        self.lazy = nn.LazyLinear(117)
        self.rnn = nn.GRU(2, 2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.lock = threading.Lock()
    def forward(self, x):
        log.info("forward")
        return [gelu(relu(x)) * ONLY_IN_A_COMPREHENSION for _ in WORDS]

class Mine(sparkdl.Task):
    def loss(self, model, batch):
        return helper(cached() + decorated() + Mode.FAST.value + Pair(1).right + 118)

torch.manual_seed(119)
net = Net()
net.handle = net.rnn.register_forward_hook(lambda *given: 120, with_kwargs=True)
net.rnn.weight_ih_l0.register_hook(lambda grad: grad * 121)
net.rnn.weight_hh_l0.register_post_accumulate_grad_hook(lambda weight: 122)
net.register_buffer("table", torch.tensor([[0, 123]]).to_sparse(), persistent=False)
task = Mine()
task.itself = task
task.output = sys.stdout
task.things = [
    Options(), Slotted(124), make_closure(125), functools.partial(helper, by=126),
    np.array([[1, 127], [2, 3]]).T, np.array([{"k": 128}]), np.float32(129),
    torch.tensor([130], dtype=torch.bfloat16), {"key": 131}, collections.OrderedDict(a=132),
    {Slotted(1), Slotted(2), Slotted(133)}, re.compile("134"), np.random.default_rng(135),
    pd.DataFrame({"a": [136]}), pa.table({"a": [137]}), nn.Dropout(0.138), b"139",
    torch.add, torch.Tensor.sum, np.log, torch.ops.aten.add, torch.empty(0), net.forward,
]
"""
LAST_NUMBER = 139


def run(source, file_name="cell.py", module_name="__main__"):
    namespace = {"__name__": module_name}
    exec(compile(source, file_name, "exec"), namespace)
    return namespace


def fingerprint_of(source, **where):
    namespace = run(source, **where)
    return fingerprint(namespace["task"], namespace["net"])


def test_a_cell_that_is_run_again_or_moved_is_the_same(caplog):
    first = fingerprint_of(CELL)
    assert fingerprint_of(CELL) == first
    commented = CELL.replace(":\n", ":  # a comment\n\n")
    assert fingerprint_of(f"\n\n{commented}", file_name="other.py") == first
    assert not caplog.records


def test_every_change_of_code_or_values_is_seen():
    first = fingerprint_of(CELL)
    edits = [(str(number), str(number + 100)) for number in range(101, LAST_NUMBER + 1)]
    edits += [("x * factor", "x + factor"), ("torch.add", "torch.sub"), ("np.log", "np.exp")]
    edits += [("import gelu,", "import silu as gelu,"), ("with_kwargs=True", "with_kwargs=False")]
    edits += [("bfloat16", "float16"), ("Tensor.sum", "Tensor.mean"), ("aten.add", "aten.mul")]
    unseen = [old for old, new in edits if fingerprint_of(CELL.replace(old, new)) == first]
    assert unseen == []


def test_other_processes_agree_whatever_their_hash_seed():
    ending = "from sparkdl.engine.fingerprint import fingerprint\nprint(fingerprint(task, net))"
    root = str(Path(fingerprint_module.__file__).parents[2])
    processes = []
    for seed in ("1", "2"):
        Path(f"script{seed}.py").write_text(CELL + ending)
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": root}
        command = [sys.executable, f"script{seed}.py"]
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    first, second = (process.communicate()[0].strip() for process in processes)
    assert first == second
    assert len(first) == 64


@pytest.mark.parametrize(
    ("source", "sees_unused"),
    [
        ("import mine.helpers\ndef loss(x): return mine.helpers.scale(x)", False),
        ("from mine.helpers import scale\ndef loss(x): return scale(x)", False),
        ("def loss(x):\n from mine.helpers import scale\n return scale(x)", False),
        ("def loss(x):\n from mine import helpers\n return helpers.scale(x)", True),
        ("def loss(x):\n import mine.helpers\n return mine.helpers.scale(x)", True),
        ("from mine import helpers\ndef loss(x): return getattr(helpers, 'scale')(x)", True),
    ],
)
def test_the_users_modules_are_followed(source, sees_unused, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sys.path.insert(0, str(tmp_path))
    Path("mine").mkdir()

    def with_helpers(factor, unused):
        Path("mine/constants.py").write_text(f"FACTOR = {factor}")
        Path("mine/helpers.py").write_text(
            f"from . import constants\nUNUSED = {unused}\ndef scale(x): return x * constants.FACTOR"
        )
        importlib.invalidate_caches()
        try:
            return fingerprint(run(source)["loss"])
        finally:
            for name in ("mine", "mine.helpers", "mine.constants"):
                sys.modules.pop(name, None)

    first = with_helpers(factor=2, unused=0)
    assert with_helpers(factor=2, unused=0) == first
    assert with_helpers(factor=3, unused=0) != first
    assert (with_helpers(factor=2, unused=1) != first) == sees_unused


def test_copying_and_pickling_change_nothing():
    source = "import torch\nclass Net(torch.nn.Linear):\n def forward(self, x): return x * 2"
    net = run(source)["Net"](2, 2)
    first = fingerprint(net)
    assert fingerprint(pickling.deep_copy(net, "the net")) == first
    assert fingerprint(pickle.loads(pickling.dumps(net, "the net"))) == first
    assert fingerprint(net) == first


def test_values_that_only_look_alike_differ():
    values = [1, 1.0, True, "1", b"1", (1,), [1], {1}, [[1], 2], [[1, 2]], ("a", "b"), ("ab",)]
    values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, None, 0.0, -0.0]
    values += [torch.zeros(2, 3), torch.zeros(3, 2), torch.zeros(2, 3, dtype=torch.int32)]
    values += [nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2), requires_grad=False)]
    assert len(set(map(fingerprint, values))) == len(values)


def test_tied_weights_differ_from_equal_ones():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].load_state_dict(net[0].state_dict())
    untied = fingerprint(net)
    net[1].weight = net[0].weight
    assert fingerprint(net) != untied


def test_deep_chains_and_graphs_of_sets_end():
    def graph(last):
        node_class = run("class Node: pass")["Node"]
        nodes = [node_class() for _ in range(30)]
        for number, node in enumerate(nodes):
            node.number = number
            node.neighbours = set(nodes)
        chain = last
        for _ in range(5000):
            chain = [chain]
        return nodes[0], chain

    assert fingerprint(graph(1)) == fingerprint(graph(1)) != fingerprint(graph(2))


def test_what_cannot_be_read_always_differs_and_is_announced(caplog):
    numbers = (number for number in range(3))
    assert fingerprint(numbers) != fingerprint(numbers)
    assert "uses a generator" in caplog.text


def test_big_values_are_read_to_the_end_in_small_pieces(monkeypatch):
    monkeypatch.setattr(fingerprint_module, "_CHUNK_BYTES", 1 << 16)
    array = np.zeros((2, 1000, 1000), np.float32).transpose(0, 2, 1)
    tensor = torch.from_numpy(array)
    tracemalloc.start()
    before = fingerprint(array), fingerprint(tensor)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert fingerprint(tensor.contiguous()) == before[1]
    array[-1, -1, -1] = 1
    assert fingerprint(array) != before[0]
    assert fingerprint(tensor) != before[1]
