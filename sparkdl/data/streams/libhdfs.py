"""Connects to HDFS through Hadoop's libhdfs, which starts a JVM inside this process.

pyarrow leaves it to its caller to say where the library, Java and Hadoop's jars are. This module
finds them from what a Hadoop node, a YARN container or an installed Spark has.
"""

import glob
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

from sparkdl.errors import SparkdlError, first_line

_LIBRARY = "libhdfs.dylib" if sys.platform == "darwin" else "libhdfs.so"
_HOME_VARIABLES = ("HADOOP_HOME", "HADOOP_HDFS_HOME", "HADOOP_COMMON_HOME")
#: Where packages of Hadoop put the library, other than below its home.
_SYSTEM_FOLDERS = ("/usr/lib/hadoop/lib/native", "/usr/lib64", "/usr/lib", "/usr/local/lib")
#: Without -Xrs the JVM would take over Ctrl-C and SIGTERM. Its heap holds only buffers.
_JAVA_OPTIONS = "-Xrs -Xmx256m"
_INSTEAD = "Or have Spark read the files as a DataFrame, which needs none of this."

Settings = tuple[tuple[str, str], ...]

_connecting = threading.Lock()
_connections: dict[tuple[str, Settings], fs.FileSystem] = {}
#: The process in which the JVM was started.
_java_process: int | None = None


def connect_hdfs(authority: str, settings: Settings) -> fs.FileSystem:
    """`authority` is a host with its port, a name service, or empty for fs.defaultFS."""
    global _java_process
    if _java_process not in (None, os.getpid()):
        raise SparkdlError(
            "cannot read HDFS in a process that was forked after its parent had read it, since "
            "Java does not survive a fork. Start the process with multiprocessing's spawn."
        )
    with _connecting:
        if (authority, settings) not in _connections:
            with _variables_set(libhdfs_environment()):
                _connections[authority, settings] = _connect(authority, dict(settings))
            _java_process = os.getpid()
        return _connections[authority, settings]


def libhdfs_environment() -> dict[str, str]:
    """Returns the variables with which libhdfs starts on this host."""
    homes = _hadoop_homes()
    return {
        "ARROW_LIBHDFS_DIR": _library_folder(homes),
        "JAVA_HOME": _java_home(),
        "CLASSPATH": os.pathsep.join(_class_path(homes)),
        "LIBHDFS_OPTS": f"{_JAVA_OPTIONS} {os.environ.get('LIBHDFS_OPTS', '')}".strip(),
    }


def _connect(authority: str, settings: dict[str, str]) -> fs.FileSystem:
    # With libhdfs's own "default", a default file system that is not HDFS would be read instead.
    host = f"hdfs://{authority}" if authority else "hdfs:///"
    try:
        return fs.HadoopFileSystem(host, port=0, extra_conf=settings)
    except OSError as error:
        raise SparkdlError(
            f"{socket.gethostname()} cannot connect to {host} through libhdfs: "
            f"{first_line(error)}. Java has printed the cause to this process's stderr. Check the "
            f"name node's address, JAVA_HOME and HADOOP_CONF_DIR. {_INSTEAD}"
        ) from None


def _hadoop_homes() -> list[Path]:
    homes = [Path(os.environ[name]) for name in _HOME_VARIABLES if os.environ.get(name)]
    if command := shutil.which("hadoop"):
        homes.append(Path(command).resolve().parent.parent)
    return homes


def _library_folder(homes: list[Path]) -> str:
    if chosen := os.environ.get("ARROW_LIBHDFS_DIR"):
        folders = [chosen]
    else:
        folders = [str(home / "lib/native") for home in homes]
        folders += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        folders += _SYSTEM_FOLDERS
    for folder in folders:
        if os.path.exists(os.path.join(folder, _LIBRARY)):
            return folder
    raise _missing(
        f"Hadoop's {_LIBRARY}, which is not in {', '.join(folders)}",
        "Set HADOOP_HOME to an installed Hadoop, or ARROW_LIBHDFS_DIR to the library's folder",
    )


def _java_home() -> str:
    if home := os.environ.get("JAVA_HOME"):
        return home
    if java := shutil.which("java"):
        return str(Path(java).resolve().parent.parent)
    raise _missing("Java, which is not on the PATH", "Set JAVA_HOME")


def _class_path(homes: list[Path]) -> list[str]:
    """A YARN container's own CLASSPATH has Hadoop and the job's settings, so it comes first."""
    entries = _expanded(os.environ.get("CLASSPATH", ""))
    entries += filter(None, [os.environ.get("HADOOP_CONF_DIR")])
    if not _has_hdfs_client(entries):
        entries += _installed_class_path(homes) or _spark_jars()
    if not _has_hdfs_client(entries):
        raise _missing(
            "Hadoop's jars, which neither CLASSPATH, `hadoop classpath` nor Spark has",
            "Set HADOOP_HOME or SPARK_HOME",
        )
    return entries


def _installed_class_path(homes: list[Path]) -> list[str]:
    for home in homes:
        if command := shutil.which("hadoop", path=home / "bin"):
            environment = {**os.environ, "JAVA_HOME": _java_home()}
            asked = subprocess.run(
                [command, "classpath"], env=environment, capture_output=True, text=True
            )
            entries = _expanded(asked.stdout.strip().rpartition("\n")[2])
            if _has_hdfs_client(entries):
                return entries
    return []


def _spark_jars() -> list[str]:
    homes = [os.environ.get("SPARK_HOME")]
    if (package := importlib.util.find_spec("pyspark")) and package.origin:
        homes.append(os.path.dirname(package.origin))
    for home in filter(None, homes):
        if jars := _expanded(os.path.join(home, "jars", "*")):
            return jars
    return []


def _expanded(class_path: str) -> list[str]:
    """Lists the jars that each * stands for, which libhdfs does by itself only from Hadoop 3."""
    entries = []
    for entry in filter(None, class_path.split(os.pathsep)):
        if os.path.basename(entry) == "*":
            entries += sorted(glob.glob(f"{glob.escape(entry[:-1])}*.jar"))
        else:
            entries.append(entry)
    return entries


def _has_hdfs_client(entries: list[str]) -> bool:
    names = map(os.path.basename, entries)
    return any(name.startswith(("hadoop-hdfs", "hadoop-client-api")) for name in names)


def _missing(what: str, remedy: str) -> SparkdlError:
    return SparkdlError(
        f"to stream from HDFS, {socket.gethostname()} needs {what}. {remedy}. For executors, set "
        f"a variable with spark.executorEnv.NAME. {_INSTEAD}"
    )


@contextmanager
def _variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """libhdfs reads them only as it starts, and other child processes should not inherit them."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
