"""A task on a GPU gives what it gives on the CPU."""

import os
import pickle
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch import nn

from sparkdl import Trainer
from sparkdl.engine import coordinator
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.devices import DeviceRequest, Placement
from sparkdl.engine.packing import pack
from tests.engine.tasks import Regression, assert_same_state, make_table
from tests.engine.test_prediction import Calling, predicted, rows_of
from tests.engine.test_recovery import Fragile
from tests.engine.test_trainer import Scheduled, fit

pytestmark = pytest.mark.gpu


def test_a_task_takes_the_gpu_by_itself_and_returns_a_module_on_the_cpu(capsys):
    params = {"epochs": 2, "batchSize": 7, "accumulate": 2, "clipGradNorm": 0.5}
    model = fit(Scheduled(), **params)
    assert "1 GPU trainer" in capsys.readouterr().err
    assert_same_state(model, fit(Scheduled(), accelerator="cpu", **params), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "tf32"},
        {"precision": "bf16"},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_faster_mode_learns_as_the_plain_one_does(settings, capsys):
    def losses(**params):
        trainer = Trainer(Regression(), epochs=3, batchSize=8, learningRate=0.03, **params)
        trainer.fit(make_table())
        return [row["loss"] for row in trainer.history]

    assert losses(accelerator="cuda", **settings) == pytest.approx(
        losses(accelerator="cpu"), rel=0.03
    )
    assert "eagerly" not in capsys.readouterr().err


class Located(Regression):
    def predict(self, model, batch):
        count = len(batch["x"])
        return {"device": [batch["x"].device.type] * count, "process": [os.getpid()] * count}


def predict_as_a_worker_among_many():
    from sparkdl.spark.large_files import SentFiles
    from sparkdl.spark.task_function import SentBundle, TaskFunction

    packed, _ = pack(TaskBundle(Located()), "the task")
    function = TaskFunction(
        bundle=SentBundle(uuid.uuid4().hex, lambda: pickle.dumps(packed), SentFiles({}), None),
        restore=lambda rows: rows,
        column_names=["x"],
        absent=[],
        length_columns=[],
        outputs=pa.schema({"device": pa.string(), "process": pa.int64()}),
        batch_size=4,
        on_bad_record="fail",
        is_users_task=True,
        devices=DeviceRequest("cuda", gpu_mode=None, first_gpu=0),
        threads=None,
        tasks_on_host=1000,
        driver_id=uuid.uuid4().hex,
    )
    (found,) = function(iter([rows_of(1, 2)]))
    assert found.column(0).to_pylist() == ["cuda", "cuda"]
    (process,) = set(found.column(1).to_pylist())
    assert process != os.getpid()
    os.kill(process, signal.SIGKILL)


