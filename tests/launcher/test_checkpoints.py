"""A script's checkpointDir, which no two nodes share."""

import glob
import os
import tempfile
from pathlib import Path

import pytest

from sparkdl.gang.script_events import CheckpointChanged, CheckpointPiece
from sparkdl.launcher.advice import warn_of_drivers_path
from sparkdl.launcher.checkpoint_store import ScriptCheckpoints
from sparkdl.launcher.node_path import claimed_folder
from sparkdl.launcher.script import Script
from sparkdl.storage.files import Storage
from tests.launcher.launching import launch, printed_by, write_script
from tests.support import refusal


def contents(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_after_a_kill_every_node_has_the_whole_files_of_all(capsys, tmp_path):
    script = write_script("""
        import hashlib
        if context.restarts:
            for path in sorted(folder.rglob("*.bin")):
                digest = hashlib.md5(path.read_bytes()).hexdigest()
                print(path.relative_to(folder), digest, path.stat().st_mtime_ns)
            sys.exit()
        path = folder / "state" / f"{context.rank}.bin"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data := os.urandom(3_000_000 * context.rank + 1))
        digest = hashlib.md5(data).hexdigest()
        print(path.relative_to(folder), digest, path.stat().st_mtime_ns, file=sys.stderr)
        Path(f"{sys.argv[1]}/{context.rank}").touch()
        if context.rank != 3:
            time.sleep(600)
        for rank in range(4):
            wait_for(f"{sys.argv[1]}/{rank}")
        half = open(folder / "half.bin", "wb", buffering=0)
        half.write(b"the first half")
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    launch(script, [tmp_path], devices=2)
    shown = capsys.readouterr()
    written = [printed_by(f"rank {rank}", shown.err)[0] for rank in range(4)]
    assert [printed_by(f"rank {rank}", shown.out) for rank in range(4)] == [written] * 4
    assert "the last writing of half.bin in checkpointDir was cut short" in shown.err
    assert "Restarting from 4 files in checkpointDir (restart 1 of 3)" in shown.err


def test_the_drivers_folder_follows_the_scripts_and_starts_the_next_launch(capsys):
    script = write_script("""
        import shutil
        assert os.path.samefile("runs/a", os.environ["SPARKDL_CHECKPOINT_DIR"])
        if context.rank == 1:
            number = len(os.listdir(folder)) and int((folder / "last").read_text())
            (folder / f"step-{number + 1}").mkdir()
            (folder / f"step-{number + 1}/weights").write_text("w")
            (folder / "last").write_text(str(number + 1))
            shutil.rmtree(folder / f"step-{number}", ignore_errors=True)
            Path("forgotten.pt").touch()
    """)
    for _ in range(2):
        launch(script, checkpointDir="runs/a")
    assert contents("runs/a") == {"last": "2", "step-2/weights": "w"}
    assert sorted(os.listdir("runs/a")) == ["last", "step-2"]
    shown = capsys.readouterr().err
    assert "checkpoints:  runs/a, which has 2 files" in shown
    assert "train.py wrote forgotten.pt in its working directory" in shown


def test_rank_0_has_the_same_path_after_a_restart_and_in_the_next_launch(capsys):
    script = write_script("""
        print(os.getcwd(), folder.resolve())
        if context.rank == 0 and not context.restarts:
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    for _ in range(2):
        launch(script, checkpointDir="kept")
    shown = capsys.readouterr().out
    first, *others = printed_by("rank 0", shown)
    assert others == [first] * 3
    assert first not in printed_by("rank 1", shown)
    assert not os.path.exists(first.split()[0])


def test_a_folder_is_claimed_by_one_node_at_a_time_and_starts_empty(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("sparkdl-launch-a/stale").mkdir(parents=True)
    Path("other/file").mkdir(parents=True)
    Path("sparkdl-launch-a-2").symlink_to("other")
    with claimed_folder("a", wait_s=0) as first, claimed_folder("a", wait_s=0.2) as second:
        assert (Path(first).name, Path(second).name) == ("sparkdl-launch-a", "sparkdl-launch-a-3")
        assert os.listdir(first) == []
    assert sorted(os.listdir()) == ["other", "sparkdl-launch-a-2"]
    assert os.listdir("other") == ["file"]


def test_files_in_a_temporary_checkpoint_dir_are_not_deleted_in_silence(capsys):
    launch(write_script('(folder / "model.pt").write_text("w")'), clusterSize=1)
    assert "has left model.pt in its checkpointDir, which is temp" in capsys.readouterr().err


def test_an_argument_with_the_drivers_own_path_is_warned_of(capsys, tmp_path):
    launch(["true", f"--out={tmp_path}/kept/a"], clusterSize=1, checkpointDir="kept")
    assert "Give it the relative path kept." in capsys.readouterr().err


def test_a_name_that_two_nodes_write_is_announced(capsys):
    launch(write_script('(folder / "state").write_text(str(context.rank))'))
    assert "ranks on several executors write state" in capsys.readouterr().err


def test_checkpoints_may_not_lie_around_the_script():
    script = write_script("", "code/train.py")
    for place in (".", "code"):
        assert "a folder of their own" in refusal(launch, script, checkpointDir=place)
    assert "which is a file" in refusal(launch, script, checkpointDir=script)


def test_a_mistyped_command_leaves_the_checkpoints_alone():
    Path("kept").mkdir()
    for number in range(2000):
        Path("kept", str(number)).touch()
    assert 'no program "pyton"' in refusal(launch, ["pyton"], checkpointDir="kept")
    assert len(os.listdir("kept")) == 2000


def test_restored_folders_keep_their_order_in_time_and_a_lost_link_is_announced(capsys):
    script = write_script("""
        if context.restarts:
            print(*(each.name for each in sorted(folder.iterdir(), key=os.path.getmtime)))
            sys.exit()
        for step in (500, 1000, 1500):
            (folder / f"step-{step}").mkdir()
            (folder / f"step-{step}/weights").write_text("w")
            os.utime(folder / f"step-{step}/weights", (step, step))
        (folder / "latest").symlink_to("step-1500")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    launch(script, clusterSize=1)
    shown = capsys.readouterr()
    assert printed_by("rank 0", shown.out) == ["step-500 step-1000 step-1500"]
    assert "latest in checkpointDir is a link to a folder" in shown.err


def test_the_end_of_parameter_servers_is_no_kill():
    script = write_script("""
        if context.rank is None:
            time.sleep(600)
        (folder / "final").mkdir()
        (folder / "final/weights").write_text("w")
        (folder / "final/_SUCCESS").touch()
    """)
    settings = {"distribution": "tensorflow", "parameterServers": 1, "clusterSize": 1}
    launch(script, checkpointDir="kept", **settings)
    assert contents("kept") == {"final/weights": "w", "final/_SUCCESS": ""}


def test_a_new_version_of_a_file_that_was_sent_along_is_not_deleted_in_silence(capsys):
    Path("metrics.json").write_text("old")
    launch(write_script('Path("metrics.json").write_text("newer")'), clusterSize=1)
    assert "wrote metrics.json in its working directory" in capsys.readouterr().err


@pytest.mark.parametrize(("place", "warns"), [("out", False), ("../store/out", True)])
def test_local_mode_says_if_a_folder_only_has_the_name_of_checkpoint_dir(
    capsys, monkeypatch, place, warns
):
    Path("project/out").mkdir(parents=True)
    monkeypatch.chdir("project")
    script = write_script('Path("out/model").write_text("w")')
    launch(script, is_local=True, clusterSize=1, checkpointDir=place)
    assert ("wrote in out, and those files are not copied" in capsys.readouterr().err) == warns


def test_the_driver_writes_only_whole_files_and_only_in_its_folder():
    with ScriptCheckpoints(Storage(), "kept") as store:
        store.add_piece(CheckpointPiece(0, "lost", 0, b"half"))
        store.rewind()
        outside = CheckpointChanged(0, {}, ["../x"], [])
        assert "outside checkpointDir" in refusal(store.commit, outside)
    assert os.listdir("kept") == []


def test_a_file_on_its_way_is_hidden_in_the_drivers_folder():
    with ScriptCheckpoints(Storage(), "out") as checkpoints:
        checkpoints.add_piece(CheckpointPiece(node=0, path="last.pt", offset=0, data=b"half"))
        assert list(contents("out").values()) == ["half"]
        assert glob.glob("out/*") == []
        assert checkpoints.files() == {}


@pytest.mark.parametrize(
    ("argument", "warns"),
    [("../up", True), ("--out=./../up/a", True), ("up", False), ("../upper", False)],
)
def test_a_path_that_leads_to_checkpoints_only_on_the_driver_is_warned_of(argument, warns, capsys):
    script = Script("train.py", Path.cwd(), arguments=[argument])
    warn_of_drivers_path(script, os.path.abspath("../up"), "up")
    assert ("Give it the relative path up." in capsys.readouterr().err) == warns
