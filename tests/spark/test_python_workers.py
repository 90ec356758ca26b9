"""Which device a Python worker's model is on. These tests make up GPUs, and need no JVM."""

import uuid
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from sparkdl.engine.devices import DeviceRequest, HostDevices
from sparkdl.engine.seats import Seat
from sparkdl.spark import python_workers
from sparkdl.spark.python_workers import load_once, shared_process, task_device

REQUEST = DeviceRequest("auto", gpu_mode=None, first_gpu=0)


@pytest.fixture
def gpus(monkeypatch):
    made_up = [uuid.uuid4().hex for _ in range(3)]
    monkeypatch.setattr(python_workers, "local_devices", lambda _: HostDevices("host", made_up))
    monkeypatch.setattr(python_workers, "_loaded", {})
    monkeypatch.setattr(python_workers, "_seats", {})
    monkeypatch.setattr(python_workers, "local_memory", lambda count: {"gpus": [2 << 30] * count})
    return made_up


def test_a_cached_model_follows_the_gpu_of_each_task(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3")
    loads = []

    def load(device):
        loads.append(device.index)
        return device.index

    def run_task(address):
        granted = {"gpu": SimpleNamespace(addresses=[address])}
        context = SimpleNamespace(resources=lambda: granted)
        monkeypatch.setattr(python_workers.TaskContext, "get", lambda: context)
        return load_once("model", task_device(REQUEST, warns=False), load, threads=None)

    assert [run_task(address) for address in "22313"] == [1, 1, 2, 0, 2]
    assert loads == [1, 2, 0, 2]
    assert len(python_workers._loaded) == 1


def test_a_worker_with_no_grant_takes_the_least_busy_gpu_and_stays_there(gpus):
    other = Seat(gpus)
    assert task_device(REQUEST, warns=False) == torch.device("cuda:1")
    other.close()
    assert task_device(REQUEST, warns=False) == torch.device("cuda:1")


def test_no_more_workers_open_a_gpu_than_its_memory_holds(gpus, caplog):
    others = [Seat(gpus) for _ in range(6)]
    assert task_device(REQUEST, warns=False) == torch.device("cpu")
    assert "some tasks predict on the CPU" in caplog.text
    others[4].close()
    assert task_device(REQUEST, warns=False) == torch.device("cuda:1")


def test_a_worker_that_is_told_to_take_a_gpu_takes_a_crowded_one_with_a_warning(gpus, caplog):
    others = [Seat(gpus) for _ in range(7)]
    assert task_device(DeviceRequest("cuda", None, 0), warns=False) == torch.device("cuda:1")
    assert "spark.task.cpus" in caplog.text
    assert "CPU" not in caplog.text
    for seat in others:
        seat.close()


def shared_processes(monkeypatch, workers, model_bytes):
    """What each of that many workers is told, when all of them run at once on GPUs of 24 GiB."""
    monkeypatch.setattr(python_workers, "local_memory", lambda count: {"gpus": [24 << 30] * count})
    seats = []
    found = []
    for _ in range(workers):
        seats.append({})
        monkeypatch.setattr(python_workers, "_seats", seats[-1])
        assert task_device(REQUEST, warns=False, can_share=True).type == "cuda"
        found.append(shared_process(REQUEST, model_bytes, tasks=workers))
    return found


@pytest.mark.parametrize(
    ("model_bytes", "for_each_gpu"), [(100 << 20, 4), (4 << 30, 2), (14 << 30, 1)]
)
def test_many_workers_share_as_many_processes_as_suit_the_gpus(
    gpus, monkeypatch, model_bytes, for_each_gpu
):
    workers_of = Counter(shared_processes(monkeypatch, 96, model_bytes))
    assert set(workers_of) == {f"{gpu}-{number}" for gpu in gpus for number in range(for_each_gpu)}
    assert len(set(workers_of.values())) == 1


def test_a_few_workers_run_a_small_model_themselves(gpus, monkeypatch):
    assert shared_processes(monkeypatch, 12, 100 << 20) == [None] * 12


@pytest.mark.parametrize(("task_cpus", "shares"), [(1, True), (8, False)])
def test_on_a_cluster_the_hosts_cores_say_how_many_tasks_run(gpus, monkeypatch, task_cpus, shares):
    monkeypatch.setattr(python_workers, "usable_cores", lambda: 16)
    context = SimpleNamespace(resources=dict, cpus=lambda: task_cpus)
    monkeypatch.setattr(python_workers.TaskContext, "get", lambda: context)
    assert (shared_process(REQUEST, 100 << 20, tasks=None) is not None) == shares


def test_a_worker_runs_the_model_itself_on_a_granted_gpu_or_on_the_cpu(gpus, monkeypatch):
    granted = {"gpu": SimpleNamespace(addresses=["0"])}
    with monkeypatch.context() as patch:
        context = SimpleNamespace(resources=lambda: granted)
        patch.setattr(python_workers.TaskContext, "get", lambda: context)
        assert shared_process(REQUEST, 1 << 30, tasks=96) is None
    monkeypatch.setattr(python_workers, "local_devices", lambda _: HostDevices("host", []))
    assert shared_process(REQUEST, 1 << 30, tasks=96) is None