def test_a_worker_among_many_predicts_on_the_gpu_and_never_opens_a_context():
    pytest.importorskip("pyspark")
    # The third model makes the worker drop the first.
    code = f"""import torch, {__name__} as tests
for _ in range(3):
    tests.predict_as_a_worker_among_many()
assert not torch._C._cuda_hasPrimaryContext(0)"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


class Recurrent(Regression):
    def model(self):
        return nn.ModuleDict(
            {"first": nn.Linear(1, 4), "rnn": nn.GRU(4, 4, 2, dropout=0.5), "last": nn.Linear(4, 1)}
        )

    def loss(self, model, batch):
        steps = model["first"](batch["x"].T[:, :, None])
        outputs = model["last"](model["rnn"](steps)[0][-1])
        return (outputs[:, 0] - batch["y"]).square().mean()


def test_gradients_pass_through_a_frozen_recurrent_layer(capsys):
    """cuDNN has no backward pass for one in evaluation mode, and its dropout must stay off."""
    params = {"epochs": 2, "batchSize": 8, "optimizer": "sgd", "frozenLayers": ["rnn"]}
    on_gpu = fit(Recurrent(), accelerator="cuda", **params)
    assert_same_state(on_gpu, fit(Recurrent(), accelerator="cpu", **params), 1e-5)
    assert "Warning" not in capsys.readouterr().err


def test_a_recurrent_layers_dropout_follows_the_seed():
    """cuDNN keeps a generator of its own for it."""
    params = {"epochs": 2, "batchSize": 8, "accelerator": "cuda"}
    assert_same_state(fit(Recurrent(), **params), fit(Recurrent(), **params), 0)


class Convolving(Regression):
    def model(self):
        first = nn.Conv2d(3, 32, 5)
        second = nn.Conv2d(32, 64, 5)
        return nn.Sequential(first, nn.ReLU(), second, nn.Flatten(), nn.Linear(64 * 24 * 24, 1))

    def loss(self, model, batch):
        images = batch["x"][:, :, None, None] * torch.randn(32, 32, device=batch["x"].device)
        return (model(images)[:, 0] - batch["y"]).square().mean()


def test_convolutions_repeat_bit_for_bit_if_cudnn_is_told_to(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    params = {"data": make_table(1024), "batchSize": 128, "accelerator": "cuda"}
    assert_same_state(fit(Convolving(), **params), fit(Convolving(), **params), 0)
    with Accelerator.of("cuda:0").settings():
        assert torch.backends.cudnn.deterministic
        assert not torch.backends.cudnn.benchmark


def test_two_trainers_share_a_gpu(capsys):
    params = {"epochs": 2, "batchSize": 4, "devices": 2}
    on_gpu = fit(Scheduled(), accelerator="cuda", **params)
    assert "trainers share a GPU" in capsys.readouterr().err
    assert_same_state(on_gpu, fit(Scheduled(), accelerator="cpu", **params), 1e-5)


class FragileOnNccl(Fragile):
    def model(self):
        if dist.is_initialized():
            assert dist.get_backend() == "nccl"
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{dist.get_rank()}"
        return super().model()


def test_trainers_on_nccl_recover_from_a_kill(monkeypatch, capsys):
    monkeypatch.setattr(coordinator, "place", lambda *_: Placement(["cuda:0"] * 2, "nccl"))
    params = {"devices": 2, "epochs": 4, "batchSize": 4, "recoveryInterval": 1e-6}
    expected = fit(FragileOnNccl(), **params)
    Path("SIGKILL").touch()
    assert_same_state(fit(FragileOnNccl(), **params), expected, 0)
    assert "killed by SIGKILL" in capsys.readouterr().err


def test_predictions_come_back_from_the_gpu():
    def outputs(model, batch):
        values = model(batch["x"][:, None])
        return {"value": values, "positive": values[:, 0] > 0, "parts": list(values)}

    rows = rows_of(1, -2, 3)
    on_cpu, _ = predicted(Calling(outputs), rows)
    on_gpu, _ = predicted(Calling(outputs), rows, accelerator=Accelerator.of("cuda:0"))
    assert on_gpu.schema == on_cpu.schema
    torch.testing.assert_close(on_gpu.to_pydict(), on_cpu.to_pydict(), rtol=1e-5, atol=1e-6)


PRECISION_CHECK = """
import torch
from sparkdl.engine.accelerator import Accelerator

def uses_tf32():
    x = torch.full((256, 256), 1 + 2**-12, device="cuda")
    images = x.view(1, 256, 16, 16).repeat(32, 1, 1, 1)
    eye = torch.eye(256, device="cuda")
    filters = torch.nn.functional.pad(eye[:, :, None, None], (1, 1, 1, 1))
    results = (x @ eye, torch.conv2d(images, filters))
    return [bool(each.max() < 1 + 2**-13) for each in results]

{choice}
before = uses_tf32()
with Accelerator.of("cuda:0", "fp32").settings():
    assert uses_tf32() == [False, False]
assert uses_tf32() == before
with Accelerator.of("cuda:0", "tf32").settings():
    assert uses_tf32() == [True, True]
assert uses_tf32() == before
"""


@pytest.mark.parametrize(
    "choice",
    [
        "",
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_the_precision_holds_whatever_the_caller_has_told_torch(choice):
    """Each choice is made in a new process, since torch cannot undo all of them."""
    code = PRECISION_CHECK.format(choice=choice)
    subprocess.run([sys.executable, "-c", code], check=True)


class Wide(Regression):
    """Its batches are large enough for the side stream, and its collate runs in other processes."""

    def collate(self, rows, training):
        batch = super().collate(rows, training)
        return batch | {"x": batch["x"][:, :, None].repeat(1, 1, 4096)}

    def loss(self, model, batch):
        return super().loss(model, batch | {"x": batch["x"].mean(2)})


def test_large_batches_reach_the_gpu_whole():
    params = {"epochs": 3, "batchSize": 8, "optimizer": "sgd", "validationIndicatorCol": "held"}
    on_gpu = fit(Wide(), accelerator="cuda", **params)
    assert_same_state(on_gpu, fit(Wide(), accelerator="cpu", **params), 1e-5)
