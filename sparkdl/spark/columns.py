"""Selects what a data layer reads from a DataFrame, as the columns "id", "0", "1" and so on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.errors import SparkdlError, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.declared import record_columns

_IMAGE_NAMES = ("data", "content", "image")
_ID_NAMES = ("id", "SampleID", "path")


@dataclass(frozen=True)
class ColumnNames:
    #: From what the layer calls a column, or "id", to what the DataFrame calls it.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: Those that come back beside the features, as "kept0", "kept1" and so on.
    kept: Sequence[str] = ()
    #: What a row that does not say is taken for.
    encoded: bool = False
    #: JSON stores bytes as text.
    base64: bool = False


def column(name: str) -> Column:
    """A name is taken as it is, dots and all."""
    return F.col("`" + name.replace("`", "``") + "`")


@dataclass(frozen=True)
class Field:
    """A column of a DataFrame, or a field inside a column that is a struct."""

    #: The column's name, and those of the fields down to this one.
    path: tuple[str, ...]
    dataType: T.DataType

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def values(self) -> Column:
        values = column(self.path[0])
        for name in self.path[1:]:
            values = values[name]
        return values


def describe_columns(schema: T.StructType, layer: pb.LayerParameter, names: ColumnNames) -> str:
    """Which columns the layer reads, in words for the user."""
    selector = _Selector(schema, names)
    roles = {"data": "images", "label": "labels", "id": "ids"}
    wanted = [name for name, _ in record_columns(layer)]
    if layer.type in ("CoSData", "HDF5Data"):
        roles = {"id": "ids"}
    else:
        wanted += ["channels", "height", "width", "encoded"]
    found = {name: selector.find(name) for name in (*wanted, "id")}
    return ", ".join(
        f'{roles.get(name, name)} in "{each.name}"' for name, each in found.items() if each
    )


def select_records(frame: DataFrame, layer: pb.LayerParameter, names: ColumnNames) -> DataFrame:
    number = F.lit(None) if frame.isStreaming else F.monotonically_increasing_id()
    return frame.select(*record_expressions(frame.schema, layer, names, number))


def record_expressions(
    schema: T.StructType, layer: pb.LayerParameter, names: ColumnNames, number: Column
) -> list[Column]:
    """`number` is the id of a row that has none."""
    selector, selected = _Selector(schema, names), []
    wanted = record_columns(layer)
    for name in names.renamed:
        if name not in (known := ["id", *(each for each, _ in wanted)]):
            raise SparkdlError(
                f'the data layer reads no column "{name}".{suggest_or_list(name, known)}'
            )
    for index, (name, is_image) in enumerate(wanted):
        found = selector.find(name, required=index == 0 or layer.type in ("CoSData", "HDF5Data"))
        if found and is_image:
            selected.append(selector.image(found, layer, index))
        elif found:
            selected.append(numbers(found))
    kept = [require_column(schema, name).values for name in names.kept]
    return [
        selector.id(number).alias("id"),
        *(each.alias(str(index)) for index, each in enumerate(selected)),
        *(each.alias(f"kept{index}") for index, each in enumerate(kept)),
    ]


def numbers(source: Field) -> Column:
    """As a double, as text or as array<float>."""
    kind, values = source.dataType, source.values
    if type(kind).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        return F.when(values.isNotNull(), vector_to_array(values, "float32"))
    while isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.ArrayType):
        kind, values = kind.elementType, F.flatten(values)
    element = kind.elementType if isinstance(kind, T.ArrayType) else kind
    if isinstance(element, T.NumericType | T.BooleanType | T.NullType):
        return values.cast("array<float>" if isinstance(kind, T.ArrayType) else "double")
    if isinstance(kind, T.StringType):
        return values
    raise SparkdlError(
        f'the column "{source.name}" is {kind.simpleString()}, but must be a number, text, an '
        "array of numbers or a vector."
    )


def _look_up(schema: T.StructType, name: str) -> Field | None:
    """A column of that very name comes before a nested field, such as "image.bytes"."""
    exact_first = sorted(schema.fields, key=lambda each: not name.startswith(each.name))
    for each in exact_first:
        if each.name.lower() == name.lower():
            return Field((each.name,), each.dataType)
    for each in exact_first:
        prefix = f"{each.name.lower()}."
        if isinstance(each.dataType, T.StructType) and name.lower().startswith(prefix):
            inner = _look_up(each.dataType, name[len(prefix) :])
            if inner:
                return Field((each.name, *inner.path), inner.dataType)
    return None


def _all_names(schema: T.StructType) -> Iterator[str]:
    for each in schema.fields:
        yield each.name
        if isinstance(each.dataType, T.StructType):
            yield from (f"{each.name}.{inner}" for inner in _all_names(each.dataType))


def require_column(schema: T.StructType, name: str) -> Field:
    if (found := _look_up(schema, name)) is None:
        raise SparkdlError(
            f'the DataFrame has no column "{name}".{suggest_or_list(name, _all_names(schema))}'
        )
    return found


def default_image_column(schema: T.StructType) -> Field | None:
    """The first with a usual name, or else the only one whose type is that of images."""
    for name in _IMAGE_NAMES:
        if found := _look_up(schema, name):
            return found
    fields = [require_column(schema, name) for name in _all_names(schema)]
    typed = [
        each for each in fields if _is_sparks_image(each.dataType) or _is_hub_image(each.dataType)
    ]
    return typed[0] if len(typed) == 1 else None


def _is_sparks_image(kind: T.DataType) -> bool:
    return isinstance(kind, T.StructType) and {"nChannels", "data"}.issubset(kind.names)


def _is_hub_image(kind: T.DataType) -> bool:
    """Hugging Face's data sets store an image file as a struct of its bytes and its path."""
    return isinstance(kind, T.StructType) and {"bytes", "path"}.issubset(kind.names)


