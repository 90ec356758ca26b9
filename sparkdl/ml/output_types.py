"""Finds out the types of a task's outputs, which Spark must know before it runs anything."""

from collections.abc import Sequence

import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from sparkdl.engine.bundle import TaskBundle
from sparkdl.engine.output_columns import describe_type, is_complete
from sparkdl.engine.prediction import SampledTypes, copied_predictor
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.spark.compat import to_arrow, to_nullable
from sparkdl.spark.failures import explained
from sparkdl.spark.selection import Selection

#: The numbers of rows that are tried. The second is for when the first does not tell the types.
SAMPLE_SIZES = (16, 256)
_EXAMPLE = 'outputSchema="score float, tags array<string>"'


def learn_output_types(
    frame: DataFrame,
    selection: Selection,
    bundle: TaskBundle,
    batch_size: int,
    absent: Sequence[str],
) -> T.StructType:
    """Run the task on the frame's first rows, on the driver."""
    if frame.isStreaming:
        raise _unknown_types("a stream has no rows to learn them from.")
    predictor = copied_predictor(bundle)
    for count in SAMPLE_SIZES:
        with explained("read the DataFrame"):
            table = to_arrow(frame.select(*selection.expressions).limit(count))
        if not len(table):
            raise _unknown_types("the DataFrame has no rows to learn them from.")
        rows = selection.restore(table.combine_chunks().to_batches()[0])
        sampled = predictor.sample_types(rows, batch_size, absent)
        types = complete_types(sampled)
        if types is not None:
            return types
        if len(table) < count:
            break
    if sampled.schema is None:
        raise _unknown_types(
            f"none of the DataFrame's first {len(rows):,} rows can be used. In the first, "
            f"{sampled.first_error}"
        )
    field = next(each for each in sampled.schema if not is_complete(each.type))
    raise _unknown_types(
        f'in the first {len(rows):,} rows, the output "{field.name}" is '
        f"{describe_type(field.type)}: None and empty lists do not tell a type."
    )


def complete_types(sampled: SampledTypes) -> T.StructType | None:
    """The outputs as Spark's types, if the sample has told all of them."""
    if sampled.schema is None or not all(map(is_complete, sampled.schema.types)):
        return None
    return from_arrow_schema(sampled.schema)


def arrow_output_types(outputs: T.StructType) -> pa.Schema:
    """Refuse what no output can be. Any value may be null, since a bad row's are."""
    if not outputs.names or len(set(outputs.names)) < len(outputs):
        raise SettingError(f"outputSchema must name each output once, as in {_EXAMPLE}.")
    fields = []
    for output in to_nullable(outputs):
        try:
            (field,) = to_arrow_schema(T.StructType([output]))
        except PySparkTypeError:
            field = None
        if field is None or not is_complete(field.type):
            raise SettingError(
                f'outputSchema gives "{output.name}" the type {output.dataType.simpleString()}. '
                "An output is a boolean, a whole number, a float, a double, a string or a binary, "
                "or an array or a struct of those."
            )
        fields.append(field)
    return pa.schema(fields)


def _unknown_types(reason: str) -> SparkdlError:
    return SparkdlError(
        f"the types of the task's outputs are not known, and {reason}\n"
        f"State them in the Param outputSchema, as in {_EXAMPLE}."
    )
