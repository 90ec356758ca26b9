import subprocess
import sys
import uuid
from unittest.mock import Mock

import pytest
import torch

from sparkdl import Config
from sparkdl.engine import joining
from sparkdl.engine.coordinator import Coordinator
from sparkdl.engine.cuda import CudaAccelerator
from sparkdl.engine.devices import (
    DeviceRequest,
    HostDevices,
    Placement,
    granted_gpus,
    place,
)
from sparkdl.engine.seats import Seat
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.planning import plan_training
from sparkdl.report.events import Plan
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


@pytest.mark.parametrize("visible", ["1,2,3", "3,1,2", "0,2,4", "2,1,0"])
def test_different_addresses_are_different_gpus_whichever_the_discovery_script_gives(visible):
    entries = visible.split(",")
    assert [granted_gpus([each], visible)[0] for each in entries] == entries
    by_position = [granted_gpus([each], visible)[0] for each in "012"]
    assert sorted(by_position) == sorted(entries)


def test_processes_of_one_host_spread_over_its_gpus():
    gpus = [uuid.uuid4().hex for _ in range(2)]
    first = Seat(gpus)
    code = f"from sparkdl.engine.seats import Seat; print(Seat({gpus}).device, end='')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == gpus[1]
    # That process has ended, and its seat is free again.
    seats = [first, *(Seat(gpus) for _ in range(3))]
    assert [seat.device for seat in seats] == gpus * 2
    first.move_to(gpus[1])
    seats.append(Seat(gpus[::-1]))
    assert seats[-1].device == gpus[0]
    for seat in seats:
        seat.close()


def test_a_job_passes_over_busy_gpus_unless_its_solver_names_one():
    trainers = [B._replace(least_busy="b2"), B._replace(least_busy="b1")]
    assert place(GPU_MODE, trainers).devices == ["cuda:1", "cuda:2"]
    assert place(GPU_MODE, trainers[:1] * 2) == Placement(["cuda:2", "cuda:0"], "nccl")

    def request_of(**solver):
        write_project(solver_mode="GPU", **solver)
        return plan_training(Inputs(Config(protoFile="solver.prototxt")), None).devices

    assert place(request_of(), trainers[:1]).devices == ["cuda:2"]
    assert place(request_of(device_id=0), trainers[:1]).devices == ["cuda:0"]


def test_jobs_that_run_side_by_side_get_a_gpu_each(monkeypatch):
    """Each joins as a search's trial does, on a host with made-up GPUs."""
    host = HostDevices("host", [uuid.uuid4().hex for _ in range(3)])
    monkeypatch.setattr(joining, "local_devices", lambda _: host)
    monkeypatch.setattr(joining, "local_memory", lambda _: {})
    monkeypatch.setattr(CudaAccelerator, "claim", lambda _: None)

    class Trial(Coordinator):
        program = None

    def join():
        trial = Trial(Mock(), GPU_MODE, Plan("net", [], 1, 1, 1, 1, 0, 1), [], Mock())
        worker = Mock(rank=0, size=1, meet=lambda facts: trial.meet([facts]))
        return joining.joined_world(worker, GPU_MODE)

    with join() as first:
        with join() as second, join() as third:
            assert [each.device.index for each in (first, second, third)] == [0, 1, 2]
        with join() as next_one:
            assert next_one.device.index == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_gpu_mode_with_no_gpu(caplog):
    write_project(solver_mode="GPU")
    make_solver(accelerator="cpu")
    assert "GPU" not in caplog.text
    make_solver().step(1)
    assert caplog.text.count("there is no GPU") == 1
    assert "finds no GPU" in refusal(make_solver, accelerator="cuda")
