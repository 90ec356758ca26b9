"""How a launch ends."""

import os
import signal
import threading
from pathlib import Path

import pytest

from sparkdl.errors import ProgramFailed, Stopped
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.gang import StartedSlots
from sparkdl.gang.script_events import Exited
from sparkdl.launcher.exits import failure_error
from tests.gang.programs import wait_until
from tests.launcher.launching import launch, launched_processes, printed_by, write_script
from tests.support import refusal, trainer_processes

#: It starts a daemon, which has left both its process group and its parent.
DAEMON = 'subprocess.run(["setsid", "sh", "-c", "sleep 600 &"])'


def when_exists(path, action):
    def wait_and_act():
        wait_until(path.exists)
        action()

    threading.Thread(target=wait_and_act, daemon=True).start()


def test_a_scripts_own_error_ends_all_ranks_and_is_not_tried_again(capsys, tmp_path):
    script = write_script(f"""
        {DAEMON}
        if context.rank == 0:
            print("waiting")
            Path(sys.argv[1]).touch()
            time.sleep(600)
        wait_for(sys.argv[1])
        print("step 1")
        print("no such file: café.csv", file=sys.stderr)
        sys.exit(3)
    """)
    with pytest.raises(ProgramFailed) as caught:
        launch(script, [tmp_path / "started"])
    assert not launched_processes(tmp_path)
    assert caught.value.exitStatus == 3
    assert str(caught.value) == (
        f"train.py failed: rank 1 on {os.uname().nodename} exited with status 3.\n"
        "Its last lines on stdout:\n  step 1\nIts last lines on stderr:\n  no such file: café.csv"
    )
    shown = capsys.readouterr()
    assert printed_by("rank 0", shown.out) == ["waiting"]
    assert "Restarting" not in shown.err


def test_the_first_cause_is_shown_even_if_its_peer_exits_before_it():
    script = write_script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if context.rank == 1:
            dist.destroy_process_group()
            time.sleep(4)
            sys.exit(3)
        dist.barrier()
    """)
    first, *_, last = refusal(launch, script).splitlines()
    assert "rank 1 on" in first
    assert "status 3" in first
    assert last.startswith("Also, rank 0 on")


def test_a_rank_that_has_raised_and_is_slow_to_exit_is_named(tmp_path):
    script = write_script("""
        import atexit
        if context.rank == 1:
            atexit.register(lambda: (Path(sys.argv[1]).touch(), time.sleep(600)))
            raise KeyError("label")
        wait_for(sys.argv[1])
        sys.exit(2)
    """)
    message = refusal(launch, script, [tmp_path / "raised"])
    assert message.endswith("Also, rank 1 had not yet exited after this: KeyError: 'label'")


def test_a_rank_that_fails_while_the_gang_leaves_its_executor_is_no_cause(
    capsys, monkeypatch, tmp_path
):
    script = write_script("""
        if not context.restarts:
            if context.rank == 1:
                Path(sys.argv[1]).touch()
                sys.exit(1)
            time.sleep(600)
    """)
    started = tmp_path / "started"

    def reason_to_move(_):
        if not started.exists():
            return None
        started.unlink()
        return "an executor is being decommissioned."

    monkeypatch.setattr(StartedSlots, "reason_to_move", reason_to_move)
    launch(script, [started])
    assert "decommissioned.\nRestarting" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("statuses", "exit_status"),
    [([1, -9], None), ([137], None), ([-15], None), ([-11, 1], 139), ([2, -6], 2), ([200], 200)],
)
def test_only_a_kill_from_outside_is_tried_again(statuses, exit_status):
    failures = [Exited(f"rank {at}", "a", status, [], []) for at, status in enumerate(statuses)]
    error = failure_error("train.py", failures)
    assert isinstance(error, RetryableError) == (exit_status is None)
    assert getattr(error, "exitStatus", None) == exit_status


def test_restarts_are_counted_and_end_at_max_restarts(capsys):
    script = write_script("""
        print(context.restarts, os.environ["TORCHELASTIC_RESTART_COUNT"])
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    with pytest.raises(ProgramFailed) as caught:
        launch(script, clusterSize=1, maxRestarts=2)
    assert caught.value.exitStatus == 137
    message = str(caught.value)
    assert "was killed by SIGKILL" in message
    assert "gave up after 2 restarts" in message
    assert printed_by("rank 0", capsys.readouterr().out) == ["0 0", "1 1", "2 2"]


