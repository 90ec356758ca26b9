import subprocess
import sys

import pytest
import torch

from sparkdl.engine.devices import (
    DeviceRequest,
    HostDevices,
    Placement,
    granted_gpus,
    place,
    turn_on_host,
)
from tests.support import make_solver, refusal, write_project

GPU_MODE = DeviceRequest("auto", gpu_mode=True, first_gpu=0)


A, B = HostDevices("a", ["a0", "a1"]), HostDevices("b", ["b0", "b1", "b2"])


def test_trainers_on_one_host_take_different_gpus():
    assert place(GPU_MODE, [A, B, A]) == Placement(["cuda:0", "cuda:0", "cuda:1"], "nccl")
    assert place(DeviceRequest("cuda", False, 1), [A]).devices == ["cuda:1"]
    assert "device_id is 2" in refusal(place, DeviceRequest("cuda", False, 2), [A])


def test_trainers_that_spark_gave_a_gpu_each_see_it_as_their_first():
    granted = [HostDevices("a", ["a1"]), HostDevices("a", ["a0"])]
    assert place(GPU_MODE, granted) == Placement(["cuda:0", "cuda:0"], "nccl")


def test_trainers_that_share_a_gpu_avoid_nccl():
    placed = place(GPU_MODE, [A, A, A])
    assert (placed.devices, placed.backend) == (["cuda:0", "cuda:1", "cuda:0"], "gloo")
    assert "share a GPU on a" in placed.warning


def test_one_host_with_no_gpu_puts_all_on_the_cpu():
    placed = place(GPU_MODE, [A, HostDevices("b", [])])
    assert placed.devices == ["cpu", "cpu"]
    assert "no GPU on b" in placed.warning


def test_sparks_gpu_addresses_go_through_cuda_visible_devices():
    assert granted_gpus(["2"], None) == ["2"]
    assert granted_gpus(["1", "0"], "4, GPU-x") == ["GPU-x", "4"]
    assert granted_gpus(["5"], "4,5") == ["5"]
    assert "discovery script" in refusal(granted_gpus, ["7"], "4,5")


def test_a_gpu_of_which_spark_grants_two_shares_is_named_once():
    assert granted_gpus(["0", "0", "1"], None) == ["0", "1"]
    assert granted_gpus(["1", "1"], "4,5") == ["5"]


def test_workers_of_one_host_take_turns():
    code = "from sparkdl.engine.devices import turn_on_host; print(turn_on_host()[0])"
    own = turn_on_host()[0]
    assert int(subprocess.check_output([sys.executable, "-c", code])) != own


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_gpu_mode_with_no_gpu(caplog):
    write_project(solver_mode="GPU")
    make_solver(accelerator="cpu")
    assert "GPU" not in caplog.text
    make_solver().step(1)
    assert caplog.text.count("there is no GPU") == 1
    assert "finds no GPU" in refusal(make_solver, accelerator="cuda")
