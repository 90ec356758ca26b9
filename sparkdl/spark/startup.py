"""Starts the session of the sparkdl command, quietly."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from sparkdl.errors import SparkdlError
from sparkdl.spark.compat import SPARK_VERSION
from sparkdl.spark.deployment import IS_COMMAND
from sparkdl.spark.failures import explain
from sparkdl.spark.java import require_java


def under_spark_submit() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


@contextmanager
def command_session(master: str | None, slots: int, verbose: bool) -> Iterator[SparkSession]:
    """The sparkdl command's session. With no master anywhere, it is local with `slots` or more."""
    if under_spark_submit() and master:
        raise SparkdlError("under spark-submit, give --master before the script, not after it.")
    if not under_spark_submit():
        require_java(SPARK_VERSION)
    with _java_output_hidden(hide=not verbose and not under_spark_submit()):
        SparkContext._ensure_initialized()
        conf = SparkConf().setIfMissing("spark.ui.showConsoleProgress", "false")
        conf.set(IS_COMMAND, "true")
        if not verbose and not conf.contains("spark.log.level"):
            conf.set("spark.log.level", "OFF")
            _silence_start(SparkContext._jvm)
        if not under_spark_submit():
            conf.setAppName("sparkdl")
            if master or conf.get("spark.master", "local[*]") == "local[*]":
                conf.setMaster(master or f"local[{max(slots, os.cpu_count() or 1)}]")
        session = SparkSession.builder.config(conf=conf).getOrCreate()
    try:
        yield session
    finally:
        # If the JVM has gone, an earlier error has said so.
        logging.getLogger("py4j").setLevel(logging.CRITICAL)
        with suppress(OSError, Py4JError):
            session.stop()


def _silence_start(jvm: Any) -> None:
    """`spark.log.level` takes hold only part of the way through the start."""
    with suppress(Py4JError):
        utils = getattr(getattr(jvm.org.apache.spark.util, "Utils$"), "MODULE$")
        # Spark sets up its logging on first use, which would undo an earlier setLogLevel.
        utils.initializeLogIfNecessary(False, True)
        utils.setLogLevel(jvm.org.apache.logging.log4j.Level.OFF)


@contextmanager
def _java_output_hidden(hide: bool) -> Iterator[None]:
    """A JVM started inside keeps a scratch file as its stderr, which is shown if it fails."""
    with tempfile.TemporaryFile() as scratch:
        sys.stderr.flush()
        saved = os.dup(2)
        try:
            if hide:
                os.dup2(scratch.fileno(), 2)
            yield
        except Exception as error:
            scratch.seek(0)
            said = (
                "" if hasattr(error, "java_exception") else scratch.read().decode(errors="replace")
            )
            raise SparkdlError(f"{explain(error, 'start')}\n{said[-2000:]}".strip()) from None
        finally:
            os.dup2(saved, 2)
            os.close(saved)
