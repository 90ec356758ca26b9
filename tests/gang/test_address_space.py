"""Processes under a limit on their address space, such as Spark sets for its Python workers."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from sparkdl import Trainer
from sparkdl.gang.address_space import explaining_limit
from tests.engine.tasks import Regression, assert_same_state, make_table
from tests.support import refusal


def limit_trainers(monkeypatch, megabytes):
    python = Path("python").absolute()
    python.write_text(f'#!/bin/sh\nulimit -v {megabytes << 10}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))


def test_a_limit_that_torch_cannot_load_under_is_named_and_not_tried_again(monkeypatch, capsys):
    limit_trainers(monkeypatch, 400)
    message = refusal(Trainer(Regression(), devices=2).fit, make_table())
    assert "limited to 400 MB" in message
    assert "Unset spark.executor.pyspark.memory" in message
    assert "Restarting" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_limit_that_leaves_torch_too_little_room_is_refused(monkeypatch):
    script = "import psutil, torch; print(psutil.Process().memory_info().vms >> 20)"
    limit_trainers(monkeypatch, int(subprocess.check_output([sys.executable, "-c", script])) + 1300)
    message = refusal(Trainer(Regression(), devices=2).fit, make_table())
    assert "training needs at least 2,048 MB more" in message


@pytest.mark.slow
def test_a_limit_with_room_changes_nothing(monkeypatch):
    expected = Trainer(Regression(), devices=2).fit(make_table())
    limit_trainers(monkeypatch, 5760)
    assert_same_state(Trainer(Regression(), devices=2).fit(make_table()), expected, 0)


def test_other_errors_are_not_blamed_on_a_limit():
    script = (
        "from sparkdl.gang.address_space import explaining_limit\n"
        "with explaining_limit(): raise ValueError('of its own')"
    )
    command = f'ulimit -v 1000000; exec {sys.executable} -c "$0"'
    shown = subprocess.run(["sh", "-c", command, script], capture_output=True, text=True).stderr
    assert shown.endswith("ValueError: of its own\n")


def test_with_no_limit_a_lack_of_memory_stays_what_it_is():
    assert resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    with pytest.raises(MemoryError), explaining_limit():
        raise MemoryError
