"""The commands as users type them, each in a JVM of its own."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import pyarrow.parquet as pq
import pytest

from tests.support import python_path_without_checkout, write_project

pytestmark = pytest.mark.spark
ROOT = Path(__file__).parents[2]


def run(command, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYSPARK_")} | variables
    return subprocess.run(
        command, shell=isinstance(command, str), env=environment, capture_output=True, text=True
    )


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_its_last_line_repeats_it():
    copytree(ROOT / "sparkdl", "source/sparkdl", ignore=ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        copy(ROOT / name, "source")
    built = run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"])
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(Path("source/dist").iterdir())).extractall("site")
    site = python_path_without_checkout(Path("site").resolve())

    demo = run([sys.executable, "-m", "sparkdl", "demo", "-output", "my demo"], PYTHONPATH=site)
    assert demo.returncode == 0, demo.stderr
    assert float(re.search(r"^accuracy: (.*)", demo.stdout, re.MULTILINE)[1]) > 0.83
    assert not re.search("INFO|WARN|Exception", demo.stderr)

    solver = Path("my demo/solver.prototxt")
    solver.write_text(solver.read_text().replace("max_iter: 800", "max_iter: 30"))
    again = run(demo.stdout.splitlines()[-1], PYTHONPATH=site)
    assert again.returncode == 0, again.stdout + again.stderr
    assert "Iteration 30/30" in again.stdout
    assert " INFO " not in again.stderr
    features = pq.read_table("my demo/out/features")
    assert (features.num_rows, features.column_names) == (
        1000,
        ["SampleID", "hidden", "scores", "label"],
    )


def test_a_failure_is_one_line_and_a_status():
    write_project(net='"gone.prototxt"')
    failed = run([sys.executable, ROOT / "sparkdl_main.py", "--conf", "solver.prototxt", "-train"])
    assert failed.returncode == 1
    (line,) = failed.stderr.splitlines()
    assert line.startswith('Error: solver.prototxt: the net "gone.prototxt" does not exist')


def test_missing_java_is_explained():
    failed = run(
        [sys.executable, "-m", "sparkdl", "-conf", "hdfs:///s", "-train"], JAVA_HOME="/nowhere"
    )
    assert failed.returncode == 1
    assert re.search(r"needs Java .*17.*, and there is none in JAVA_HOME", failed.stderr)
