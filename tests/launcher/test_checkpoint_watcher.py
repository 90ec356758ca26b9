"""Which of a node's files reach the driver, and when. A tenth of a second passes for each look."""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sparkdl.gang.script_events import CheckpointPiece
from sparkdl.launcher import checkpoint_sender
from sparkdl.launcher.checkpoint_sender import CheckpointSender
from sparkdl.launcher.checkpoint_store import ScriptCheckpoints
from sparkdl.launcher.checkpoint_watcher import CheckpointWatcher
from sparkdl.storage.files import Storage
from tests.support import refusal


class Node:
    """A watcher of the folder "node", whose files go to the driver's folder "kept"."""

    def __init__(self, store):
        Path("node").mkdir()
        Path("kills").touch()
        self._store = store
        self._now = 0
        self.writers = []
        self.before_piece = lambda: None
        self._watcher = CheckpointWatcher("node", [os.getpid()], Path("kills"), lambda: self._now)
        self._sender = CheckpointSender(self._watcher, "node", 0, self._emit)

    def _emit(self, event):
        if isinstance(event, CheckpointPiece):
            self.before_piece()
            self._store.add_piece(event)
        else:
            self._store.commit(event)

    def kept(self, looks=3, is_last=False, step_s=0.1):
        for _ in range(looks):
            self._now += step_s
            self._watcher.note_sent(*self._sender.send(self._watcher.look(is_last)))
        return {path: Path(each).read_bytes() for path, each in self._store.files().items()}

    def open(self, name, mode="w"):
        """Returns a process that has written a half of the file, and ends with its input."""
        code = "f = open(*sys.argv[1:]); f.write('half'); f.flush(); print(); sys.stdin.read()"
        command = [sys.executable, "-uc", f"import sys; {code}", f"node/{name}", mode]
        writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        writer.stdout.readline()
        self.writers.append(writer)
        return writer


@pytest.fixture
def node():
    with ScriptCheckpoints(Storage(), "kept") as store:
        node = Node(store)
        yield node
    for writer in node.writers:
        with writer:
            writer.kill()


def write(name, data=b"w"):
    Path("node", name).parent.mkdir(parents=True, exist_ok=True)
    Path("node", name).write_bytes(data)


def log_kill(pid):
    with Path("kills").open("a") as file:
        print(pid, file=file)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("weights", "w" * 100)
    return buffer.getvalue()


@pytest.mark.parametrize("killed", ["writer", "another", None])
def test_a_file_that_is_being_overwritten_keeps_its_last_whole_content(node, killed):
    write("state", b"old")
    assert node.kept() == {"state": b"old"}
    writer = node.open("state")
    assert node.kept(step_s=1) == {"state": b"old"}
    writer.communicate()
    # Word of a kill comes a moment after the kill has closed the file.
    node.kept(looks=1)
    if killed:
        log_kill(writer.pid if killed == "writer" else 1)
    expected = {"state": b"old" if killed == "writer" else b"half"}
    assert node.kept() == expected
    assert node.kept(is_last=True) == expected


def test_quick_writes_before_a_kill_are_kept_unless_they_show_that_they_are_cut(node):
    whole = {"whole.pt": zipped(), "step": b"7"}
    cut = {"cut.pt": zipped()[:90], "empty": b"", "step-2/a/a": b"a", "step-2/b": b""}
    for name, data in (whole | cut).items():
        write(name, data)
    log_kill(1)
    assert node.kept(is_last=True) == whole


def test_a_zip_with_no_end_is_never_taken_for_whole(node):
    write("model.pt", whole := zipped())
    assert node.kept() == {"model.pt": whole}
    write("model.pt", whole[:90])
    assert node.kept(step_s=1) == {"model.pt": whole}
    assert node.kept(is_last=True) == {"model.pt": whole}


def test_a_new_subfolder_goes_as_one_and_the_old_one_stays_until_then(node):
    write("old")
    assert node.kept() == {"old": b"w"}
    Path("node/old").unlink()
    for name in ("a", "b/b", "c", "d"):
        write(f"new/{name}")
        assert list(node.kept(looks=8)) == ["old"]
    assert sorted(node.kept()) == ["new/a", "new/b/b", "new/c", "new/d"]


def test_a_large_file_holds_its_subfolder_while_it_is_written(node):
    write("new/small")
    writer = node.open("new/large")
    os.truncate("node/new/large", 30 << 20)
    assert node.kept(looks=10, step_s=1) == {}
    writer.communicate()
    assert sorted(node.kept(step_s=1)) == ["new/large", "new/small"]


@pytest.mark.parametrize(("mode", "log"), [("w", {}), ("a", {"run/log": b"half"})])
def test_an_open_log_does_not_hold_the_checkpoints_beside_it(node, mode, log):
    Path("node/run").mkdir()
    writer = node.open("run/log", mode)
    write("run/first")
    assert node.kept(looks=5, step_s=0.6) == {"run/first": b"w"} | log
    write("run/second")
    writer.communicate()
    log_kill(writer.pid)
    assert node.kept(is_last=True) == {"run/first": b"w", "run/second": b"w"} | log


def test_a_subfolder_that_gets_a_file_at_every_step_is_held_for_a_minute_at_most(node):
    for step in range(130):
        write(f"samples/{step}")
        kept = node.kept(looks=1, step_s=0.5)
    assert "samples/120" in kept


def test_a_file_that_changes_at_every_step_is_copied_at_times_and_lets_others_be_deleted(node):
    write("old")
    assert node.kept() == {"old": b"w"}
    Path("node/old").unlink()
    for step in range(1, 41):
        write("last", b"w" * step)
        kept = node.kept(looks=1)
    assert list(kept) == ["last"]
    assert len(kept["last"]) > 25


def test_the_cleaning_of_an_executor_deletes_nothing_on_the_driver(node):
    for name in "abcd":
        write(name)
    kept = node.kept()
    assert len(kept) == 4
    for name in "abcd":
        Path("node", name).unlink()
        assert node.kept(looks=10) == kept
    Path("kills").unlink()
    assert "when an executor shuts down" in refusal(node.kept)


def test_a_file_and_a_folder_may_take_each_others_name(node):
    write("model")
    assert node.kept() == {"model": b"w"}
    Path("node/model").unlink()
    write("model/part")
    assert node.kept(looks=5, step_s=0.6) == {"model/part": b"w"}
    shutil.rmtree("node/model")
    write("model", b"again")
    assert node.kept(looks=5, step_s=1) == {"model": b"again"}


def test_a_file_that_changes_while_it_is_sent_is_not_kept_in_part(node, monkeypatch):
    monkeypatch.setattr(checkpoint_sender, "PIECE_BYTES", 2)
    write("state", b"aaaa")
    node.before_piece = lambda: write("state", b"bbbbbb")
    assert node.kept(looks=2) == {}
    node.before_piece = lambda: None
    assert node.kept() == {"state": b"bbbbbb"}


def test_a_subfolder_that_is_deleted_while_it_is_sent_is_not_kept_in_part(node):
    for name in "ab":
        write(f"step-1/{name}")
    node.before_piece = lambda: shutil.rmtree("node/step-1", ignore_errors=True)
    assert node.kept(looks=2, step_s=1.1) == {}
    assert not Path("node/step-1").exists()
