"""The scripts take too long to run here, but they must keep up with the package's names."""

import runpy
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
PROGRAMS = [
    path
    for path in sorted(SCRIPTS.iterdir())
    if path.is_file() and path.read_text().startswith("#!/usr/bin/env python3")
]


@pytest.fixture(autouse=True)
def _scripts_are_importable(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_a_script_loads(path):
    assert callable(runpy.run_path(str(path))["main"])


def test_every_suite_of_the_benchmark_loads():
    for suite in runpy.run_path(str(SCRIPTS / "benchmark"))["SUITES"]:
        assert callable(runpy.run_module(f"benchmarks.{suite}")["run"])


def test_packing_leaves_out_a_package_and_what_only_it_needs():
    found = {}
    runpy.run_path(str(SCRIPTS / "pack-environment"))["needed"](
        "torchmetrics", set(), found, left_out={"torch"}
    )
    names = {name for name, *_ in found}
    assert {"torchmetrics", "numpy"} <= names
    assert not {"torch", "sympy"} & names
