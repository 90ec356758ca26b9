import subprocess
import sys

CHECK = """
import torch
from sparkdl.engine.tf32 import tf32_allowed

backends = torch.backends
operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]

def switches():
    return [each.fp32_precision for each in (*operations, backends.mkldnn.matmul)]

def check():
    before = switches()
    for is_allowed, precision in [(True, "tf32"), (False, "ieee")]:
        with tf32_allowed(is_allowed):
            assert switches()[:3] == [precision] * 3
            assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == is_allowed
        assert switches() == before

check()
assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("highest", True)
backends.cuda.matmul.fp32_precision = "tf32"
check()
backends.cudnn.conv.fp32_precision = "ieee"
check()
torch.set_float32_matmul_precision("medium")
backends.cudnn.allow_tf32 = False
check()
assert (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32) == ("medium", False)
backends.fp32_precision = "tf32"
check()
with tf32_allowed(False):
    with backends.cudnn.flags(enabled=False):
        pass
    assert switches()[:3] == ["ieee"] * 3
backends.fp32_precision = "ieee"
assert switches()[:3] == ["ieee"] * 3
"""


def test_both_kinds_of_switches_are_set_and_put_back():
    """In a new process, since torch cannot undo all of them."""
    subprocess.run([sys.executable, "-c", CHECK], check=True)
