"""Runs HDFS, YARN with two node managers, and an S3 server."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from hadoop_check import settings
from hadoop_check.downloads import SPARK_JARS, hadoop_home, minio, server_jars
from hadoop_check.packing import write_node_python
from hadoop_check.settings import LOOPBACK

NODES = ("node1", "node2")
_NAME_NODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
_DATA_NODE = "org.apache.hadoop.hdfs.server.datanode.DataNode"
_RESOURCE_MANAGER = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager"
_NODE_MANAGER = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"
_START_LIMIT_S = 600
_MINIO_SETTINGS = {
    "MINIO_ROOT_USER": settings.ACCESS_KEY,
    "MINIO_ROOT_PASSWORD": settings.SECRET_KEY,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}


class Servers:
    """The servers that run in `folder`, as any process may ask them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ports = json.loads((folder / "ports.json").read_text())

    def ask(self, service: str, path: str, method: str = "GET", body: object = None) -> Any:
        url = f"http://{LOOPBACK}:{self._ports[service]}/{path}"
        request = urllib.request.Request(url, headers={"Accept": "application/json"}, method=method)
        if body is not None:
            request.data = json.dumps(body).encode()
            request.add_header("Content-Type", "application/json")
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=60) as reply:
            return json.loads(reply.read() or "null")

    def metrics(self, service: str, name: str) -> Any:
        beans = self.ask(service, f"jmx?qry=Hadoop:service={name}")["beans"]
        return beans[0] if beans else {}

    def are_ready(self) -> bool:
        with suppress(OSError):
            hdfs = self.metrics("hdfs_web", "NameNode,name=FSNamesystemState")
            yarn = self.metrics("yarn_web", "ResourceManager,name=ClusterMetrics")
            self.ask("s3", "minio/health/cluster")
            return bool(hdfs.get("NumLiveDataNodes") and yarn.get("NumActiveNMs") == len(NODES))
        return False

    def container_processes(self) -> dict[psutil.Process, str]:
        """Returns each process that runs in one of these nodes' containers, with its container."""
        found = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # A container works in a folder of its node, which is named after it.
                place = Path(process.cwd())
                if any(place.is_relative_to(self.folder / node) for node in NODES):
                    names = [part for part in place.parts if part.startswith("container_")]
                    if names:
                        found[process] = names[0]
        return found


@contextmanager
def running(folder: Path) -> Iterator[Servers]:
    """Starts the servers in an empty folder, and afterwards ends them and their containers."""
    ports = settings.free_ports()
    (folder / "ports.json").write_text(json.dumps(ports))
    settings.write_settings(folder, ports, write_node_python(folder / "node-python"))
    servers = Servers(folder)
    environment = {
        **settings.environment(folder),
        **_MINIO_SETTINGS,
        # As on an installed Hadoop, containers learn from their node where it is.
        "HADOOP_HOME": str(hadoop_home()),
        "JAVA_HOME": str(_java().parent.parent),
    }
    commands = {
        "s3": _s3_command(folder, ports["s3"]),
        "name-node": _hadoop_command(folder, _NAME_NODE),
        "data-node": _hadoop_command(folder, _DATA_NODE),
        "resource-manager": _hadoop_command(folder, _RESOURCE_MANAGER),
    }
    for node in NODES:
        commands[node] = _hadoop_command(folder, f"-Dnode.folder={folder / node}", _NODE_MANAGER)

    def start(name: str, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with (folder / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT
            )

    with ExitStack() as stack:
        stack.callback(lambda: kill(list(servers.container_processes())))
        formatting = start("format", [*commands["name-node"], "-format"])
        stack.callback(kill_tree, formatting)
        if formatting.wait():
            raise _failure(folder, "format")
        processes = {}
        for name, command in commands.items():
            processes[name] = start(name, command)
            stack.callback(kill_tree, processes[name])

        def have_started() -> bool:
            for name, process in processes.items():
                if process.poll() is not None:
                    raise _failure(folder, name)
            return servers.are_ready()

        wait_for(have_started, "the servers", _START_LIMIT_S)
        yield servers


@contextmanager
def running_s3(folder: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Starts only the S3 server, in an empty folder. Gives its process and its URL."""
    ports = settings.free_ports()
    (folder / "ports.json").write_text(json.dumps(ports))
    environment = {**settings.environment(folder), **_MINIO_SETTINGS}
    with (folder / "s3.log").open("w") as log:
        process = subprocess.Popen(
            _s3_command(folder, ports["s3"]), env=environment, stdout=log, stderr=subprocess.STDOUT
        )

    def has_started() -> bool:
        if process.poll() is not None:
            raise _failure(folder, "s3")
        with suppress(OSError):
            Servers(folder).ask("s3", "minio/health/cluster")
            return True
        return False

    try:
        wait_for(has_started, "the S3 server", _START_LIMIT_S)
        yield process, f"http://{LOOPBACK}:{ports['s3']}"
    finally:
        kill_tree(process)


def wait_for(condition: Callable[[], object], what: str, limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {limit_s:g} s for {what}.")
        time.sleep(0.3)


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=30)


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        top = psutil.Process(process.pid)
        kill([top, *top.children(recursive=True)])


def _failure(folder: Path, name: str) -> RuntimeError:
    log = (folder / f"{name}.log").read_text(errors="replace")
    return RuntimeError(f"{name} has ended. Its log ends:\n{log[-3000:]}")


def _java() -> Path:
    home = os.environ.get("JAVA_HOME")
    return Path(f"{home}/bin/java" if home else shutil.which("java") or "java").resolve()


def _hadoop_command(folder: Path, *arguments: str) -> list[str]:
    # YARN's servers need these folders on their class path, and the jar leaves them out.
    for name in ("cluster", "node"):
        (folder / "pages/webapps" / name).mkdir(parents=True, exist_ok=True)
    logging_jars = [*SPARK_JARS.glob("log4j-*.jar"), *SPARK_JARS.glob("slf4j-api-*.jar")]
    hadoop = server_jars() / "*"
    class_path = [folder / "conf", folder / "pages", *logging_jars, hadoop]
    return [
        str(_java()),
        "-Xmx400m",
        "--add-opens=java.base/java.lang=ALL-UNNAMED",
        f"-Dlog4j2.configurationFile={folder}/log4j2.properties",
        f"-Djava.io.tmpdir={folder}",
        "-cp",
        os.pathsep.join(map(str, class_path)),
        *arguments,
    ]


def _s3_command(folder: Path, port: int) -> list[str]:
    # To MinIO, each folder at the top is a bucket.
    (folder / "objects" / settings.BUCKET).mkdir(parents=True)
    options = ["--address", f"{LOOPBACK}:{port}", "--certs-dir", f"{folder}/certificates"]
    return [str(minio()), "server", *options, f"{folder}/objects"]
