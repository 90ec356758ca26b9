"""What the steps share: the servers, a local session to look at files with, and the inputs."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from pyspark.sql import SparkSession

from hadoop_check import settings
from hadoop_check.packing import packed_environment
from hadoop_check.servers import Servers
from hadoop_check.submitting import Application, submitted
from sparkdl.spark.storage import HadoopStorage

HDFS = "hdfs://"
S3 = f"s3a://{settings.BUCKET}"


class Site:
    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        environment = settings.environment(servers.folder)
        os.environ.clear()
        os.environ.update(environment)
        self.session = SparkSession.builder.master("local[1]").getOrCreate()
        # A step has Spark fail on purpose, which would log pages of stack traces.
        self.session.sparkContext.setLogLevel("OFF")
        self.storage = HadoopStorage(self.session)
        self._stamp = time.strftime("%H%M%S")

    def close(self) -> None:
        self.session.stop()

    def new_folder(self, root: str, name: str) -> str:
        """Returns a path that no earlier run on these servers has used."""
        return f"{root}/{name}-{self._stamp}"

    def upload_once(self, local: Path, target: str) -> str:
        if not self.storage.exists(target):
            self.storage.upload(str(local), target)
        return target

    @cached_property
    def _archive(self) -> str:
        """From HDFS, YARN unpacks it once for each node, and not again for each application."""
        archive = packed_environment()
        return self.upload_once(archive, f"{HDFS}/environments/{archive.name}")

    def submit(self, mode: str, arguments: Sequence[object]) -> AbstractContextManager[Application]:
        return submitted(self.servers, self._archive, mode, arguments)
