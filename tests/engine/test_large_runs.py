"""Sharded runs and large checkpoints on a local gang: real processes, with no JVM."""

import os
import shutil
import signal
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from sparkdl import Trainer
from sparkdl.engine import fitting
from sparkdl.engine.checkpoint.assembly import Assembler
from sparkdl.errors import Stopped
from sparkdl.gang.protocol import FilePiece
from sparkdl.storage.large_files import PIECE_BYTES
from tests.engine.tasks import Large, assert_same_state, make_table
from tests.engine.test_sharding import Stack
from tests.support import refusal, trainer_processes

TABLE = make_table(33)
STEPS = {"epochs": 3, "batchSize": 4, "accumulate": 2, "clipGradNorm": 0.5}


@pytest.fixture(autouse=True)
def _no_trainer_is_left():
    yield
    assert not trainer_processes()


class Mortal(Large):
    """If the file "kill" is there, the second trainer dies in the midst of a block's forward."""

    def __init__(self):
        self.order = Path("kill").absolute()

    def model(self):
        model = super().model()
        model[2].register_forward_pre_hook(self.die_if_due)
        return model

    def die_if_due(self, *_):
        has_checkpoint = any(self.order.parent.glob("broken/*/*/checkpoint.json"))
        if (
            dist.is_initialized()
            and dist.get_rank() == 1
            and has_checkpoint
            and self.order.exists()
        ):
            self.order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_large_sharded_model_recovers_from_a_killed_trainer_bit_for_bit(monkeypatch, capsys):
    """No message may be larger than a piece."""
    layout_for = fitting.layout_for
    monkeypatch.setattr(
        fitting, "layout_for", lambda *given: replace(layout_for(*given), message_limit=PIECE_BYTES)
    )
    params = {**STEPS, "epochs": 5, "devices": 2, "sharding": "full", "learningRate": 1e-4}
    params |= {"validationIndicatorCol": "held", "monitor": "loss"}
    expected = Trainer(Mortal(), **params).fit(TABLE)
    Path("kill").touch()
    broken = Trainer(Mortal(), checkpointDir="broken", **params)
    assert_same_state(broken.fit(TABLE), expected, 0)
    shown = capsys.readouterr().err
    assert "killed by SIGKILL" in shown
    assert "Restarting from iteration" in shown
    assert "Restarting from iteration 0" not in shown
    (best,) = Path("broken").glob("*/iteration-10/best.safetensors")
    assert safetensors.torch.load_file(best).keys() == expected.state_dict().keys()


def interrupt(row):
    if row["epoch"] == 1:
        os.kill(os.getpid(), signal.SIGINT)


def test_a_stopped_run_goes_on_with_other_numbers_of_trainers(capsys):
    """Dropout's draws belong to the batches, so they are the same too."""

    expected = Trainer(Stack(), devices=2, **STEPS).fit(TABLE)
    params = {**STEPS, "sharding": "full", "checkpointDir": "kept"}
    with pytest.raises(Stopped):
        Trainer(Stack(), devices=2, callbacks=[interrupt], **params).fit(TABLE)
    shutil.copytree("kept", "copy")
    for devices, folder in ((3, "kept"), (1, "copy")):
        trainer = Trainer(Stack(), devices=devices, **params | {"checkpointDir": folder})
        assert_same_state(trainer.fit(TABLE), expected, 1e-5)
        assert "The run began on 2 trainers, and keeps their batches" in capsys.readouterr().err
        assert 0 < trainer.history.trainers[0]["batches"] < 15 * (2 if devices == 1 else 1)


def test_a_piece_that_is_damaged_on_its_way_is_noticed():
    piece = FilePiece("final", 1, "weights.safetensors", 0, zlib.crc32(b"sent"), b"sand")
    assert "damaged on its way" in refusal(Assembler(None).take, piece)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 2])
def test_a_sharded_language_model_equals_an_unsharded_one(lora):
    import pyarrow as pa

    from tests.models.text.test_generation import training_task
    from tests.models.text.tiny import write_gpt

    source = write_gpt("gpt")
    texts = ["a", "bb b", "c" * 9, "dd", "e e e"]
    table = pa.table({"text": texts, "label": texts[::-1]})
    params = {"devices": 2, "batchSize": 2, "epochs": 2, "optimizer": "sgd", "clipGradNorm": 1}
    expected = Trainer(training_task(source, lora=lora), **params).fit(table)
    params |= {"sharding": "full", "activationCheckpointing": True}
    found = Trainer(training_task(source, lora=lora), **params).fit(table)
    assert_same_state(found, expected, 1e-5)
    start = training_task(source, lora=lora).model()
    assert not all(map(torch.equal, found.parameters(), start.parameters()))
