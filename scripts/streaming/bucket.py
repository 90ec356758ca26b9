"""An S3 server, and a local Spark session whose Hadoop settings lead to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from hadoop_check import settings
from hadoop_check.downloads import s3a_jars
from hadoop_check.servers import running_s3
from pyarrow import fs
from pyspark.sql import SparkSession

from sparkdl.spark.file_access import file_access_of

_SCRIPTS = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Bucket:
    session: SparkSession
    server: psutil.Process
    #: The trainers' caches lie below this folder.
    scratch: Path

    def uri(self, name: str) -> str:
        return f"s3a://{settings.BUCKET}/{name}"

    def resolve(self, name: str) -> tuple[fs.FileSystem, str]:
        return file_access_of(self.session, self.uri(name)).resolve(self.uri(name))

    def upload(self, local: Path, name: str) -> None:
        """Moves a file into the bucket."""
        system, path = self.resolve(name)
        fs.copy_files(str(local), path, destination_filesystem=system)
        local.unlink()

    def delete(self, name: str) -> None:
        system, path = self.resolve(name)
        system.delete_dir(path)

    def bytes_sent(self) -> int:
        """Returns all that the server has written, which in a fit is what it sends."""
        return self.server.io_counters().write_chars


@contextmanager
def served_bucket(folder: Path) -> Iterator[Bucket]:
    environment = settings.environment(folder)
    environment["PYTHONPATH"] = os.pathsep.join([str(_SCRIPTS.parent), str(_SCRIPTS)])
    os.environ.clear()
    os.environ.update(environment)
    scratch = folder / "scratch"
    with running_s3(folder) as (server, endpoint):
        builder = (
            SparkSession.builder.master("local[2]")
            .config("spark.driver.extraClassPath", f"{s3a_jars()}/*")
            .config("spark.local.dir", str(scratch))
            .config("spark.log.level", "OFF")
            .config("spark.ui.enabled", "false")
            .config("spark.ui.showConsoleProgress", "false")
        )
        for name, value in settings.s3a_settings(endpoint).items():
            builder = builder.config(f"spark.hadoop.{name}", value)
        with builder.getOrCreate() as session:
            yield Bucket(session, psutil.Process(server.pid), scratch)
