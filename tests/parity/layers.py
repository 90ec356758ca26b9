"""Puts one small net to real Caffe and to sparkdl, and compares values and gradients."""

import json
import subprocess
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from sparkdl.engine.accelerator import Accelerator
from tests.parity.recordings import group
from tests.support import input_layer, make_net


@dataclass(frozen=True)
class Values:
    """How to draw an input. Whole numbers, from `low` to `high` - 1, take no gradient."""

    shape: tuple
    low: float = -2
    high: float = 2
    whole: bool = False


def whole(shape, count, low=0):
    return Values(shape, low, count, whole=True)


@dataclass(frozen=True)
class Case:
    layers: str
    inputs: dict
    phase: str = "TEST"
    #: "weights" is for layers that Caffe will not force a gradient through.
    backward: bool | str = True
    #: The range that weights are drawn from. None keeps what the fillers gave.
    weights: tuple | None = (-1, 1)
    passes: int = 1
    files: dict = field(default_factory=dict)

    def described(self):
        return {k: v if isinstance(v, Values) else Values(v) for k, v in self.inputs.items()}

    def prototxt(self):
        inputs = [input_layer(name, *each.shape) for name, each in self.described().items()]
        return (
            f"force_backward: {str(self.backward is True).lower()}\n{''.join(inputs)}{self.layers}"
        )

    def draw(self):
        random, drawn = np.random.RandomState(zlib.crc32(self.layers.encode())), {}
        for name, each in self.described().items():
            sample = random.randint if each.whole else random.uniform
            drawn[name] = np.asarray(sample(each.low, each.high, each.shape), np.float32)
        return drawn


def one(kind, options="", tops="y", **settings):
    """A case of one layer, whose bottoms are the keywords that Case has no use for."""
    own = {name: settings.pop(name) for name in Case.__annotations__ if name in settings}
    blobs = [f'bottom: "{name}"' for name in settings] + [f'top: "{top}"' for top in tops.split()]
    return Case(
        f'layer {{ name: "it" type: "{kind}" {" ".join(blobs)} {options} }}', settings, **own
    )


class Refused(Exception):
    """Caffe would not run the case."""


class Oracle(subprocess.Popen):
    def __init__(self, caffe):
        script = Path(__file__).parents[2] / "scripts" / "caffe_oracle.py"
        command = [caffe / "bin" / "python", script]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, case):
        request = vars(case) | {
            "prototxt": case.prototxt(),
            "inputs": {name: array.ravel().tolist() for name, array in case.draw().items()},
            "files": {name: content.hex() for name, content in case.files.items()},
        }
        print(json.dumps(request), file=self.stdin, flush=True)
        answer = json.loads(self.stdout.readline())
        if "error" in answer:
            raise Refused(answer["error"])
        return {key: np.float32(values).reshape(shape) for key, (shape, values) in answer.items()}


class Trial:
    """A case's net in sparkdl, with the weights and the inputs that gave Caffe's `answer`."""

    def __init__(self, case, answer, device="cpu"):
        self.case = case
        self.answer = answer
        self.device = device
        for name, content in case.files.items():
            Path(name).write_bytes(content)
        self.net = make_net(case.prototxt(), phase=case.phase)
        Accelerator.of(device).place(self.net)
        self.params = {
            f"{index}:{name}": blob
            for name, blobs in self.net.params.items()
            for index, blob in enumerate(blobs)
        }
        assert self.params.keys() == group(answer, "param").keys()
        if case.weights:
            self.load_weights()
        self.inputs = {
            name: torch.tensor(values, device=device).requires_grad_(
                not case.described()[name].whole
            )
            for name, values in case.draw().items()
        }
        for key, values in group(answer, "param").items():
            if device != "meta":
                agree(f"parameter {key}", self.params[key], values)
        assert set(self.net.graph.outputs) == group(answer, "out").keys()
        for name, values in group(answer, "out").items():
            declared = self.net.shapes[self.net.graph.find(name)]
            assert declared == values.shape or "Filter" in case.layers, f"the shape of {name}"

    def load_weights(self):
        for key, values in group(self.answer, "param").items():
            assert self.params[key].shape == values.shape, f"the shape of parameter {key}"
            self.params[key].detach().copy_(torch.from_numpy(values))

    def forward(self, inputs):
        """The outputs, by name. Unlike `net(inputs)`, it keeps each tensor's type and layout."""
        names = self.net.graph.outputs
        tops = self.net.run(inputs, tuple(map(self.net.graph.find, names)), with_effects=True)
        return dict(zip(names, tops, strict=True))

    def weighted_sum(self, outputs):
        """The sum whose gradients for the outputs are those that Caffe was given."""
        total = torch.zeros((), device=self.device)
        for name, seed in group(self.answer, "dout").items():
            assert outputs[name].shape == seed.shape, f"the shape of blob {name}"
            total = total + (outputs[name] * torch.tensor(seed, device=self.device)).sum()
        return total

    def results(self, outputs):
        """The outputs, the weights and any gradients, by their keys in Caffe's answer."""
        found = {f"out:{name}": top for name, top in outputs.items()}
        found |= {f"after:{key}": blob for key, blob in self.params.items()}
        if not (self.case.backward and torch.is_grad_enabled()):
            return found
        leaves = {f"dparam:{key}": blob for key, blob in self.params.items()}
        if self.case.backward is True:
            leaves |= {f"din:{name}": x for name, x in self.inputs.items()}
        for key, leaf in leaves.items():
            if leaf.requires_grad:
                found[key] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return found

    def run(self, forward=None):
        """The results of the case's forward passes, and of one backward pass."""
        for _ in range(self.case.passes):
            outputs = (forward or self.forward)(self.inputs)
        total = self.weighted_sum(outputs)
        if total.requires_grad:
            total.backward()
        return self.results(outputs)


def compare(case, answer, device="cpu"):
    """Raises AssertionError where sparkdl and Caffe's `answer` differ."""
    trial = Trial(case, answer, device)
    for key, ours in trial.run(trial.net).items():
        agree(key, ours, answer[key])


def agree(what, ours, theirs):
    ours = ours.detach().cpu().numpy()
    assert ours.shape == theirs.shape, f"{what} is {ours.shape}, and in Caffe {theirs.shape}"
    typical = np.abs(theirs[np.abs(theirs) < 1e30]).max(initial=1)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * typical, err_msg=what)
