"""Advice for a column whose type a stage cannot use."""

from pyspark.sql import types as T

from sparkdl.errors import SparkdlError
from sparkdl.spark.fields import Field, is_vector_type

#: What a stage may want of a column.
IMAGES = "images"
TEXT = "text"
NUMBERS = "a number, an array of numbers or a vector"

_READ_FILES = 'read the files with spark.read.format("binaryFile"), and use the column "content"'


def wrong_type(field: Field, param: str, wanted: str) -> SparkdlError:
    """`param` is the Param that names the column. `wanted` is IMAGES, TEXT or NUMBERS."""
    return type_error(field, param, wanted, _advice(field, wanted))


def type_error(field: Field, param: str, wanted: str, advice: str) -> SparkdlError:
    kind = "a vector" if is_vector_type(field.dataType) else field.dataType.simpleString()
    return SparkdlError(
        f'the column "{field.name}" of {param} is {kind}, but must be {wanted}. {advice}'
    )


def is_number(kind: T.DataType) -> bool:
    return isinstance(kind, T.NumericType | T.BooleanType)


def holds_numbers(kind: T.DataType) -> bool:
    """Whether it is a number or a vector, or an array of those at any depth."""
    while isinstance(kind, T.ArrayType):
        kind = kind.elementType
    return is_number(kind) or is_vector_type(kind)


def _advice(field: Field, wanted: str) -> str:
    kind = field.dataType
    if isinstance(kind, T.StringType):
        return _advice_on_text(field.name, wanted)
    if isinstance(kind, T.BinaryType):
        decode = f'If it holds text, decode it with F.decode("{field.name}", "UTF-8"). '
        return f"{decode if wanted == TEXT else ''}{_stages_for('images', 'Image')}"
    if isinstance(kind, T.StructType):
        return _advice_on_struct(field.name, kind, wanted)
    if kind in (T.ArrayType(T.StringType()), T.ArrayType(T.StringType(), False)):
        if wanted == TEXT:
            return f'The stage tokenizes by itself, so join it: F.concat_ws(" ", "{field.name}").'
        if wanted == NUMBERS:
            return "Turn its words into a vector with CountVectorizer, or use TaskEstimator."
    if wanted == TEXT and is_number(kind):
        return f'If it is meant as text, use F.col("{field.name}").cast("string").'
    if wanted != NUMBERS and holds_numbers(kind):
        return "For columns of numbers, use TorchEstimator."
    if wanted == NUMBERS and isinstance(kind, T.DateType | T.TimestampType | T.TimestampNTZType):
        return f'Make a number of it, as with F.unix_timestamp("{field.name}").'
    return "Name another column, or write a task for TaskEstimator, which takes any type."


def _advice_on_text(name: str, wanted: str) -> str:
    stages = _stages_for("sentences", "Text")
    if wanted == IMAGES:
        return (
            f'If it holds paths, {_READ_FILES}. If it is base64, use F.unbase64("{name}"). {stages}'
        )
    return (
        f'If it holds numbers, use F.col("{name}").cast("double"), and if it holds categories, '
        f"StringIndexer. {stages}"
    )


def _advice_on_struct(name: str, kind: T.StructType, wanted: str) -> str:
    is_image = any(isinstance(each.dataType, T.BinaryType) for each in kind.fields)
    if is_image and wanted != IMAGES:
        return _stages_for("images", "Image")
    for each in kind.fields:
        if _fits(each.dataType, wanted):
            return f'Name one of its fields, such as "{name}.{each.name}".'
    return "None of its fields fits, so name another column."


def _fits(kind: T.DataType, wanted: str) -> bool:
    if wanted == NUMBERS:
        return holds_numbers(kind)
    return isinstance(kind, T.StringType if wanted == TEXT else T.BinaryType)


def _stages_for(what: str, prefix: str) -> str:
    return f"For {what}, use {prefix}Classifier or {prefix}Featurizer."
