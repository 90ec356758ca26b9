"""Checks what users pass to the caption tools."""

from collections.abc import Callable
from typing import TypeVar

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from sparkdl.config.settings import text
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.spark.fields import Field, require_column
from sparkdl.spark.session import context_of, prepare_workers, session_of
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.paths import absolute, local_path

V = TypeVar("V")


def classic_session(sc: object, needed_by: str) -> SparkSession:
    """Returns the session of a SparkContext or a session, whose workers can import sparkdl."""
    prepare_workers(context_of(sc, needed_by))
    return session_of(sc)


def checked(name: str, value: object, convert: Callable[[object], V]) -> V:
    """Converts an argument as a setting's value is converted."""
    try:
        return convert(value)
    except SettingError as error:
        raise SettingError(f"{name} {error}") from None


def check_frame(name: str, frame: object) -> None:
    if not isinstance(frame, DataFrame):
        raise SparkdlError(f"{name} must be a Spark DataFrame, not a {type(frame)}.")
    if frame.isStreaming:
        raise SparkdlError(f"{name} is a stream. Write it to a table, and give that.")


def text_column(frame: DataFrame, name: str) -> Field:
    found = require_column(frame.schema, name)
    if not isinstance(found.dataType, T.StringType):
        raise SparkdlError(
            f'the column "{found.name}" holds {found.dataType.simpleString()}, but each row must '
            "have one text. Cast it to a string, or explode it if it is a list."
        )
    return found


def find_input(storage: HadoopStorage, name: str, path: object, what: str) -> str:
    """Returns where an input is. As in Spark, a plain path is on its default file system."""
    given = checked(name, path, text)
    if given and local_path(placed := storage.spark_path(given)) is None:
        return storage.find(absolute(placed), what)
    return storage.find(given, what)
