import shlex
from contextlib import nullcontext

import pytest

from sparkdl.cli.main import main
from sparkdl.spark import startup


@pytest.fixture
def run(capsys):
    """Runs a command line in this process, and returns what it printed."""

    def run(line, status=0):
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture
def _on_spark(spark, monkeypatch):
    monkeypatch.setattr(startup, "command_session", lambda *_: nullcontext(spark))
