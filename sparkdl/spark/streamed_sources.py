"""Lets the trainers of a Caffe job stream the parquet files that Spark would read for a layer."""

from dataclasses import fields
from functools import partial
from urllib.parse import unquote, urlsplit

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkdl.data.order import Blocks
from sparkdl.data.sources.columns import IMAGE_FIELDS, FrameDataset
from sparkdl.data.sources.origin import Origin
from sparkdl.data.sources.record_columns import Flattened, NumberColumn, RecordColumns
from sparkdl.data.sources.streamed import StreamedDataset
from sparkdl.data.streams.filesystems import split_uri
from sparkdl.data.streams.formats import PARQUET, open_files
from sparkdl.data.streams.image_column import SIZES, ImageColumn
from sparkdl.data.streams.index import RowIndex
from sparkdl.data.streams.listing import find_file
from sparkdl.data.streams.projection import Computed, Taken
from sparkdl.data.streams.rank_stream import NumberedIndex
from sparkdl.errors import SparkdlError
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.declared import record_columns
from sparkdl.spark.columns import ColumnNames, Selector, is_hub_image, is_spark_image
from sparkdl.spark.fields import Field
from sparkdl.spark.file_access import file_access_of
from sparkdl.storage.paths import display, local_path

_KINDS = {
    "lmdb": "an LMDB",
    "images": "a set of image files",
    "hdf5": "HDF5",
    "custom": "read by a class of your own",
    "sequence": "in SequenceFiles",
}


def check_streamable(origin: Origin | None, trains: bool) -> bool:
    """Returns whether it can be streamed. If not, it refuses a training source, or else warns.

    `origin` is None for a user's DataFrame.
    """
    if origin is None:
        reason = "a DataFrame"
    elif origin.kind != "frame":
        reason = _KINDS[origin.kind]
    elif origin.reader.lower() != PARQUET:
        reason = f"in the format {origin.reader}"
    elif origin.select:
        reason = "the result of dataframe_column_select, which only Spark can compute"
    else:
        return True
    if trains:
        raise SparkdlError(
            f"-stream reads only parquet files as they are stored, and this source is {reason}. "
            "Write it as parquet, as `sparkdl convert` does, or remove -stream."
        )
    warn_once(f"the validation source is not streamed, since it is {reason}.")
    return False


def streamed(
    described: FrameDataset,
    frame: DataFrame,
    path: str,
    layer: pb.LayerParameter,
    names: ColumnNames,
    cache_bytes: int,
) -> StreamedDataset:
    """`frame` is Spark's reading of `path`, and `described` is what its first rows have shown."""
    columns = record_columns_of(frame.schema, layer, names)
    files = open_files([path], PARQUET, partial(file_access_of, frame.sparkSession))
    index = files.index(columns.sources)
    _require_same_files(index, frame)
    known = {each.name: getattr(described, each.name) for each in fields(described)}
    known["blocks"] = Blocks.sized_for(len(index), 1)
    return StreamedDataset(
        **known, index=NumberedIndex.of(index), columns=columns, cache_bytes=cache_bytes
    )


def record_columns_of(
    schema: T.StructType, layer: pb.LayerParameter, names: ColumnNames
) -> RecordColumns:
    """Chooses as `select_records` does, which has already refused what no layer can read."""
    selector = Selector(schema, names)
    columns: list[Computed] = []
    for index, (name, is_image) in enumerate(record_columns(layer)):
        found = selector.find(name)
        if found and is_image:
            columns.append(_streamed_image(selector, found, layer, index))
        elif found:
            columns.append(NumberColumn(found.path))
    return RecordColumns(tuple(columns), _id_column(selector))


def _streamed_image(
    selector: Selector, source: Field, layer: pb.LayerParameter, index: int
) -> ImageColumn:
    """Follows `Selector.image`, and a test compares the two."""
    is_declared = layer.type == "CoSData"
    declared = layer.cos_data_param.top[index] if is_declared else layer.memory_data_param
    defaults = {name: getattr(declared, name) for name in SIZES}
    path = source.path
    kind = source.dataType
    if is_spark_image(kind):
        inner = [Taken((*path, name)) for name in ("nChannels", "height", "width")]
        sizes = dict(zip(SIZES, inner, strict=True))
        return ImageColumn(Flattened((*path, "data")), sizes, encoded=False)
    if is_hub_image(kind):
        return ImageColumn(Flattened((*path, "bytes")), {}, encoded=True, default_sizes=defaults)
    if isinstance(kind, T.StructType):
        path = (*path, "image")
        kind = kind["image"].dataType
    if isinstance(declared, pb.CoSDataParameter.TopBlob):
        is_encoded = declared.type != pb.CoSDataParameter.RAW_IMAGE
        return ImageColumn(Flattened(path), {}, is_encoded, default_sizes=defaults)
    given = {name: _size_column(found) for name in IMAGE_FIELDS if (found := selector.find(name))}
    encoded_column = given.pop("encoded", None)
    is_guessed = isinstance(kind, T.BinaryType) and not selector.names.encoded
    return ImageColumn(
        data=Flattened(path),
        sizes=given,
        encoded=None if is_guessed else selector.names.encoded,
        encoded_column=encoded_column,
        default_sizes=defaults,
    )


def _size_column(found: Field) -> Taken:
    if not isinstance(found.dataType, T.IntegralType | T.FloatType | T.DoubleType | T.BooleanType):
        raise SparkdlError(
            f'the column "{found.name}" is {found.dataType.simpleString()}, but -stream needs a '
            "number or a boolean there. Write the files so, rename the column, or remove -stream."
        )
    return Taken(found.path)


def _id_column(selector: Selector) -> Taken | None:
    """Only messages show an id, so a row's number can stand for one of an unusual type."""
    if found := selector.find("id"):
        is_usual = isinstance(found.dataType, T.StringType | T.NumericType)
        return Taken(found.path) if is_usual else None
    images = selector.find("data")
    if images and isinstance(kind := images.dataType, T.StructType):
        name = "path" if is_hub_image(kind) else "origin"
        if name in kind.names and isinstance(kind[name].dataType, T.StringType):
            return Taken((*images.path, name))
    return None


def _require_same_files(index: RowIndex, frame: DataFrame) -> None:
    """Spark passes over subfolders that are not partitions, and a stream over endings like .txt."""
    of_spark = {unquote(urlsplit(uri).path): unquote(uri) for uri in frame.inputFiles()}
    for file in index.files:
        path = local_path(file.uri) or split_uri(file.uri)[2]
        if of_spark.pop(path, None) is None:
            raise SparkdlError(
                f"-stream would read {file.uri}, which Spark does not count as part of the source. "
                'Move it away, or name the files with a pattern, as in "FOLDER/*.parquet".'
            )
    for uri in of_spark.values():
        found = find_file(uri, index.files[0].access)
        if found is None or found.size:
            raise SparkdlError(
                f"-stream would leave out {display(uri)}, which Spark counts as part of the "
                "source. Give it the ending .parquet, or move it away."
            )
