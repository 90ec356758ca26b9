"""The Spark session: finding it, and what it can run."""

import os
import re
import sys
import sysconfig
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from pyspark import SparkContext
from pyspark.sql import SparkSession

import sparkdl
from sparkdl.errors import SparkdlError

_ARCHIVE = f"sparkdl-{sparkdl.__version__}-shipped.zip"
_shipping = threading.Lock()


def is_connect(session: object) -> bool:
    return type(session).__module__.startswith("pyspark.sql.connect")


def context_of(sc: object, needed_by: str = "this") -> SparkContext:
    if is_connect(sc):
        raise SparkdlError(
            f"{needed_by} needs a SparkContext, which a Spark Connect session does not have. Use a "
            "classic session (spark-submit, or pyspark without --remote), or the stages of "
            "sparkdl.ml, which work over Connect."
        )
    context = sc.sparkContext if isinstance(sc, SparkSession) else sc
    if not isinstance(context, SparkContext):
        raise SparkdlError(f"expected a SparkContext or a SparkSession, not {sc!r}.")
    return context


def session_of(sc: object) -> SparkSession:
    if is_connect(sc) or isinstance(sc, SparkSession):
        return cast(SparkSession, sc)
    return SparkSession.getActiveSession() or SparkSession(context_of(sc))


def is_local(context: SparkContext) -> bool:
    return is_local_master(str(context.master))


def is_local_master(master: str) -> bool:
    return re.fullmatch(r"local(\[.*\])?", master) is not None


def task_cpus(context: SparkContext) -> int:
    return max(1, int(float(context.getConf().get("spark.task.cpus", "1"))))


def task_slots(context: SparkContext) -> int:
    """How many tasks can run at once, now."""
    scala = scala_context(context)
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def scala_context(context: SparkContext) -> Any:
    return _java(context).sc()


def close_gateway_connection(session: Any) -> None:
    """Each Python thread has its own socket to the JVM, and a thread there, until it is closed."""
    # A Connect session has no gateway, and a thread that has made no call has no socket.
    with suppress(Exception):
        session.sparkContext._gateway._gateway_client.get_thread_connection().close()


def scratch_folder(context: Any) -> str:
    """A folder on the driver, which Spark removes when the application ends."""
    return str(context._temp_dir)


def prepare_workers(context: SparkContext) -> None:
    """Spark's workers get this sparkdl and, on one machine, this Python unless told otherwise."""
    _java(context)
    if (
        str(context.master).startswith("local")
        and "PYSPARK_PYTHON" not in os.environ
        and context.pythonExec == "python3"
    ):
        context.pythonExec = sys.executable
    package = Path(sparkdl.__file__).parent
    if is_local(context):
        paths = list(filter(None, context.environment.get("PYTHONPATH", "").split(os.pathsep)))
        if str(package.parent) not in (*paths, sysconfig.get_path("purelib")):
            context.environment["PYTHONPATH"] = os.pathsep.join([*paths, str(package.parent)])
    elif package.is_dir():  # Otherwise it came in a zip, through --py-files.
        with _shipping:
            if not Path(scratch_folder(context), _ARCHIVE).exists():
                context.addPyFile(write_package(scratch_folder(context)))


def write_package(folder: str) -> str:
    """Writes sparkdl as a zip that Python can import from, and returns its path."""
    package = Path(sparkdl.__file__).parent
    path = os.path.join(folder, _ARCHIVE)
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for source in sorted(package.rglob("*.py")):
            archive.write(source, source.relative_to(package.parent))
    return path


def _java(context: SparkContext) -> Any:
    if context._jsc is None:
        raise SparkdlError("this SparkContext has been stopped. Start a new one.")
    return context._jsc
