"""Trainer on Shards."""

import multiprocessing
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from sparkdl import Shards, Task, Trainer
from sparkdl.config import Config
from sparkdl.config.training import TrainingOptions
from sparkdl.data.streams import costs
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.rank_stream import RankStream
from sparkdl.data.streams.streamed_rows import OpenedShards
from sparkdl.engine import trainer_shards
from sparkdl.engine.loader import load_training
from sparkdl.engine.planning import rehearse
from sparkdl.engine.row_facts import RowFacts
from sparkdl.errors import SparkdlError
from tests.data.streams.files import write_parquet, write_tar
from tests.engine.tasks import Recording, Regression, assert_same_state, make_table, plain_loop
from tests.engine.test_recovery import Fragile
from tests.engine.test_trainer import Noisy, Scheduled
from tests.support import refusal, trainer_processes


@pytest.fixture(autouse=True)
def _small_buckets_and_no_cache_left(monkeypatch, tmp_path):
    """In this process, even a few rows go through several windows and through the disk."""
    monkeypatch.setattr(trainer_shards, "StreamOrder", partial(StreamOrder, bucket_bytes=200))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path / "scratch"))
    yield
    assert not trainer_processes()
    assert not list(tmp_path.glob("scratch/sparkdl-cache-*"))


def write_files(folder, table, sizes):
    for number, size in enumerate(sizes):
        part = table.slice(sum(sizes[:number]), size)
        write_parquet(Path(folder, f"{number}.parquet"), part, row_group_size=7)
    return folder


def test_a_fit_trains_on_each_row_once_an_epoch_and_validates_each_once():
    table = make_table(75)
    training = write_files("train", table, [0, 50, 1, 9])
    validation = write_files("val", table.slice(60), [14, 1])
    task = Recording(Scheduled())
    trainer = Trainer(task, epochs=2, batchSize=8, monitor="loss")
    model = trainer.fit(Shards(training, validation=validation, cacheSize="2k"))
    steps = task.steps(epochs=2)
    epochs = [np.concatenate(steps[:8]).tolist(), np.concatenate(steps[8:]).tolist()]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(60))
    assert epochs[0] != epochs[1]
    assert task.batches("validation") == [[list(range(60, 68)), list(range(68, 75))] * 2]
    assert_same_state(model, plain_loop(Scheduled(), table, steps))


class Interrupted(Noisy):
    """It has a collate of its own, so its rows go to forked processes."""

    def loss(self, model, batch):
        if Path("interrupt").exists() and model[1].num_batches_tracked == 13:
            raise KeyboardInterrupt
        return super().loss(model, batch)


def test_a_checkpoint_resumes_with_the_same_batches_and_only_for_the_same_files(capsys):
    shards = Shards(write_files("train", make_table(), [30, 10]), cacheSize="1k")
    params = {"epochs": 3, "batchSize": 4, "transform_thread_per_device": 1}
    expected = Trainer(Interrupted(), **params).fit(shards)
    trainer = Trainer(Interrupted(), checkpointDir="kept", **params)
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(shards)
    Path("interrupt").unlink()
    assert_same_state(trainer.fit(shards), expected, 0)
    assert "Resuming from the checkpoint" in capsys.readouterr().err
    trainer.fit(Shards("train", cacheSize="2k"))
    write_files("train", make_table(seed=1), [30])
    trainer.fit(shards)
    assert capsys.readouterr().err.count("Starting afresh") == 2


def test_one_trainer_gives_several_virtual_ranks_the_batches_that_they_would_have_alone():
    shards = Shards(write_files("train", make_table(203), [200, 3]), cacheSize="2k")
    facts = RowFacts.of_streamed(OpenedShards(shards).columns(None))
    options = TrainingOptions.of({"batchSize": 5})
    job = rehearse(Regression(), options, Config(None, [], devices=3), facts).job

    def steps(rank, size, first_step):
        heartbeat = SimpleNamespace(tick=lambda: None)
        worker = SimpleNamespace(rank=rank, size=size, virtual_world_size=3, heartbeat=heartbeat)
        with (
            trainer_shards.opened_shards(job, worker) as opened,
            closing(load_training(job, opened.training, first_step)) as loader,
        ):
            found = [next(loader) for _ in range(first_step, 30)]
        return [[(each.values["id"].tolist(), each.seed) for each in step] for step in found]

    alone = zip(*(steps(rank, 3, 0) for rank in range(3)), strict=True)
    together = [[batch for batches in step for batch in batches] for step in alone]
    assert steps(0, 1, 9) == together[9:]
    assert steps(3, 4, 29) == [[]]
    first_epoch = [each for step in together[:14] for ids, _ in step for each in ids]
    assert sorted(first_epoch) == list(range(203))


