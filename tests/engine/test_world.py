"""What an exchange tells the watchdog, and whose fault its errors are."""

import pytest
import torch
import torch.distributed as dist

from sparkdl.engine.accelerator import CPU, Accelerator
from sparkdl.engine.sharding.lockstep import Lockstep
from sparkdl.engine.world import World
from sparkdl.gang.failures import error_report


def test_a_trainer_counts_as_waiting_until_its_device_has_made_the_exchange(monkeypatch):
    """As under NCCL, the call returns at once."""
    stalls = []

    class Queueing(Accelerator):
        queued = "backward pass"

        def wait(self):
            stalls.append((self.queued, world.heartbeat.waiting))

    device = Queueing(torch.device("cpu"), "fp32")
    monkeypatch.setattr(dist, "all_reduce", lambda _: setattr(device, "queued", "all-reduce"))
    world = World(device, size=2)
    world.sum(torch.ones(1))
    assert stalls == [("backward pass", False), ("all-reduce", True)]
    assert not world.heartbeat.waiting


@pytest.mark.parametrize(
    ("kind", "reported"),
    [
        (RuntimeError, "PeerError"),
        (dist.DistBackendError, "PeerError"),
        (dist.DistNetworkError, "PeerError"),
        (torch.OutOfMemoryError, "SparkdlError"),
        (torch.AcceleratorError, "SparkdlError"),
        (NotImplementedError, "SparkdlError"),
    ],
)
def test_only_an_error_of_the_link_is_taken_for_a_lost_trainer(kind, reported):
    with pytest.raises(Exception, match="the cause") as raised, World(CPU, size=2).waiting():
        raise kind("the cause")
    assert error_report(raised.value, rank=0).kind == reported


def test_sharded_trainers_agree_on_their_next_block_while_their_devices_compute(monkeypatch):
    events = []

    class Queueing(Accelerator):
        def wait(self):
            events.append("device")

    world = World(Queueing(torch.device("cpu"), "fp32"), size=2)
    monkeypatch.setattr(dist, "new_group", lambda **_: None)
    monkeypatch.setattr(dist, "all_reduce", lambda *_: events.append(world.heartbeat.waiting))
    Lockstep([], world).enter(0)
    assert events == [True]
