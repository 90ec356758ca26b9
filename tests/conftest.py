import gc
import os
import signal
import sys
import threading
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparkdl.engine.seeds import seed_host_generators
from sparkdl.logs import warn_once
from tests.support import trainer_processes

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """A shell's background jobs ignore interrupts, and several tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The tests' JVMs run too briefly to gain from an optimizing compiler or a parallel collector.
    os.environ.setdefault("_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    # No test may take a TPU, or let torch-xla ask a cloud's metadata server about one.
    os.environ["PJRT_DEVICE"] = "CPU"
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--slow",
        action="store_true",
        help="also run the tests that take minutes or need extra downloads",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("xla") and not find_spec("torch_xla"):
        pytest.skip("needs torch-xla")


@pytest.fixture(autouse=True)
def _seeded():
    """A module's starting weights must not depend on the tests that its worker has run before."""
    seed_host_generators(0)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    warn_once.cache_clear()
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(
            str(tmp_path)
        ):
            del sys.modules[name]
    drafts = [path for path in tmp_path.rglob(".sparkdl-*") if path.suffix == ".tmp"]
    assert not drafts, "a temporary file was left behind"


@pytest.fixture(scope="session")
def _shared_session(tmp_path_factory):
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    mounted = tmp_path_factory.mktemp("viewfs")
    # The JVM keeps the working directory that it starts in.
    os.chdir(tmp_path_factory.mktemp("jvm"))
    session = (
        SparkSession.builder.master("local[4]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.hadoop.fs.viewfs.mounttable.test.link./d", mounted.as_uri())
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def spark(_shared_session):
    """One local[4] session for all tests. viewfs://test/d is a Hadoop-only file system."""
    yield _shared_session
    assert not trainer_processes(), "a trainer outlived its job"


@pytest.fixture(
    scope="module",
    params=[
        "cpu-gloo",
        pytest.param("cuda-gloo", marks=pytest.mark.gpu),
        pytest.param("cuda-nccl", marks=pytest.mark.gpu),
    ],
)
def ranks(request, tmp_path_factory):
    """Three trainers in a process group, on each kind of device and back end."""
    from tests.ranks import Ranks

    device, backend = request.param.split("-")
    with closing(Ranks(tmp_path_factory.mktemp("ranks"), device, backend)) as made:
        yield made


@pytest.fixture(scope="session")
def caffe():
    """The folder of a real Caffe, for the tests that run one."""
    if not os.environ.get("SPARKDL_CAFFE"):
        pytest.skip("SPARKDL_CAFFE does not name an installation of Caffe")
    return Path(os.environ["SPARKDL_CAFFE"])


@pytest.fixture
def loader_threads():
    """Returns the number of sparkdl's threads, once those that are ending have ended."""

    def count():
        gc.collect()
        deadline = time.monotonic() + 5
        while True:
            threads = [each for each in threading.enumerate() if each.name.startswith("sparkdl-")]
            if not threads or time.monotonic() > deadline:
                return len(threads)
            time.sleep(0.01)

    return count
