"""Runs an image's containers with buildah, which needs no daemon. They use this host's network."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

#: How long anything may take to start or to finish.
LIMIT_S = 900


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def output_of(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + LIMIT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {LIMIT_S} s for {what}")
        time.sleep(1)


class Program:
    """A process whose output goes to `log`. Closing it ends all that it has started."""

    def __init__(self, command: Sequence[object], log: Path, **options: object) -> None:
        self.log = log
        with log.open("w") as file:
            words = list(map(str, command))
            self.process = psutil.Popen(
                words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
            )

    def close(self) -> None:
        if self.process.poll() is None:
            with suppress(psutil.Error):
                self._kill()
        self.process.wait()

    def _kill(self) -> None:
        for process in (*self.process.children(recursive=True), self.process):
            process.kill()


class Container(Program):
    """It runs the image's entry point, as the image's user, on a root folder of its own."""

    def __init__(
        self,
        image: str,
        arguments: Sequence[object],
        log: Path,
        environment: Mapping[str, str],
        mounts: Mapping[str, Path] | None = None,
        hosts: Mapping[str, str] | None = None,
    ) -> None:
        """`mounts` has a folder for each path inside, and `hosts` an address for each name."""
        self._name = output_of("buildah", "from", "--pull-never", image)
        described = json.loads(output_of("buildah", "inspect", self._name))
        entry_point = described["OCIv1"]["config"]["Entrypoint"]
        hostname = log.stem[-60:].strip("-")
        options = ["--network=host", "--no-hosts", f"--hostname={hostname}"]
        options += [f"--env={name}={value}" for name, value in environment.items()]
        options += [f"--volume={folder}:{path}" for path, folder in (mounts or {}).items()]
        names = {"localhost": "127.0.0.1", hostname: "127.0.0.1", **(hosts or {})}
        hosts_file = log.with_suffix(".hosts")
        hosts_file.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        options.append(f"--volume={hosts_file}:/etc/hosts:ro")
        super().__init__(["buildah", "run", *options, self._name, *entry_point, *arguments], log)

    def close(self) -> None:
        super().close()
        output_of("buildah", "rm", self._name)

    def _kill(self) -> None:
        """A container ends with its first process, and buildah then cleans up after it."""
        while self.process.poll() is None:
            with suppress(psutil.Error):
                for process in self.process.children(recursive=True):
                    if process.name() == "tini":
                        process.kill()
            time.sleep(0.2)
