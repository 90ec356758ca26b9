"""NetSpec with the layers of Caffe's forks. tests/parity compares their prototxt with pycaffe's."""

import torch

from sparkdl import Net
from sparkdl.caffe import layers as L
from tests.parity.netspec_cases import NETSPEC_CASES
from tests.support import refusal


def test_a_detector_runs():
    net = Net(NETSPEC_CASES["ssd"].run())
    assert net({"data": torch.rand(1, 3, 32, 32)})["detection_out"].shape == (1, 1, 5, 7)


def test_a_keyword_of_the_block_that_ends_in_param_is_pointed_to_its_block():
    top = L.DetectionOutput(nms_param={"top_k": 3})
    assert "detection_output_param=dict(nms_param=...)" in refusal(top.to_proto)
