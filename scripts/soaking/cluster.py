"""A standalone cluster of two workers and a driver, and the processes that they have started.

Every process is looked for among this one's descendants, so no stranger's can be hit.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from soaking import phases

ROOT = Path(__file__).resolve().parents[2]
_PR_SET_CHILD_SUBREAPER = 36
_EXECUTOR = "org.apache.spark.executor.CoarseGrainedExecutorBackend"
_TRAINER = "sparkdl.gang.worker"
#: The JVMs are short-lived, so these trade their top speed for a quick start.
_JAVA_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def words_of(process: psutil.Process | None) -> list[str]:
    try:
        return process.cmdline() if process else []
    except psutil.NoSuchProcess:
        return []


def parent_of(process: psutil.Process) -> psutil.Process | None:
    try:
        return process.parent()
    except psutil.NoSuchProcess:
        return None


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return list(filter(is_alive, process.children(recursive=True)))
    except psutil.NoSuchProcess:
        return []


def is_trainer(process: psutil.Process | None) -> bool:
    """It is also true of the processes that a trainer has forked."""
    return _TRAINER in words_of(process)


class Cluster:
    def __init__(self, folder: Path, socket_path: str) -> None:
        # A process whose parent has died then stays a descendant of this one, and can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.scratch = folder / "scratch"
        self.driver_log = folder / "driver.log"
        self._folder = folder
        self._environment = os.environ | {
            phases.SOCKET: socket_path,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "scripts")]),
            "PYSPARK_PYTHON": sys.executable,
            "CUDA_VISIBLE_DEVICES": "",
            "JAVA_TOOL_OPTIONS": f"{_JAVA_OPTIONS} -Djava.io.tmpdir={self.scratch}",
            "TMPDIR": str(self.scratch),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": str(self.scratch),
            # By default, the master ends an application that has lost ten executors in a row.
            "SPARK_DAEMON_JAVA_OPTS": (
                "-Dspark.master.rest.enabled=false -Dspark.deploy.maxExecutorRetries=-1"
            ),
        }
        self._nodes: list[psutil.Popen] = []
        self.driver: psutil.Popen | None = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._url = f"spark://127.0.0.1:{self._port}"

    def start(self) -> None:
        self.scratch.mkdir()
        self.driver_log.touch()
        self._start_node("master", ["master", "127.0.0.1", "--port", str(self._port)])
        for name in ("worker1", "worker2"):
            self._start_node(name, ["worker", self._url, "--cores", "1", "--memory", "1g"])

    def submit(self, job: dict) -> None:
        """Starts a driver if there is none."""
        if self.driver is None:
            command = [sys.executable, "-m", "soaking.driver", self._url]
            self.driver = self._start(command, self.driver_log, {})
        self.driver.stdin.write(f"{json.dumps(job)}\n".encode())
        self.driver.stdin.flush()

    def forget_driver(self) -> None:
        """Call this once the driver has died."""
        self.driver.wait()
        self.driver.stdin.close()
        self.driver = None

    def executors(self) -> list[psutil.Process]:
        below = [each for node in self._nodes for each in node.children()]
        return [each for each in below if _EXECUTOR in words_of(each)]

    def trainers(self) -> list[psutil.Process]:
        below = [each for executor in self.executors() for each in descendants(executor)]
        return [each for each in below if is_trainer(each) and not is_trainer(parent_of(each))]

    def strays(self) -> list[psutil.Process]:
        """What should not be there between jobs: orphans, trainers, and folders' cleaners."""
        started = [*self._nodes, self.driver]
        own = psutil.Process()
        return [
            each
            for each in descendants(own)
            if (parent_of(each) == own and each not in started)
            or is_trainer(each)
            or any("/sparkdl-" in word for word in words_of(each)[-1:])
        ]

    def close(self) -> None:
        while remaining := descendants(psutil.Process()):
            for process in remaining:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(remaining, timeout=1)

    def _start_node(self, name: str, words: list[str]) -> None:
        command = ["bash", str(ROOT / "docker" / "node"), *words, "--webui-port", "0"]
        variables = {"SPARK_WORKER_DIR": str(self._folder / name)}
        self._nodes.append(self._start(command, self._folder / f"{name}.log", variables))

    def _start(self, command: list[str], log: Path, variables: dict[str, str]) -> psutil.Popen:
        with log.open("a") as file:
            return psutil.Popen(
                command,
                cwd=self._folder,
                env=self._environment | variables,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
