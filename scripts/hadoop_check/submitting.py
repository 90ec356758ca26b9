"""Submits applications to YARN, and watches them."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hadoop_check import settings
from hadoop_check.downloads import SPARK_HOME, hadoop_home
from hadoop_check.servers import Servers, kill, kill_tree, wait_for

_LIMIT_S = 1800
_ENDED = ("FINISHED", "FAILED", "KILLED")


class CheckFailed(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)


class Application:
    def __init__(self, servers: Servers, name: str, submit: subprocess.Popen[bytes]) -> None:
        self._servers = servers
        self._name = name
        self._submit = submit
        self._id: str | None = None

    def report(self) -> dict[str, Any]:
        """Returns what the resource manager knows of it, which at first is nothing."""
        listed = self._servers.ask("yarn_web", "ws/v1/cluster/apps")["apps"] or {}
        return next((each for each in listed.get("app", ()) if each["name"] == self._name), {})

    def container_logs(self) -> list[Path]:
        """Returns the folder of each container that has started, in the order of their names."""
        self._id = self._id or self.report().get("id")
        folders = self._servers.folder.glob(f"node*/logs/{self._id}/container_*")
        return sorted(folders, key=lambda folder: folder.name)

    def output(self) -> str:
        """Returns what spark-submit has printed, and then the drivers of cluster mode."""
        files = [self._servers.folder / f"{self._name}.log"]
        files += [folder / "stdout" for folder in self.container_logs()]
        return "".join(file.read_text(errors="replace") for file in files if file.exists())

    def wait_for_output(self, pattern: str) -> None:
        def is_printed() -> bool:
            require(self._submit.poll() is None, f'the job ended before "{pattern}".')
            return re.search(pattern, self.output()) is not None

        wait_for(is_printed, f'"{pattern}"', _LIMIT_S)

    def kill_container(self, container: str) -> None:
        """Kills all the processes of one of its containers, as the loss of a machine does."""
        running = self._servers.container_processes()
        processes = [process for process, name in running.items() if name == container]
        require(processes, f"{container} has no processes to kill.")
        kill(processes)
        print(f"  Killed the {len(processes)} processes of {container}.", flush=True)

    def finish(self, succeeds: bool = True) -> str:
        """Waits for its end, checks that it has left no process, and returns its output."""
        status = self._submit.wait(_LIMIT_S)
        require((status == 0) == succeeds, f"spark-submit exited with {status}.")
        wait_for(lambda: self.report()["state"] in _ENDED, "YARN to end the application", 120)
        final = self.report()["finalStatus"]
        require(final == ("SUCCEEDED" if succeeds else "FAILED"), f"YARN says that it {final}.")
        wait_for(lambda: not self._servers.container_processes(), "the containers to end", 120)
        return self.output()


@contextmanager
def submitted(
    servers: Servers, archive: str, mode: str, arguments: Sequence[object]
) -> Iterator[Application]:
    """Runs spark-submit in an empty folder. If the block fails, the job's output is printed."""
    name = f"job-{time.time_ns()}"
    (folder := servers.folder / name).mkdir()
    environment = settings.environment(servers.folder)
    environment["PYSPARK_PYTHON"] = "./environment/python"
    if mode == "client":
        environment["PYSPARK_DRIVER_PYTHON"] = sys.executable
        environment["HADOOP_HOME"] = str(hadoop_home())
    command = [SPARK_HOME / "bin/spark-submit", "--master", "yarn", "--deploy-mode", mode]
    command += ["--name", name, "--archives", f"{archive}#environment", *map(str, arguments)]
    with (servers.folder / f"{name}.log").open("w") as log:
        submit = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT
        )
    application = Application(servers, name, submit)
    try:
        yield application
    except Exception:
        print(application.output()[-4000:], flush=True)
        raise
    finally:
        kill_tree(submit)
        # YARN would go on with a job whose spark-submit has gone, and leave no room for the next.
        report = application.report()
        if report and report["state"] not in _ENDED:
            path = f"ws/v1/cluster/apps/{report['id']}/state?user.name={report['user']}"
            servers.ask("yarn_web", path, "PUT", {"state": "KILLED"})
