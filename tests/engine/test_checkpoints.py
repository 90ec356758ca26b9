"""A task's checkpoints on the disk: damage, a killed fit's leftovers, and older formats."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from sparkdl.engine import planning
from sparkdl.engine.checkpoint.assembly import FinalModel
from sparkdl.engine.checkpoint.files import STATE, WEIGHTS, Checkpoint
from sparkdl.engine.checkpoint.store import TaskCheckpointStore
from sparkdl.storage.files import Storage
from tests.engine.test_validation import pull
from tests.support import FIXTURES, files_below, killed_at_change, refusal


@pytest.fixture(autouse=True)
def _fits_share_a_subfolder(monkeypatch):
    monkeypatch.setattr(planning, "fingerprint", lambda *_: "fit")


def go_on(folder):
    """Publishes what a fit of four epochs would, and returns the epoch that it went on from."""
    store = TaskCheckpointStore(Storage(), folder, trainers=1)
    start = store.resumed.iteration if store.resumed else 0
    for iteration in range(start + 1, 5):
        store.publish(Checkpoint(iteration, {WEIGHTS: b"weights", STATE: b"state"}))
    store.publish(FinalModel(4, b"weights"))
    return start


def change_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\1")


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("weights.safetensors", change_last_byte, "has changed"),
        ("state.pkl", change_last_byte, "has changed"),
        ("state.pkl", Path.unlink, "is missing"),
        ("checkpoint.json", replacing('"iteration": 4', '"iteration": 3'), "has changed"),
        ("checkpoint.json", replacing('"version": 3', '"version": 4'), "has changed"),
        ("checkpoint.json", replacing("sparkdl-sha", "sparkdl-shb"), "has changed"),
        ("checkpoint.json", lambda path: path.write_bytes(bytes(9)), "cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_written_again(name, damage, cause, capsys):
    go_on("kept")
    damage(Path("kept/iteration-4", name))
    assert go_on("kept") == 3
    assert f"iteration-4 is damaged ({name} {cause}), so it is passed" in capsys.readouterr().err
    assert go_on("kept") == 4


def test_a_fit_goes_on_from_the_checkpoint_before_a_damaged_one():
    weight, _ = pull(checkpointDir="kept")
    change_last_byte(Path("kept/fit/iteration-8/weights.safetensors"))
    resumed_weight, history = pull(checkpointDir="kept")
    assert (resumed_weight, len(history), history.trainers[0]["batches"]) == (weight, 8, 1)


def test_a_fit_whose_checkpoints_are_both_damaged_starts_afresh(capsys):
    go_on("kept")
    for path in Path("kept").rglob("weights.safetensors"):
        change_last_byte(path)
    assert go_on("kept") == 0
    assert "so the fit starts afresh" in capsys.readouterr().err


def test_a_fit_that_is_killed_at_any_moment_leaves_nothing_once_it_has_gone_on():
    go_on("unbroken")
    starts = []
    for count in itertools.count(1):
        with killed_at_change(count):
            go_on("kept")
            break
        starts.append(go_on("kept"))
        assert files_below("kept") == files_below("unbroken"), count
        shutil.rmtree("kept")
    assert starts == sorted(starts)
    assert set(starts) == {0, 1, 2, 3, 4}


def test_a_newer_format_is_refused():
    go_on("kept")
    Path("kept/iteration-4/checkpoint.json").write_text(json.dumps({"version": 4}))
    assert "Upgrade sparkdl" in refusal(go_on, "kept")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_saved_checkpoint_of_each_version_opens(version):
    """It is from the sixth epoch, one after the best."""
    shutil.copytree(FIXTURES / f"version_{version}.checkpoint", "kept/fit")
    weight, history = pull(checkpointDir="kept", monitor="above", patience=2)
    assert weight == pytest.approx(2)
    assert (len(history), history.trainers[0]["batches"]) == (7, 1)
    # It stays readable, in case the one after it is damaged.
    assert Path("kept/fit/checkpoint.json").exists() == (version == 1)
