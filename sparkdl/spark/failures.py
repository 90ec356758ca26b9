"""Finds the cause in what Spark raises, and leaves out the Java and Py4J stacks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from sparkdl.errors import DiskFull, SparkdlError

_JAVA_FRAME = re.compile(r"\n\s+at [\w$./<>]+\(|\nJVM stacktrace:|\nDriver stacktrace:")
_LOST = re.compile(
    r"ExecutorLostFailure[^\n]*(\nReason: [^\n]*)?|Python worker exited unexpectedly|FetchFailed|"
    r"TaskResultLost|Connection reset|Broken pipe|java\.io\.EOFException|ExecutorDeadException"
)
#: Java has no type for a full disk, and passes on only the system's words or those of HDFS.
_NO_SPACE = re.compile(
    r"No space left on device|Disk quota exceeded|DiskOutOfSpaceException|DSQuotaExceededException"
)


class RetryableError(SparkdlError):
    """A failure of a machine, a process or a link, which another try might not meet."""


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """`doing` completes the sentence "Spark could not ..."."""
    try:
        yield
    except (Py4JError, PySparkException) as error:
        raise explain(error, doing) from None


def explain(error: BaseException, doing: str) -> SparkdlError:
    if _ran_out_of_space(error):
        return DiskFull(
            f"Spark could not {doing}: No space left on device. A disk is full. Free some space "
            "where the job writes, and in Spark's scratch folder (spark.local.dir)."
        )
    java = getattr(error, "java_exception", None)
    while java is not None and "awaitResult" in str(java.getMessage()) and java.getCause():
        java = java.getCause()
    text = str(error if java is None else java.toString())
    text = _JAVA_FRAME.split(text)[0].strip()
    if ours := re.search(r"^\s*sparkdl\.errors\.\w+: (.*)", text, re.MULTILINE | re.DOTALL):
        return SparkdlError(ours[1])
    if missing := re.search(r"No module named '(\w+)", text):
        return SparkdlError(
            f"Spark could not {doing}: the executors' Python has no {missing[1]}. Install it "
            "on every executor, or send an environment with --archives."
        )
    if "Traceback (most recent call last)" not in text and (lost := _LOST.search(text)):
        return RetryableError(f"Spark lost a task: {' '.join(lost[0].split())[:400]}")
    return SparkdlError(f"Spark could not {doing}: {text}")


def _ran_out_of_space(error: BaseException) -> bool:
    """Spark wraps the failure of a write in several of its own."""
    texts = [str(error)]
    java = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    while java is not None:
        texts.append(str(java.toString()))
        java = java.getCause()
    return any(map(_NO_SPACE.search, texts))
