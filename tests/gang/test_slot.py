"""A slot in a process of its own, as in Spark's worker, which may be killed at any moment."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from sparkdl import Config
from sparkdl.gang.gang import Layout
from sparkdl.gang.local import LocalGang
from sparkdl.gang.scratch import temporary_folder
from sparkdl.report.events import Note
from tests.gang.programs import Clock, Recorder, hang, is_gone, wait_until
from tests.support import refusal

SLOT = """
import pickle, sys
from contextlib import ExitStack, closing
from pathlib import Path
from sparkdl.gang.scratch import temporary_folder
from sparkdl.gang.slot import Slot
from tests.gang.programs import wait_until

spec, program = pickle.load(sys.stdin.buffer)
with closing(Slot(spec, 0)) as slot, ExitStack() as shards:
    folder = shards.enter_context(temporary_folder("scratch"))
    slot.wait_for_gang()
    slot.start(program, folder)
    Path(folder, "shard").write_text("half")
    wait_until(Path("go on writing").exists)
    Path(folder, "shard").write_text("all rows")
    slot.relay(shards.close)
"""


class ProcessGang(LocalGang):
    """Its one slot is the process `slot`."""

    def __init__(self):
        super().__init__(Layout.of(Config(maxRestarts=0), 1 << 20), clock=Clock())
        Path("scratch").mkdir()

    @contextmanager
    def _start(self, listener, spec, program, recovering):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with ExitStack() as stack:
            self.slot = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", SLOT],
                    stdin=subprocess.PIPE,
                    env=environment,
                    start_new_session=True,
                )
            )
            with closing(self.slot.stdin):
                pickle.dump((spec, program), self.slot.stdin)
            # With no slot threads, this only gives the follower something that never ends.
            yield stack.enter_context(
                super()._start(listener, replace(spec, tasks=0), b"", recovering)
            )


def shards():
    return list(Path("scratch").glob("*/shard"))


def test_a_program_loads_while_its_shard_is_written_and_the_shard_goes_after_the_first_meeting():
    def program(worker, attempt):
        rows = Path(worker.shards, "shard").read_text()
        worker.meet({})
        worker.send(Note(f"{rows}, still there: {os.path.exists(worker.shards)}"))

    class MarksItsLoading:
        def __reduce__(self):
            return os.mkdir, ("loaded",)

    class Client(Recorder):
        def program(self):
            call = super().program()
            call.mark = MarksItsLoading()
            return call

        def wants_to_stop(self):
            if Path("loaded").exists():
                Path("go on writing").touch()
            return False

    client = Client(program)
    assert ProcessGang().run(client)
    assert client.notes == ["all rows, still there: False"]


@pytest.mark.parametrize("written", [False, True])
def test_a_killed_slot_leaves_neither_its_shard_nor_its_trainer(written):
    def program(worker, attempt):
        worker.send(Note("running"))
        hang()

    def kill_slot():
        if left:
            gang._clock.now += 1
        elif shards() and written and not client.notes:
            Path("go on writing").touch()
        elif shards():
            left.extend(psutil.Process(gang.slot.pid).children())
            os.killpg(gang.slot.pid, signal.SIGKILL)

    left = []
    gang = ProcessGang()
    client = Recorder(program)
    client.wants_to_stop = kill_slot
    assert refusal(gang.run, client).startswith("the task of rank 0 on ")
    wait_until(lambda: not os.listdir("scratch"))
    assert len(left) == 2
    wait_until(lambda: all(is_gone(each.pid) for each in left))


def test_a_temporary_folder_goes_with_an_error_and_takes_nothing_else():
    Path("a b").mkdir()
    Path("a").touch()
    with ExitStack() as stack:
        stack.enter_context(pytest.raises(ZeroDivisionError))
        folder = stack.enter_context(temporary_folder("a b"))
        Path(folder, "shard").touch()
        raise ZeroDivisionError
    assert sorted(map(str, Path().rglob("*"))) == ["a", "a b"]
