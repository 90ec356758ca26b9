import os
import signal
import threading
from pathlib import Path

import pytest

from sparkdl.errors import Stopped
from sparkdl.models.caffe.training.store import SnapshotStore
from sparkdl.storage.paths import temporary_sibling
from tests.support import assert_same_weights, make_solver, refusal, write_project


def states():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path().glob("snap_*.solverstate"))


def test_keep_snapshots_prunes_only_this_prefix():
    write_project(snapshot=2)
    Path("other_iter_1.solverstate").touch()
    make_solver(keepSnapshots=2).solve()
    assert states() == [6, 8]
    assert len(list(Path().glob("*.caffemodel"))) == 2
    assert Path("other_iter_1.solverstate").exists()


def test_latest_takes_the_newest_whole_snapshot_and_clears_drafts(capsys):
    write_project(snapshot=2)
    (unbroken := make_solver(snapshotStateFile="latest")).solve()
    assert "starts afresh" in capsys.readouterr().err
    Path("snap_iter_8.caffemodel").unlink()
    os.truncate("snap_iter_6.caffemodel", 300)
    Path(temporary_sibling("snap_iter_10.caffemodel")).touch()
    (others := Path(temporary_sibling("other_iter_1.caffemodel"))).touch()
    resumed = make_solver(snapshotStateFile="latest", snapshotModelFile="absent")
    assert resumed.iter == 4
    resumed.solve()
    assert_same_weights(resumed.net, unbroken.net)
    assert list(Path().glob(".sparkdl-*")) == [Path(others.name)]
    others.unlink()


def test_recovery_snapshots_replace_each_other_and_change_nothing(monkeypatch):
    write_project(max_iter=60, snapshot_after_train="false")
    (plain := make_solver(modelPath="m")).solve()
    seen, publish = [], SnapshotStore.publish
    monkeypatch.setattr(
        SnapshotStore, "publish", lambda *args: (publish(*args), seen.append(states()))
    )
    make_solver(modelPath="m", recoveryInterval=1e-6).solve()
    assert_same_weights("m", plain.net)
    assert {len(each) for each in seen[:-1]} == {1}
    assert states() == []


def test_training_goes_on_while_a_snapshot_is_written(monkeypatch):
    write_project(snapshot=5)
    (expected := make_solver()).step(5)
    solver, publish = make_solver(), SnapshotStore.publish

    def slowly(*args):
        for _ in range(3000):
            if solver.iter < 8:
                threading.Event().wait(0.01)
        assert solver.iter == 8
        publish(*args)

    monkeypatch.setattr(SnapshotStore, "publish", slowly)
    solver.step(8)
    assert_same_weights("snap_iter_5.caffemodel", expected.net)


def test_a_snapshot_that_cannot_be_written_fails_the_run():
    write_project(snapshot=1, snapshot_prefix='"db/data.mdb/x"')
    assert "a part of that path is a file" in refusal(make_solver().step, 2)


@pytest.mark.parametrize(
    ("how", "status"), [("file", 0), (signal.SIGTERM, 143), (signal.SIGINT, 130)]
)
def test_stopping_takes_a_snapshot(how, status):
    write_project(max_iter=10**9)
    Path("m.stop").touch()
    solver, handler = make_solver(modelPath="m"), signal.getsignal(signal.SIGINT)

    def ask():
        while solver.iter < 3:
            threading.Event().wait(0.01)
        Path("m.stop").touch() if how == "file" else os.kill(os.getpid(), how)

    threading.Thread(target=ask).start()
    with pytest.raises(Stopped) as stopped:
        solver.solve()
    assert (stopped.value.status, states()) == (status, [solver.iter])
    assert not Path("m.stop").exists()
    assert signal.getsignal(signal.SIGINT) is handler
