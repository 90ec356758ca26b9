"""A standalone cluster of two workers, started as the containers start theirs."""

import multiprocessing
import os
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster import driver
from tests.support import python_path_without_checkout, running

ROOT = Path(__file__).parents[2]
EXECUTOR = "org.apache.spark.executor.CoarseGrainedExecutorBackend"


def end_all(processes):
    found = []
    for top in processes:
        # One that has just been killed may go at any moment.
        with suppress(psutil.NoSuchProcess):
            found += [*psutil.Process(top.pid).children(True), top]
    for process in found:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        process.wait()


class Driver:
    """A process that has a session of its own, which `start(*arguments)` makes."""

    def __init__(self, start, *arguments):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, arguments)

    def submit(self, function, *args, **options):
        """Calls `function(session, ...)` there, in this working directory."""
        return self._pool.submit(driver.call, os.getcwd(), function, args, options)

    def close(self):
        pids = self._pool._processes or ()
        end_all([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])
        self._pool.shutdown()


class Cluster:
    def __init__(self, folder, cores=1):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"spark://127.0.0.1:{port}"
        self.folder = folder
        self._driver = None
        # Without `site`, the executors' Python has the packages but not this checkout.
        self.python = folder / "python"
        packages = sysconfig.get_path("purelib")
        self.python.write_text(
            f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{packages}" exec {sys.executable} -S "$@"\n'
        )
        self.python.chmod(0o755)
        (folder / "nvidia-smi").write_text("#!/bin/sh\nseq 0 1\n")
        (folder / "nvidia-smi").chmod(0o755)
        self.nodes = [self._start("master", "127.0.0.1", "--port", port)]
        # Spark takes each address for a host, and starts a speculative task only on another one.
        self.nodes += [
            self._start("worker", self.url, "--host", host, "--cores", cores, "--memory", "1g")
            for host in ("127.0.0.1", "127.0.0.2")
        ]

    def _start(self, *words):
        (own := self.folder / f"node{len(list(self.folder.iterdir()))}").mkdir()
        environment = os.environ | {
            "PYTHONPATH": python_path_without_checkout(),
            "PATH": os.pathsep.join(
                [str(self.folder), str(Path(sys.executable).parent), os.environ["PATH"]]
            ),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": str(own),
            "SPARK_WORKER_DIR": str(own / "work"),
            "SPARK_DAEMON_JAVA_OPTS": "-XX:TieredStopAtLevel=1 -Dspark.master.rest.enabled=false",
            "CUDA_VISIBLE_DEVICES": "4,5",
        }
        with (own / "log").open("w") as log:
            command = ["bash", ROOT / "docker" / "node", *map(str, words), "--webui-port", "0"]
            return subprocess.Popen(command, cwd=own, env=environment, stdout=log, stderr=log)

    def submit(self, function, *args, **options):
        """As `Driver.submit`, to a driver that the tests share."""
        if self._driver is None:
            self._driver = self.new_driver()
        return self._driver.submit(function, *args, **options)

    def new_driver(self, settings=None):
        """Another application, which is the caller's to close. `settings` add to the usual."""
        return Driver(driver.start, self.url, str(self.python), str(self.folder), settings or {})

    def executors(self):
        # Not every child is one: spark-class at times leaves its subshell behind as a zombie.
        children = [each for node in self.nodes[1:] for each in psutil.Process(node.pid).children()]
        return [jvm for jvm, _ in running(EXECUTOR, children)]

    def end_driver(self):
        if self._driver:
            self._driver.close()
        self._driver = None


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, request):
    """A module may give its workers more cores than one, in WORKER_CORES."""
    cores = getattr(request.module, "WORKER_CORES", 1)
    made = Cluster(tmp_path_factory.mktemp("cluster"), cores)
    yield made
    made.end_driver()
    end_all(made.nodes)
