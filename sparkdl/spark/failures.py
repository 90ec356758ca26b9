"""Turns what Spark raises into our errors, without the Java and Py4J stacks.

This is the one place that reads the text of an error. It goes by the class of a Java exception
where there is one, but Spark passes on the failures of executors and of Python only as text.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from sparkdl.errors import DiskFull, SparkdlError
from sparkdl.gang.failures import RetryableError
from sparkdl.spark.compat import is_cancellation

_JAVA_FRAME = re.compile(r"\n\s+at [\w$./<>]+\(|\nJVM stacktrace:|\nDriver stacktrace:")
_OUR_ERROR = re.compile(r"^\s*sparkdl\.errors\.\w+: (.*)", re.MULTILINE | re.DOTALL)
_MISSING_MODULE = re.compile(r"No module named '(\w+)")
_PYTHON_TRACEBACK = "Traceback (most recent call last)"
#: Spark wraps what another thread or a writing task has raised, in an error that says only that.
_WRAPPER = re.compile(r"awaitResult|TASK_WRITE_FAILED")

_CANCELLED_CONDITIONS = ("OPERATION_CANCELED", "SPARK_JOB_CANCELLED")
_LOST_CLASSES = {
    "java.io.EOFException",
    "java.net.SocketException",
    "org.apache.spark.ExecutorDeadException",
    "org.apache.spark.shuffle.FetchFailedException",
}
_LOST_TEXT = re.compile(
    r"ExecutorLostFailure[^\n]*(\nReason: [^\n]*)?|Python worker exited unexpectedly|FetchFailed|"
    r"TaskResultLost|Connection reset|Broken pipe"
)
_ROWS_LOST_TEXT = re.compile(r"Checkpoint block \w+ not found")
_NO_SPACE_CLASSES = {
    "org.apache.hadoop.hdfs.protocol.DSQuotaExceededException",
    "org.apache.hadoop.util.DiskChecker$DiskOutOfSpaceException",
}
#: Java has no class for a full local disk, and Hadoop's own may come as the text of another.
_NO_SPACE_TEXT = re.compile(
    r"No space left on device|Disk quota exceeded|DiskOutOfSpaceException|DSQuotaExceededException"
)


class RowsLost(RetryableError):
    """A query needed stored rows that have gone with their executors."""


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """`doing` completes the sentence "Spark could not ..."."""
    try:
        yield
    except (Py4JError, PySparkException) as error:
        raise explain(error, doing) from None


def explain(error: BaseException, doing: str) -> SparkdlError:
    causes = _java_causes(error)
    classes = {str(cause.getClass().getName()) for cause in causes}
    texts = [str(error), *(str(cause.toString()) for cause in causes)]
    if classes & _NO_SPACE_CLASSES or any(map(_NO_SPACE_TEXT.search, texts)):
        return DiskFull(
            f"Spark could not {doing}: No space left on device. A disk is full. Free some space "
            "where the job writes, and in Spark's scratch folder (spark.local.dir)."
        )
    if any(map(_ROWS_LOST_TEXT.search, texts)):
        return RowsLost(f"Spark could not {doing}: stored rows were lost with an executor.")
    if any(map(_is_early_end_of_file, causes)):
        return SparkdlError(
            f"Spark could not {doing}: a file ends in the middle of a record. It has been cut "
            "short, or is still being written. Copy or write it again."
        )
    text = _text_of(error)
    if ours := _OUR_ERROR.search(text):
        return SparkdlError(ours[1])
    if missing := _MISSING_MODULE.search(text):
        return SparkdlError(
            f"Spark could not {doing}: the executors' Python has no {missing[1]}. Install it "
            "on every executor, or send an environment with --archives."
        )
    if _PYTHON_TRACEBACK not in text and (lost := _LOST_TEXT.search(text)):
        return RetryableError(f"Spark lost a task: {' '.join(lost[0].split())[:400]}")
    if classes & _LOST_CLASSES:
        return RetryableError(f"Spark could not {doing}: {text}")
    return SparkdlError(f"Spark could not {doing}: {text}")


def explain_gang_failure(error: BaseException | None) -> SparkdlError:
    """A gang's stage runs none of the user's code, so its failure counts as a lost task.

    A full disk is not tried again, nor is a job that was cancelled or never reached the JVM.
    """
    if error is None:
        return RetryableError("Spark's tasks lost their connections to the driver.")
    explanation = explain(error, "train")
    if isinstance(explanation, DiskFull) or not _is_failed_job(error):
        return explanation
    return RetryableError(str(explanation))


def _is_failed_job(error: BaseException) -> bool:
    if type(error).__module__ == "pyspark.errors.exceptions.connect":
        remote: Any = error
        return remote.getCondition() not in _CANCELLED_CONDITIONS
    causes = _java_causes(error)
    return bool(causes) and not any(map(is_cancellation, causes))


def _is_early_end_of_file(cause: Any) -> bool:
    """Whether one of Hadoop's readers or codecs has run out of bytes.

    A closed socket raises the same class, so Spark reports both as a crashed Python worker.
    """
    if cause.getClass().getName() != "java.io.EOFException":
        return False
    classes = (str(frame.getClassName()) for frame in cause.getStackTrace())
    reader = next((name for name in classes if not name.startswith("java.")), "")
    return reader.startswith("org.apache.hadoop.io.")


def _java_causes(error: BaseException) -> list[Any]:
    """The Java exception behind `error`, its cause, and so on. There may be none."""
    java = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    causes = []
    while java is not None:
        causes.append(java)
        java = java.getCause()
    return causes


def _text_of(error: BaseException) -> str:
    java = getattr(error, "java_exception", None)
    while java is not None and _WRAPPER.search(str(java.getMessage())) and java.getCause():
        java = java.getCause()
    text = str(error if java is None else java.toString())
    return _JAVA_FRAME.split(text)[0].strip()
