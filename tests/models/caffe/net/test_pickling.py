import importlib
import sys
from pathlib import Path

import torch

from sparkdl.models.caffe.net.pickling import dump_architecture, load_architecture

NET = """
import torch
from own_helpers import doubled

class Doubles(torch.nn.Linear):
    def forward(self, x):
        return doubled(x) + super().forward(x)
"""


def test_an_architecture_has_the_code_that_its_methods_call_and_no_weights(monkeypatch):
    Path("own_helpers.py").write_text("def doubled(x): return 2 * x")
    Path("own_net.py").write_text(NET)
    monkeypatch.syspath_prepend(Path.cwd())
    data = dump_architecture(importlib.import_module("own_net").Doubles(1, 1))
    for name in ("own_helpers", "own_net"):
        Path(f"{name}.py").unlink()
        del sys.modules[name]
    assert load_architecture(data)(torch.ones(1, 1)).item() == 2
