"""What a Python worker checks before it loads a model's function."""

import pickle
import subprocess
import sys
from importlib import import_module

import pytest

from sparkdl.gang.packages import Packages
from sparkdl.spark.checked import Checked
from tests.support import refusal


class Imports:
    """Unpickling it imports a module."""

    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return import_module, (self.name,)


def test_the_function_runs_where_nothing_is_missing():
    sent = pickle.dumps(Checked(reversed, Packages(frozenset({"numpy"}))))
    assert list(pickle.loads(sent)([1, 2])) == [2, 1]


def test_all_missing_packages_are_named_before_the_function_fails_on_one():
    sent = pickle.dumps(Checked(Imports("absent"), Packages(frozenset({"absent", "gone"}))))
    assert "lacks absent, gone, which this job needs" in refusal(list, pickle.loads(sent)([]))


@pytest.mark.slow
def test_a_limit_that_torch_cannot_load_under_is_named():
    script = "import pickle, sys; list(pickle.load(sys.stdin.buffer)([]))"
    command = ["sh", "-c", f'ulimit -v 600000; exec {sys.executable} -c "$0"', script]
    sent = pickle.dumps(Checked(Imports("torch"), Packages()))
    shown = subprocess.run(command, input=sent, capture_output=True).stderr.decode()
    assert "Unset spark.executor.pyspark.memory" in shown
