"""What is decided about XLA before it starts. These tests need neither torch-xla nor a TPU."""

import json
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
from torch import nn

from sparkdl import Trainer
from sparkdl.data.collate import default_collate
from sparkdl.data.padding import padded_length, rounded_lengths
from sparkdl.engine import xla
from sparkdl.engine.coordinator import Coordinator
from sparkdl.engine.devices import DeviceRequest
from sparkdl.engine.tpu_hosts import XlaHost, XlaTrainer, plan_topology
from sparkdl.report.events import Plan
from sparkdl.report.progress import describe_plan
from tests.engine.tasks import Regression, make_table
from tests.support import make_solver, refusal, write_project

#: One of the two hosts of a slice with eight chips.
V4 = XlaHost("TPU", 4, "v4-16", 4, worker=0, host_bounds="1,1,2", chip_bounds="2,2,1")


def on_worker(number, host=V4):
    return XlaTrainer(f"w{number}", f"192.0.2.{number}", host._replace(worker=number))


def test_a_whole_slice_is_joined_in_its_own_order_and_not_the_gangs():
    topology = plan_topology([on_worker(1), on_worker(0)] * 4)
    assert topology.description == "TPU v4-16, 8 chips on 2 hosts, joined as 2 x 2 x 2"
    found = topology.environments
    assert [int(each["CLOUD_TPU_TASK_ID"]) for each in found] == [4, 0, 5, 1, 6, 2, 7, 3]
    assert [int(each["TPU_VISIBLE_CHIPS"]) for each in found] == [0, 0, 1, 1, 2, 2, 3, 3]
    addresses = [f"192.0.2.{host}:{port}" for host in (0, 1) for port in range(8476, 8480)]
    for each in found:
        assert each["TPU_PROCESS_BOUNDS"] == "2,2,2"
        assert each["TPU_PROCESS_ADDRESSES"].split(",") == addresses
        assert addresses[int(each["CLOUD_TPU_TASK_ID"])].endswith(each["TPU_PROCESS_PORT"])


@pytest.mark.parametrize(
    "trainers",
    [
        [on_worker(0)] * 4,
        [on_worker(0)] * 4 + [on_worker(1)] * 3,
        [on_worker(0)] * 4 + [on_worker(0)._replace(host="of another slice")] * 4,
        [on_worker(number, V4._replace(version=3)) for number in (0, 1)] * 4,
    ],
    ids=["a host is missing", "a chip is missing", "two slices", "two cores on a chip"],
)
def test_any_other_trainers_have_a_chip_each_and_exchange_through_their_hosts(trainers):
    topology = plan_topology(trainers)
    assert topology.description.endswith("exchanging through gloo")
    assert topology.environments == [{}] * len(trainers)


def test_hosts_that_cannot_work_together_are_refused():
    assert "w0 has 4 TPU chips for 5 trainers" in refusal(plan_topology, [on_worker(0)] * 5)
    mixed = [on_worker(0), on_worker(1, XlaHost("CPU"))]
    assert "a TPU on w0, but a CPU on w1" in refusal(plan_topology, mixed)


def test_the_gangs_meeting_gives_each_trainer_its_variables_and_the_plan_its_topology():
    class Meeting(Coordinator):
        program = None

    outputs = Mock()
    gang = Mock(layout=Mock(virtual_world_size=8))
    request = DeviceRequest("xla", gpu_mode=None, first_gpu=0)
    meeting = Meeting(gang, request, Plan("net", [], 1, 1, 1, 1, 0, 1), [], outputs)
    common = {"port": 1, "gpus": [], "least_busy": None, "threads": 1, "torch": "2.9.1"}
    trainers = [on_worker(1)] * 4 + [on_worker(0)] * 4
    answer = meeting.meet(json.loads(json.dumps([each._asdict() | common for each in trainers])))
    assert answer["devices"] == ["xla:0"] * 8
    assert answer["environments"] == plan_topology(trainers).environments
    plan, _ = outputs.reporter.begin.call_args.args
    assert "8 XLA trainers" in describe_plan(plan)
    assert "topology:     TPU v4-16, 8 chips on 2 hosts" in describe_plan(plan)


def test_a_host_is_described_by_what_torch_xla_states(monkeypatch):
    stated = {
        "ACCELERATOR_TYPE": "v4-16",
        "WORKER_ID": "1",
        "TPU_PROCESS_BOUNDS": "1,1,2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
    }
    tpu = SimpleNamespace(
        num_available_chips=lambda: 4, get_tpu_env=lambda: stated, version=lambda: 4
    )
    monkeypatch.setattr(xla, "_torch_xla", lambda: None)
    monkeypatch.setitem(sys.modules, "torch_xla._internal.tpu", tpu)
    monkeypatch.delenv("PJRT_DEVICE")
    assert xla.find_host.__wrapped__() == V4._replace(worker=1)
    tpu.num_available_chips = lambda: 0
    assert "there is no TPU" in refusal(xla.find_host.__wrapped__)


@pytest.mark.parametrize(
    "setting",
    [
        {"compile": True},
        {"precision": "tf32"},
        {"updateType": "ASP"},
        {"compression": "fp16"},
        {"sharding": "full"},
        {"activationCheckpointing": True},
    ],
    ids=str,
)
def test_a_setting_that_xla_cannot_follow_is_refused(setting):
    trainer = Trainer(Regression(), accelerator="xla", devices=2, **setting)
    message = refusal(trainer.fit, make_table())
    assert message.startswith("accelerator xla")
    assert next(iter(setting)) in message


def test_a_solvers_graph_and_sparse_gradients_are_refused():
    class Sparse(Regression):
        def model(self):
            return nn.Embedding(3, 2, sparse=True)

    write_project()
    assert "cudaGraph=True" in refusal(make_solver, accelerator="xla", cudaGraph=True)
    assert "sparse=False" in refusal(Trainer(Sparse(), accelerator="xla").fit, make_table())


@pytest.mark.skipif(find_spec("torch_xla") is not None, reason="needs torch-xla to be missing")
def test_the_missing_extra_is_named():
    write_project()
    assert 'the extra "xla"' in refusal(make_solver, accelerator="xla")


def test_only_ragged_arrays_are_padded_further_and_only_where_that_is_asked_for():
    rows = pa.record_batch({"ragged": [[1] * 9, [2]], "even": [[0.5] * 5] * 2})
    with rounded_lengths(True):
        rounded = default_collate(rows)
        assert [padded_length(each, limit=77) for each in (1, 16, 17, 70, 80)] == [
            8,
            16,
            32,
            77,
            80,
        ]
    plain = default_collate(rows)
    assert plain["ragged"].shape == (2, 9)
    assert rounded["ragged"].shape == rounded["ragged_mask"].shape == (2, 16)
    assert rounded["ragged"][rounded["ragged_mask"]].tolist() == [1] * 9 + [2]
    assert rounded["even"].shape == (2, 5)