@pytest.mark.slow
def test_a_killed_trainer_costs_no_bit(capsys):
    shards = Shards(write_files("train", make_table(), [39, 1]))
    params = {"devices": 2, "epochs": 4, "batchSize": 4, "recoveryInterval": 1e-6}
    expected = Trainer(Fragile(), **params).fit(shards)
    Path("SIGKILL").touch()
    assert_same_state(Trainer(Fragile(), **params).fit(shards), expected, 0)
    shown = capsys.readouterr().err
    assert "killed by SIGKILL" in shown
    assert "from iteration 0" not in shown


class Parity(Task):
    def model(self):
        return nn.Linear(1, 2)

    def collate(self, rows, training):
        assert rows.schema.names == ["__key__", "png", "cls"]
        values = [[each[0] - 0.5] for each in rows["png"].to_pylist()]
        return torch.tensor(values), torch.tensor(rows["cls"].to_pylist())

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_tars_of_one_class_each_are_learned():
    for label in (0, 1):
        sample = {"png": bytes([label]), "cls": str(label).encode()}
        members = [(f"{key}.{name}", data) for key in range(50) for name, data in sample.items()]
        write_tar(Path(f"tars/{label}.tar"), members)
    trainer = Trainer(Parity(), learningRate=0.3, batchSize=5, transform_thread_per_device=1)
    model = trainer.fit(Shards("tars", "webdataset", cacheSize="30k"))
    assert model(torch.tensor([[-0.5], [0.5]])).softmax(1).diagonal().min() > 0.8


def test_a_bad_row_is_named_by_its_file_and_counts_once(capsys):
    table = make_table()
    labels = pa.array(table["y"].to_numpy(), mask=np.arange(40) == 29)
    shards = Shards(write_files("train", table.set_column(2, "y", labels), [20, 20]))
    message = refusal(Trainer(Regression()).fit, shards)
    assert f'which is row 9 of {Path.cwd()}/train/1.parquet: the column "y" has a null' in message
    Trainer(Regression(), epochs=3, onBadRecord="skip").fit(shards)
    assert "1 bad record" in capsys.readouterr().err


class Picky(Regression):
    def collate(self, rows, training):
        if 39 in rows["id"].to_pylist():
            raise ValueError("not this row")
        return super().collate(rows, training)


@pytest.mark.parametrize("fault", ["in the collate", "in a file"])
def test_a_failed_fit_ends_its_collate_processes_while_its_error_is_kept(fault, monkeypatch):
    def unreadable(*_):
        raise SparkdlError("not this file")

    if fault == "in a file":
        monkeypatch.setattr(RankStream, "read", unreadable)
    shards = Shards(write_files("train", make_table(), [20, 20]))
    before = set(multiprocessing.active_children())
    with pytest.raises(SparkdlError) as kept:
        Trainer(Picky(), batchSize=2).fit(shards)
    assert set(multiprocessing.active_children()) <= before
    assert "not this" in str(kept.value)


def test_what_cannot_work_is_refused():
    write_files("train", make_table(), [20, 20])
    write_parquet(Path("val/0.parquet"), make_table().drop_columns("y"))
    fit = Trainer(Regression()).fit
    assert "cacheSize of Shards must be a size" in refusal(Shards, "train", cacheSize="much")
    assert "format of Shards" in refusal(Shards, "train", "csv")
    assert "path of Shards must be a path" in refusal(Shards, [])
    assert 'val has no column "y"' in refusal(fit, Shards("train", validation="val"))
    assert "among both" in refusal(fit, Shards("train", validation="train/1.parquet"))
    assert "or Shards with validation" in refusal(
        Trainer(Regression(), patience=1).fit, Shards("no")
    )
    with_indicator = Trainer(Regression(), validationIndicatorCol="held")
    assert "Shards(path, validation=...)" in refusal(with_indicator.fit, Shards("train"))


def test_row_groups_that_are_too_large_to_mix_cheaply_earn_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(costs, "_NOTICEABLE_BYTES", 0)
    write_parquet(Path("0.parquet"), make_table(1000))
    rows = OpenedShards(Shards("0.parquet")).columns(None)
    rows.announce(ranks=1)
    assert "times over" not in caplog.text
    rows.announce(ranks=8)
    assert "each epoch reads the files about 8 times over" in caplog.text
