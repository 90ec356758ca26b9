import logging
import os
import sys

import pytest

from sparkdl.logs import log
from sparkdl.report.events import Plan, Progress, TrainerSummary, Validation
from sparkdl.report.progress import Reporter
from sparkdl.report.timing import PHASES

PLAN = Plan("LeNet", ["cpu", "cpu"], 1, 64, 2, records=1000, first_iteration=0, max_iteration=100)


def run():
    reporter = Reporter()
    reporter.begin(PLAN)
    reporter.report(Progress(10, 2.0, 0.01, 900.0, milestone=False))
    reporter.report(Progress(50, 0.5, 0.01, 1234.0, milestone=True))
    reporter.report(Validation(50, 0, {"accuracy": [0.75]}, None))
    reporter.end(succeeded=True)
    return reporter


def test_plain_lines_without_a_terminal(capsys):
    history = run().history
    assert capsys.readouterr().err.splitlines() == [
        "Training LeNet",
        "  devices:      2 CPU trainers, 1 thread each",
        "  global batch: 256 (64 x iter_size 2 on each trainer)",
        "  length:       100 iterations, 25.6 epochs of 1,000 records",
        "Iteration 50/100: rate 0.01, loss 0.5, 1,234 images/s, 0 s left",
        "Validation at iteration 50: accuracy 0.75",
        "Trained 50 iterations in 0 s.",
    ]
    row = {"iteration": 50, "loss": 0.5, "rate": 0.01, "imagesPerSecond": 1234}
    assert list(history) == [row | {"validation": {"accuracy": [0.75]}}]


@pytest.mark.parametrize(("computing_s", "is_shown"), [(1, True), (0, False)])
def test_the_time_is_split_only_if_the_trainers_took_a_step(capsys, computing_s, is_shown):
    seconds = dict.fromkeys(PHASES, 0) | {"setup": 1, "gradients": computing_s}
    reporter = Reporter()
    reporter.begin(PLAN)
    reporter.report(TrainerSummary(0, "host", 0, 0.0, 0, 0, seconds))
    reporter.end(succeeded=True)
    assert ("Time: " in capsys.readouterr().err) == is_shown


def test_a_bar_on_a_terminal(monkeypatch):
    leader, follower = os.openpty()
    with open(follower, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setenv("TERM", "xterm")
        run()
        terminal.flush()
        shown = ""
        while "Trained" not in shown:
            shown += os.read(leader, 1 << 16).decode(errors="replace")
    os.close(leader)
    assert "| 10/100  loss 2, 900 images/s, 26 s left" in shown
    assert "Iteration 50/100" not in shown


def test_the_log_level_silences_it_and_a_root_handler_does_not_double_it(capsys, monkeypatch):
    log.setLevel(logging.WARNING)
    run()
    log.setLevel(logging.INFO)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    run()
    assert capsys.readouterr().err.count("Training LeNet") == 1


def test_the_time_left_forgets_an_outage(capsys, monkeypatch):
    clock = [0]
    monkeypatch.setattr("sparkdl.report.progress.time.monotonic", lambda: clock[0])
    reporter = Reporter()
    reporter.begin(PLAN)
    reporter.report(Progress(30, 1.0, 0.01, 128.0, milestone=False))
    reporter.rewind(10)
    for clock[0], iteration in ((1000, 20), (1010, 30)):
        reporter.report(Progress(iteration, 1.0, 0.01, 128.0, milestone=True))
    assert "Iteration 30/100: rate 0.01, loss 1, 128 images/s, 70 s left" in capsys.readouterr().err
