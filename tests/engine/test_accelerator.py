from collections import namedtuple
from dataclasses import dataclass

import torch

from sparkdl.engine.accelerator import CudaAccelerator


def test_every_tensor_of_a_batch_is_uploaded():
    """The meta device stands for a GPU."""

    @dataclass
    class Boxes:
        corners: list

    pair = namedtuple("Pair", "image boxes")(torch.ones(2), Boxes([torch.ones(1)]))
    moved = CudaAccelerator(torch.device("meta"), "fp32").upload({"pair": pair, "names": ["a"]})
    assert moved["pair"].image.is_meta
    assert moved["pair"].boxes.corners[0].is_meta
    assert moved["names"] == ["a"]
