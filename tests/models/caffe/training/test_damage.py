"""Snapshots that are damaged, and what a killed run leaves behind."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from sparkdl.engine.checkpoint.base import Checkpointer
from sparkdl.models.caffe.formats.models import parse_model
from tests.support import (
    assert_same_weights,
    files_below,
    killed_at_change,
    make_solver,
    refusal,
    write_project,
)

in_each_format = pytest.mark.parametrize(("kind", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])


def zero_weights(path):
    """The file stays a well-formed model."""
    data = Path(path).read_bytes()
    weights = np.asarray(parse_model(data, path).layers["ip"][0]).tobytes()
    assert weights in data
    Path(path).write_bytes(data.replace(weights, bytes(len(weights))))


def flip_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[-50] ^= 1
    Path(path).write_bytes(data)


@in_each_format
def test_latest_passes_over_damaged_snapshots_and_a_named_one_is_refused(kind, suffix, capsys):
    write_project(snapshot=2, snapshot_format=kind)
    (unbroken := make_solver()).solve()
    zero_weights(f"snap_iter_8.caffemodel{suffix}")
    flip_bit(f"snap_iter_6.solverstate{suffix}")
    messages = {
        8: f"snap_iter_8.caffemodel{suffix} is damaged",
        6: f"snap_iter_6.solverstate{suffix} is damaged",
    }
    for iteration, message in messages.items():
        state = f"snap_iter_{iteration}.solverstate{suffix}"
        assert message in refusal(make_solver, snapshotStateFile=state)

    resumed = make_solver(snapshotStateFile="latest")
    shown = capsys.readouterr().err
    assert all(f"passing over a snapshot: {message}" in shown for message in messages.values())
    assert resumed.iter == 4
    resumed.solve()
    assert_same_weights(resumed.net, unbroken.net)
    assert make_solver(snapshotStateFile="latest").iter == 8


def test_a_state_takes_a_model_of_another_name_and_warns_if_it_differs(capsys):
    write_project()
    make_solver().solve()
    Path("snap_iter_8.caffemodel").rename("moved")
    settings = {"snapshotStateFile": "snap_iter_8.solverstate", "snapshotModelFile": "moved"}
    make_solver(**settings)
    assert "is not the model" not in capsys.readouterr().err
    zero_weights("moved")
    assert make_solver(**settings).iter == 8
    assert "moved is not the model that snap_iter_8.solverstate" in capsys.readouterr().err


@pytest.fixture
def _recovery_snapshot_at_each_step(monkeypatch):
    monkeypatch.setattr(Checkpointer, "is_overdue", True)


@pytest.mark.usefixtures("_recovery_snapshot_at_each_step")
def test_a_run_that_is_killed_at_any_moment_leaves_nothing_once_it_has_gone_on():
    write_project(max_iter=4, snapshot=2)
    settings = {"modelPath": "out/m", "snapshotStateFile": "latest", "keepSnapshots": 1}
    make_solver(**settings).solve()
    Path("out").rename("unbroken")
    for count in itertools.count(1):
        with killed_at_change(count):
            make_solver(**settings).solve()
            break
        make_solver(**settings).solve()
        assert files_below("out") == files_below("unbroken"), count
        assert_same_weights("out/m", "unbroken/m")
        shutil.rmtree("out")
    assert count > 20


@pytest.mark.usefixtures("_recovery_snapshot_at_each_step")
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_fresh_run_deletes_anothers_recovery_snapshot_only_if_it_is_damaged(is_damaged):
    write_project(max_iter=5, snapshot_after_train="false")
    make_solver().solve()
    if is_damaged:
        zero_weights("snap_iter_5.caffemodel")
    write_project(max_iter=2, snapshot_after_train="false")
    make_solver(modelPath="m").solve()
    assert len(list(Path().glob("*snap_iter_5*"))) == (0 if is_damaged else 3)