@pytest.mark.parametrize("victim", ["trainer", "guard"])
def test_a_scripts_processes_end_with_one_of_ours_that_is_killed(capsys, tmp_path, victim):
    script = write_script(f"""
        if not context.restarts:
            {DAEMON if victim == "trainer" else 'subprocess.Popen(["sleep", "600"])'}
            Path(sys.argv[1]).touch()
            time.sleep(600)
    """)

    def kill():
        trainer = trainer_processes()[0]
        (guard,) = [each for each in trainer.children() if "guard" in each.cmdline()[-2]]
        {"trainer": trainer, "guard": guard}[victim].kill()

    when_exists(tmp_path / "started", kill)
    launch(script, [tmp_path / "started"], clusterSize=1)
    assert capsys.readouterr().err.count("Restarting") == 1


@pytest.mark.parametrize(("program", "status"), [("train.py", 143), ("run.sh", 0)])
def test_an_interrupt_lets_the_script_save_and_then_stops(tmp_path, program, status):
    Path("run.sh").write_text('#!/bin/sh\npython train.py "$@"\necho done\n')
    Path("run.sh").chmod(0o755)
    write_script(f"""
        def save(*_):
            with open(folder / "last", "w") as file:
                time.sleep(1)
                file.write("saved")
            os._exit({status})
        signal.signal(signal.SIGTERM, save)
        {DAEMON}
        Path(sys.argv[1]).touch()
        time.sleep(600)
    """)
    when_exists(tmp_path / "started", lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Stopped, match="starts with the files in kept") as caught:
        launch(program, [tmp_path / "started"], clusterSize=1, checkpointDir="kept")
    assert caught.value.status == 130
    assert Path("kept/last").read_text() == "saved"
    assert not launched_processes(tmp_path)


def test_a_second_interrupt_does_not_wait_for_a_script_that_ignores_the_first(tmp_path):
    script = write_script("""
        signal.signal(signal.SIGTERM, lambda *_: Path(sys.argv[2]).touch())
        Path(sys.argv[1]).touch()
        time.sleep(600)
    """)
    for name in ("started", "asked"):
        when_exists(tmp_path / name, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        launch(script, [tmp_path / "started", tmp_path / "asked"], clusterSize=1)
    assert not isinstance(caught.value, Stopped)


@pytest.mark.slow
def test_a_rank_that_ignores_the_request_to_end_is_killed(tmp_path):
    script = write_script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if context.rank == 0:
            Path(sys.argv[1]).touch()
            time.sleep(600)
        wait_for(sys.argv[1])
        sys.exit(3)
    """)
    assert "status 3" in refusal(launch, script, [tmp_path / "started"])


@pytest.mark.slow
def test_a_silent_script_may_outlast_the_timeout_but_a_frozen_trainer_may_not(capsys, tmp_path):
    script = write_script("""
        time.sleep(6)
        if not context.restarts:
            Path(sys.argv[1]).touch()
            time.sleep(600)
    """)

    when_exists(tmp_path / "slept", lambda: trainer_processes()[0].suspend())
    launch(script, [tmp_path / "slept"], clusterSize=1, timeout=4)
    shown = capsys.readouterr().err
    assert "nothing has been heard from rank 0" in shown
    assert shown.count("Restarting") == 1


@pytest.mark.parametrize("is_local", [False, True])
def test_a_failure_on_executors_tells_of_files_that_were_not_sent_or_are_lost(capsys, is_local):
    command = ["env", "python", write_script('Path("model.pt").touch(); open("labels.csv")')]
    message = refusal(launch, command, is_local=is_local, clusterSize=1)
    assert message.startswith("train.py failed")
    assert ("its folder in `files`" in message) != is_local
    assert ("wrote model.pt" in capsys.readouterr().err) != is_local


def test_a_program_that_is_not_installed_is_named():
    assert 'there is no program "trainn"' in refusal(launch, ["trainn", "--fast"])


def test_a_program_that_cannot_be_run_says_why():
    Path("train").write_text("#!/no/such/interpreter\n")
    Path("train").chmod(0o755)
    message = refusal(launch, "train")
    assert "status 126" in message
    assert "./train cannot be run" in message


def test_a_return_value_that_cannot_be_pickled_is_named():
    message = refusal(launch, lambda: (each for each in "ab"), clusterSize=1)
    assert "return value cannot be pickled: cannot pickle 'generator' object" in message
