"""Where the driver runs: what it can see there, and what outlives it."""

import os
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from sparkdl.errors import SparkdlError
from sparkdl.logs import log, warn_once
from sparkdl.storage.paths import absolute, base_name, contains, display

#: The sparkdl command sets this on its session. Nothing runs after it that could rescue a file.
IS_COMMAND = "spark.sparkdl.command"


def in_cluster_mode(context: Any) -> bool:
    conf = context.getConf()
    # On Kubernetes, the driver's pod runs a second spark-submit, which is in client mode.
    in_pod = conf.get("spark.kubernetes.submitInDriver") == "true"
    return bool(in_pod or conf.get("spark.submit.deployMode") == "cluster")


def check_outlives_driver(context: Any, path: str) -> None:
    """Warns if the local output `path` may vanish with the driver, and fails if it surely will."""
    if not in_cluster_mode(context):
        return
    remedy = "Give a URI, such as hdfs:///... or s3a://..."
    if not contains(os.getcwd(), path):
        warn_once(
            f"in cluster mode, {os.path.dirname(absolute(path))} is on the disk of the driver's "
            f"host, {socket.gethostname()}. Unless that folder is shared, what is written there "
            f"will be out of reach or lost. {remedy}"
        )
        return
    message = (
        f"{display(path)} would be lost: in cluster mode it lies in the driver's container, which "
        f"is deleted when the job ends. {remedy}"
    )
    if context.getConf().get(IS_COMMAND):
        raise SparkdlError(message)
    warn_once(message)


def submitted_files(context: Any, name: str) -> Iterator[str]:
    """Yields the paths at which the driver may find the file of `spark-submit --files` so named."""
    yield str(context._jvm.org.apache.spark.SparkFiles.get(name))
    # YARN copies them only into its containers, so a driver in client mode reads the originals.
    if not in_cluster_mode(context):
        for entry in context.getConf().get("spark.yarn.dist.files", "").split(","):
            uri, _, alias = entry.partition("#")
            path = unquote(uri)
            if path and unquote(alias or base_name(uri)) == name:
                yield absolute(path)


def warn_of_repeated_training(context: Any) -> None:
    """Says so if YARN has started the application again. Call it if training will not resume."""
    attempt = context._jsc.sc().applicationAttemptId()
    if attempt.isDefined() and attempt.get() != "1":
        log.warning(
            "this is YARN's attempt %s at the job, and it repeats the training of the earlier "
            "ones. With -snapshot latest, it would go on from their newest snapshot.",
            attempt.get(),
        )