@dataclass(frozen=True)
class _Selector:
    schema: T.StructType
    names: ColumnNames

    def find(self, name: str, required: bool = False) -> Field | None:
        if name in self.names.renamed:
            return require_column(self.schema, self.names.renamed[name])
        if name == "data":
            found = default_image_column(self.schema)
        else:
            usual_names = _ID_NAMES if name == "id" else [name]
            found = next(filter(None, (_look_up(self.schema, each) for each in usual_names)), None)
        return found or (require_column(self.schema, name) if required else None)

    def id(self, number: Column) -> Column:
        if found := self.find("id"):
            return found.values.cast("string")
        images = self.find("data")
        if images and isinstance(images.dataType, T.StructType):
            if "origin" in images.dataType.names:
                return images.values["origin"]
            if _is_hub_image(images.dataType):
                return F.coalesce(images.values["path"].cast("string"), number.cast("string"))
        return number.cast("string")

    def image(self, source: Field, layer: pb.LayerParameter, index: int) -> Column:
        """A struct of data, channels, height, width and encoded."""
        kind, data = source.dataType, source.values
        declared = (
            layer.cos_data_param.top[index] if layer.type == "CoSData" else layer.memory_data_param
        )
        sizes = {name: F.lit(getattr(declared, name)) for name in ("channels", "height", "width")}
        if _is_sparks_image(kind):
            sizes = {
                "channels": data["nChannels"],
                "height": data["height"],
                "width": data["width"],
            }
            return _image_struct(data["data"], sizes, F.lit(False))
        if isinstance(kind, T.StructType):
            inner = "bytes" if _is_hub_image(kind) else "image"
            if inner in kind.names:
                kind, data = kind[inner].dataType, data[inner]
        if isinstance(kind, T.StringType) and self.names.base64:
            kind, data = T.BinaryType(), F.try_to_binary(data, F.lit("base64"))
        if type(kind).__name__ == "VectorUDT":
            kind, data = T.ArrayType(T.FloatType()), numbers(source)
        is_array = isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.NumericType)
        if not (is_array or isinstance(kind, T.BinaryType)):
            raise SparkdlError(
                f'the column "{source.name}" is {kind.simpleString()}, not an image. Read image '
                'files with spark.read.format("binaryFile"), and use the column "content".'
            )
        if _is_hub_image(source.dataType):
            return _image_struct(data, sizes, F.lit(True))
        if isinstance(declared, pb.CoSDataParameter.TopBlob):
            return _image_struct(data, sizes, F.lit(declared.type != pb.CoSDataParameter.RAW_IMAGE))
        for name in sizes:
            if found := self.find(name):
                sizes[name] = F.coalesce(found.values.try_cast("int"), sizes[name])
        # With nothing to say which it is, bytes that cannot be the pixels are a file.
        encoded = F.lit(self.names.encoded)
        if not (self.names.encoded or is_array):
            count = sizes["channels"].cast("double") * sizes["height"] * sizes["width"]
            encoded = (F.length(data) != count) | _begins_as_image_file(data)
        if found := self.find("encoded"):
            encoded = F.coalesce(found.values.try_cast("boolean"), encoded)
        return _image_struct(data, sizes, encoded)


def _begins_as_image_file(data: Column) -> Column:
    """For a file that happens to be as long as the pixels. A JPEG must end as one too."""
    ends = F.concat(F.hex(F.substring(data, 1, 12)), F.hex(F.substring(data, -2, 2)))
    return ends.rlike("^(89504E470D0A1A0A|FFD8FF.*FFD9$|474946383[79]61|52494646.{8}57454250)")


def _image_struct(data: Column, sizes: Mapping[str, Column], encoded: Column) -> Column:
    named = [size.cast("int").alias(name) for name, size in sizes.items()]
    return F.struct(data.alias("data"), *named, encoded.alias("encoded"))
