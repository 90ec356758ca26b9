"""Trainer on a local gang: real processes, with no JVM."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from sparkdl import Trainer
from sparkdl.engine import trainer
from sparkdl.gang.local import LocalGang
from tests.engine.tasks import Recording, assert_same_state, make_table, plain_loop
from tests.engine.test_trainer import Noisy, Scheduled, fit
from tests.support import trainer_processes


@pytest.fixture(autouse=True)
def _no_trainer_is_left():
    yield
    assert not trainer_processes()


def test_two_trainers_on_uneven_shards_equal_a_plain_loop():
    """The shards have 17 and 16 rows, so the second trainer has none in an epoch's last step."""
    table = make_table(33)
    task = Recording(Scheduled())
    model = fit(task, table, devices=2, epochs=2, batchSize=4, accumulate=2, clipGradNorm=0.5)
    steps = task.steps(epochs=2, accumulate=2)
    assert list(map(len, steps)) == [16, 16, 1] * 2
    assert_same_state(model, plain_loop(Scheduled(), table, steps, max_norm=0.5), 1e-5)


class Fragile(Noisy):
    """In its tenth step, the second trainer sends itself the signal that a file is named after."""

    def __init__(self):
        self.folder = Path.cwd()

    def loss(self, model, batch):
        if model.training and dist.get_rank() == 1 and model[1].num_batches_tracked == 9:
            for name in ("SIGKILL", "SIGSTOP"):
                with suppress(FileNotFoundError):
                    (self.folder / name).rename(self.folder / "sent")
                    os.kill(os.getpid(), getattr(signal, name))
        return super().loss(model, batch)


class ImpatientGang(LocalGang):
    """Its clock stands still, but races while the frozen trainer of the second attempt lives."""

    def __init__(self, layout, folder):
        super().__init__(layout, folder, clock=self.time)
        self.now = 0
        self.restarts = []

    def time(self):
        if len(self.restarts) == 1 and not Path("SIGSTOP").exists():
            self.now += 10
        return self.now

    def run(self, client):
        rewind = client.rewind

        def note_restart():
            self.restarts.append(rewind())
            return self.restarts[-1]

        client.rewind = note_restart
        return super().run(client)


def test_a_killed_or_frozen_trainer_costs_no_bit(monkeypatch, capsys):
    params = {"devices": 2, "epochs": 4, "batchSize": 4, "recoveryInterval": 1e-6}
    params |= {"validationIndicatorCol": "held", "monitor": "loss"}
    seen = []
    unbroken = Trainer(Fragile(), callbacks=[seen.append], **params)
    expected = unbroken.fit(make_table())
    assert [row["epoch"] for row in seen] == [1, 2, 3, 4]

    gangs = []

    def make_gang(layout, folder):
        gangs.append(ImpatientGang(layout, folder))
        return gangs[0]

    monkeypatch.setattr(trainer, "LocalGang", make_gang)
    Path("SIGKILL").touch()
    Path("SIGSTOP").touch()
    broken = Trainer(Fragile(), **params)
    assert_same_state(broken.fit(make_table()), expected, 0)
    assert [row["validation"] for row in broken.history] == [
        row["validation"] for row in unbroken.history
    ]
    assert len(gangs[0].restarts) == 2
    assert "iteration 0" not in gangs[0].restarts
    shown = capsys.readouterr().err
    assert "killed by SIGKILL" in shown
    assert "nothing has been heard from" in shown
