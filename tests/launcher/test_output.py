"""What a script prints and reports, on its way to the driver."""

import io
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import sparkdl
from sparkdl.gang.script_events import Output
from sparkdl.launcher.backlog import STDERR, STDOUT, Backlog
from sparkdl.launcher.console import Console
from sparkdl.launcher.context import Context
from tests.gang.programs import wait_until
from tests.launcher.launching import launch, printed_by, write_script
from tests.support import refusal


def test_lines_arrive_whole_and_in_order_on_their_own_streams(capsys):
    script = write_script("""
        for number in range(2000):
            print(context.rank, "é", number)
        print(str(context.rank) * 3_000_000)
        print("oh", file=sys.stderr)
        sys.stdout.buffer.write(b"\\xff\\n")
        subprocess.run("echo shell > /dev/stderr", shell=True)
        print("no newline", end="")
    """)
    launch(script, devices=2)
    shown = capsys.readouterr()
    for rank in range(4):
        lines = [f"{rank} é {number}" for number in range(2000)]
        lines += [str(rank) * 3_000_000, "\\xff", "no newline"]
        assert printed_by(f"rank {rank}", shown.out) == lines
        assert printed_by(f"rank {rank}", shown.err) == ["oh", "shell"]


class Reader(io.StringIO):
    """A stdout that keeps nothing, and gives what is written to `take`."""

    def __init__(self, take):
        super().__init__()
        self.write = take


def test_lines_and_progress_bars_arrive_while_the_script_runs(monkeypatch, tmp_path):
    script = write_script("""
        print("line")
        wait_for(sys.argv[1] + "/line")
        print("\\rbar", end="")
        wait_for(sys.argv[1] + "/bar")
    """)
    seen = []

    def answer(text):
        for word in text.split()[2:]:
            seen.append(word)
            (tmp_path / word).touch()

    monkeypatch.setattr(sys, "stdout", Reader(answer))
    launch(script, [tmp_path], clusterSize=1)
    assert seen == ["line", "bar"]


def test_a_flood_waits_neither_for_the_driver_nor_in_its_memory(monkeypatch, tmp_path):
    script = write_script("""
        for _ in range(1000):
            sys.stdout.write(("x" * 99 + "\\n") * 1000)
        Path(sys.argv[1]).touch()
    """)
    counts = []

    def count_once_the_script_has_ended(text):
        wait_until((tmp_path / "done").exists)
        counts.append(text.count(f"[rank 0] {'x' * 99}\n"))

    monkeypatch.setattr(sys, "stdout", Reader(count_once_the_script_has_ended))
    tracemalloc.start()
    try:
        launch(script, [tmp_path / "done"], clusterSize=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(counts) == 1_000_000
    assert peak < 20 << 20


def test_a_full_backlog_says_how_much_it_has_left_out():
    backlog = Backlog(".", most_bytes=20)
    for number in range(5):
        backlog.put(STDOUT, b"line %d\n" % number)
    stdout, stderr = backlog.take()
    assert stdout == b"line 0\nline 1\n"
    assert b"left out 21 bytes" in stderr
    backlog.put(STDERR, b"later\n")
    backlog.close()
    assert backlog.take() == (b"", b"later\n")
    assert backlog.take() is None


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        (["0a\n\nb\r\n"], "[0] a\n[0] \n[0] b\r\n"),
        (["0a", "0b\nc\n"], "[0] ab\n[0] c\n"),
        (["0a", "1b\n", "0c\n"], "[0] a\n[1] b\n[0] c\n"),
        (["0\r1%", "0\r2%\r3%\n"], "\r[0] 1%\r[0] 2%\r[0] 3%\n"),
        (["01%\r", "02%\r", "0\n"], "[0] 1%\r[0] 2%\r\n"),
        (["0\xc3", "0\xa9\n"], "[0] é\n"),
    ],
)
def test_each_line_on_the_screen_has_its_rank(capsys, pieces, shown):
    console = Console()
    for piece in pieces:
        console.show(Output(piece[0], piece[1:].encode("latin-1"), b""))
    assert capsys.readouterr().out == shown


def test_reports_feed_the_progress_line_the_history_and_tensorboard(capsys):
    script = write_script("""
        import numpy as np
        for step in range(1, 4):
            context.report(loss=np.float32(1 / 2**step) + context.rank)
            if context.rank == 0 and step == 2:
                context.report(accuracy=0.75)
        context.report(step=10, accuracy=1)
    """)
    history = launch(script, logDir="events").history
    assert [(row["iteration"], row["loss"], row["logged"]) for row in history] == [
        (1, 0.5, {"rank1/loss": 1.5}),
        (2, 0.25, {"rank1/loss": 1.25, "accuracy": 0.75}),
        (3, 0.125, {"rank1/loss": 1.125}),
        (10, None, {"accuracy": 1, "rank1/accuracy": 1}),
    ]
    assert "Step 10 of rank 0: loss 0.125, accuracy 1\n" in capsys.readouterr().err
    events = EventAccumulator("events").Reload().Tensors("train/loss")
    points = [(each.step, make_ndarray(each.tensor_proto)) for each in events]
    assert points == [(1, 0.5), (2, 0.25), (3, 0.125)]
    titles = {axes.get_title("left") for axes in history.plot().axes}
    assert titles == {"loss", "rank1/loss", "accuracy", "rank1/accuracy"}


def test_steps_that_a_restart_repeats_are_in_the_history_once():
    script = write_script("""
        for step in range(2 * context.restarts, 4 + context.restarts):
            context.report(step=step, loss=context.restarts)
        if not context.restarts:
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    history = launch(script, clusterSize=1).history
    assert [(row["iteration"], row["loss"]) for row in history] == list(enumerate([0, 0, 1, 1, 1]))


def test_what_the_context_cannot_do_is_refused():
    context = Context(0, 1, 0, "", ".", "", None)
    context.report(loss=torch.ones(1, requires_grad=True))
    assert Path("reports.jsonl").read_text() == '{"loss": 1.0}\n'
    for value in ("3", None, [1.0], torch.ones(2)):
        assert "one number for each name, but loss is" in refusal(context.report, loss=value)
    assert "step must be a whole number" in refusal(context.report, step=0.5, loss=1)
    assert "data=df" in refusal(context.rows)
    assert "trim would leave none" in refusal(replace(context, _fewest_rows=0).rows, trim=True)
    assert "only in a program that sparkdl has launched" in refusal(sparkdl.context)
