"""Spark Connect, where there is no SparkContext."""

import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from pyspark import SparkFiles
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from sparkdl.errors import SparkdlError
from sparkdl.spark.compat import refuse_old_connect
from sparkdl.spark.session import is_connect, write_package
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents
from sparkdl.storage.paths import local_path

_equipped: WeakSet[SparkSession] = WeakSet()
_equipping = threading.Lock()


class _ConnectStorage(Storage):
    """The client's own disk, and for reading, whatever the server can."""

    def __init__(self, session: SparkSession) -> None:
        self._session = session

    def exists(self, path: str) -> bool:
        return super().exists(path) if local_path(path) else self._fetch(path) is not None

    def read(self, path: str) -> bytes:
        if local_path(path):
            return super().read(path)
        if (data := self._fetch(path)) is None:
            raise SparkdlError(f"cannot read {path}: Spark finds no such file.")
        return data

    def read_large(self, path: str) -> Contents:
        return super().read_large(path) if local_path(path) else self.read(path)

    def _local(self, path: str) -> str:
        if local_path(path) is None:
            raise SparkdlError(
                f"cannot list or write {path}, since Spark Connect lets a client only read files "
                "there. Give a path on this machine, and copy the result."
            )
        return super()._local(path)

    def _fetch(self, path: str) -> bytes | None:
        with suppress(AnalysisException):
            for (content,) in (
                self._session.read.format("binaryFile").load(path).select("content").take(1)
            ):
                return bytes(content)
        return None


def storage_of(session: Any) -> Storage:
    """`session` may also be a SparkContext."""
    return _ConnectStorage(session) if is_connect(session) else HadoopStorage(session)


def require_connect_fit(session: SparkSession) -> None:
    """Spark 3.5's Connect can neither store a DataFrame's rows nor run Python on its server."""
    refuse_old_connect(session)
    if is_connect(session) and session.version.startswith("3."):
        raise SparkdlError(
            "fitting over Spark Connect needs Spark 4.0 or newer, and the server has "
            f"{session.version}. Fit in a classic session (spark-submit, or pyspark without "
            "--remote)."
        )


def send_package(session: Any) -> None:
    """Lets the Python of the server and of its executors import this sparkdl."""
    with _equipping:
        if session not in _equipped:
            with tempfile.TemporaryDirectory() as folder:
                session.addArtifact(write_package(folder), pyfile=True)
            _equipped.add(session)


def send_artifact(session: Any, data: bytes) -> Callable[[], bytes]:
    """Returns what reads it in a task. A query itself may not be as large as a model."""
    name = f"sparkdl-{uuid.uuid4().hex}"
    send_file_artifact(session, name, data)
    return partial(_read_artifact, name)


def send_file_artifact(session: Any, name: str, data: Contents) -> None:
    send_package(session)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, name))
        Storage().publish(path, data)
        session.addArtifact(path, file=True)


def artifact_path(name: str) -> Path:
    """In a task, a file that Spark has sent. A stream's workers start one folder higher."""
    root = Path(SparkFiles.getRootDirectory())
    for path in (Path(name), root / name, *root.glob(f"*/{name}")):
        if path.exists():
            return path
    raise SparkdlError("the model has not reached this executor. Load it again in this session.")


def _read_artifact(name: str) -> bytes:
    return artifact_path(name).read_bytes()
