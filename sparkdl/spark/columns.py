"""Selects what a data layer reads from a DataFrame, as the columns "id", "0", "1" and so on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.data.sources.columns import IMAGE_FIELDS
from sparkdl.data.streams.image_column import SIZES, ImageColumn
from sparkdl.data.streams.projection import Taken
from sparkdl.errors import SparkdlError, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.declared import record_columns
from sparkdl.spark.fields import Field, all_names, is_vector_type, look_up, require_column

_IMAGE_NAMES = ("data", "content", "image")
ID_NAMES = ("id", "SampleID", "path")
#: These layers name their own columns, and need all of them. Others read an image and a label.
_NAMED_COLUMN_LAYERS = ("CoSData", "HDF5Data")


@dataclass(frozen=True)
class ColumnNames:
    #: The DataFrame's name for each of the layer's columns, and for "id".
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: The columns that come back beside the features, as "kept0", "kept1" and so on.
    kept: Sequence[str] = ()
    #: Whether a row is taken for an encoded image, if it does not say so itself.
    encoded: bool = False
    #: Whether images are base64 text, which is how JSON stores bytes.
    base64: bool = False


def describe_columns(schema: T.StructType, layer: pb.LayerParameter, names: ColumnNames) -> str:
    """Says which columns the layer reads, in words for the user."""
    selector = Selector(schema, names)
    roles = {"data": "images", "label": "labels", "id": "ids"}
    layer_columns = [name for name, _ in record_columns(layer)]
    if layer.type in _NAMED_COLUMN_LAYERS:
        roles = {"id": "ids"}
    else:
        layer_columns += ["channels", "height", "width", "encoded"]
    found = {name: selector.find(name) for name in (*layer_columns, "id")}
    return ", ".join(
        f'{roles.get(name, name)} in "{each.name}"' for name, each in found.items() if each
    )


def select_records(frame: DataFrame, layer: pb.LayerParameter, names: ColumnNames) -> DataFrame:
    number = F.lit(None) if frame.isStreaming else F.monotonically_increasing_id()
    return frame.select(*record_expressions(frame.schema, layer, names, number))


def record_expressions(
    schema: T.StructType, layer: pb.LayerParameter, names: ColumnNames, number: Column
) -> list[Column]:
    """Returns the expressions of the id, of the layer's columns, and of the kept columns.

    `number` is the id of a row that has none.
    """
    selector = Selector(schema, names)
    layer_columns = record_columns(layer)
    known = ["id", *(name for name, _ in layer_columns)]
    for name in names.renamed:
        if name not in known:
            raise SparkdlError(
                f'the data layer reads no column "{name}".{suggest_or_list(name, known)}'
            )
    selected = []
    for index, (name, is_image) in enumerate(layer_columns):
        found = selector.find(name, required=index == 0 or layer.type in _NAMED_COLUMN_LAYERS)
        if found and is_image:
            selected.append(selector.image(found, layer, index).expression())
        elif found:
            selected.append(numbers(found))
    kept = [require_column(schema, name).values for name in names.kept]
    return [
        selector.id(number).alias("id"),
        *(each.alias(str(index)) for index, each in enumerate(selected)),
        *(each.alias(f"kept{index}") for index, each in enumerate(kept)),
    ]


def image_source(schema: T.StructType, images: Field) -> "ImageSource":
    """For images that no data layer describes. An unknown size is 0.

    Bytes are image files, unless the frame has all those columns, as `convert` writes them.
    """
    if set(IMAGE_FIELDS).issubset(schema.names):
        selector = Selector(schema, ColumnNames())
    else:
        # A column such as "height" is then the user's own, and says nothing about the image.
        is_binary = isinstance(images.dataType, T.BinaryType)
        selector = Selector(T.StructType(), ColumnNames(encoded=is_binary))
    return selector.image(images, pb.LayerParameter(), 0)


def numbers(source: Field) -> Column:
    """Returns the column as a double, as text or as a flat array<float>."""
    kind = source.dataType
    values = source.values
    if is_vector_type(kind):
        from pyspark.ml.functions import vector_to_array

        return F.when(values.isNotNull(), vector_to_array(values, "float32"))
    while isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.ArrayType):
        kind = kind.elementType
        values = F.flatten(values)
    element = kind.elementType if isinstance(kind, T.ArrayType) else kind
    if isinstance(element, T.NumericType | T.BooleanType | T.NullType):
        return values.cast("array<float>" if isinstance(kind, T.ArrayType) else "double")
    if isinstance(kind, T.StringType):
        return values
    raise SparkdlError(
        f'the column "{source.name}" is {kind.simpleString()}, but must be a number, text, an '
        "array of numbers or a vector."
    )


def default_image_column(schema: T.StructType) -> Field | None:
    """Returns the first column with a usual name, or else the only one with an image's type."""
    for name in _IMAGE_NAMES:
        if found := look_up(schema, name):
            return found
    fields = [require_column(schema, name) for name in all_names(schema)]
    typed = [
        each for each in fields if is_spark_image(each.dataType) or is_hub_image(each.dataType)
    ]
    return typed[0] if len(typed) == 1 else None


def is_spark_image(kind: T.DataType) -> bool:
    return isinstance(kind, T.StructType) and {"nChannels", "data"}.issubset(kind.names)


def is_hub_image(kind: T.DataType) -> bool:
    """Hugging Face's data sets store an image file as a struct of its bytes and its path."""
    return isinstance(kind, T.StructType) and {"bytes", "path"}.issubset(kind.names)


@dataclass(frozen=True)
class Selector:
    schema: T.StructType
    names: ColumnNames

    def find(self, name: str, required: bool = False) -> Field | None:
        if name in self.names.renamed:
            return require_column(self.schema, self.names.renamed[name])
        if name == "data":
            found = default_image_column(self.schema)
        else:
            usual_names = ID_NAMES if name == "id" else [name]
            found = next(filter(None, (look_up(self.schema, each) for each in usual_names)), None)
        if found is None and required:
            return require_column(self.schema, name)
        return found

    def id(self, number: Column) -> Column:
        if found := self.find("id"):
            return found.values.cast("string")
        images = self.find("data")
        if images and isinstance(images.dataType, T.StructType):
            if "origin" in images.dataType.names:
                return images.values["origin"]
            if is_hub_image(images.dataType):
                return F.coalesce(images.values["path"].cast("string"), number.cast("string"))
        return number.cast("string")

    def image(self, source: Field, layer: pb.LayerParameter, index: int) -> "ImageSource":
        """Chooses what gives the images of the layer's column number `index`."""
        if is_spark_image(source.dataType):
            fields = [source.inner(name) for name in ("nChannels", "height", "width")]
            sizes = dict(zip(SIZES, fields, strict=True))
            return ImageSource(source.inner("data"), encoded=False, sizes=sizes)
        declared = (
            layer.cos_data_param.top[index] if layer.type == "CoSData" else layer.memory_data_param
        )
        defaults = {name: getattr(declared, name) for name in SIZES}
        data = self._image_data(source)
        if is_hub_image(source.dataType):
            return ImageSource(data, encoded=True, default_sizes=defaults)
        if isinstance(declared, pb.CoSDataParameter.TopBlob):
            is_encoded = declared.type != pb.CoSDataParameter.RAW_IMAGE
            return ImageSource(data, encoded=is_encoded, default_sizes=defaults)
        is_bytes = isinstance(data.dataType, T.BinaryType | T.StringType)
        return ImageSource(
            data,
            encoded=None if is_bytes and not self.names.encoded else self.names.encoded,
            sizes={name: found for name in SIZES if (found := self.find(name))},
            default_sizes=defaults,
            encoded_column=self.find("encoded"),
        )

    def _image_data(self, source: Field) -> Field:
        """Returns what holds an image column's bytes, or its array of numbers."""
        data = source
        if isinstance(source.dataType, T.StructType):
            inner = "bytes" if is_hub_image(source.dataType) else "image"
            if inner in source.dataType.names:
                data = source.inner(inner)
        kind = data.dataType
        is_base64 = isinstance(kind, T.StringType) and self.names.base64
        is_array = isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.NumericType)
        if isinstance(kind, T.BinaryType) or is_base64 or is_array or is_vector_type(kind):
            return data
        raise SparkdlError(
            f'the column "{source.name}" is {kind.simpleString()}, not an image. Read image files '
            'with spark.read.format("binaryFile"), and use the column "content".'
        )


@dataclass(frozen=True)
class ImageSource:
    """The columns that make up images. Both Spark and a stream can read them."""

    #: Bytes, base64 text, an array of numbers or a vector.
    data: Field
    #: Whether the data is an image file. None lets each row's bytes decide.
    encoded: bool | None
    #: By the names in SIZES, where there are such columns.
    sizes: Mapping[str, Field] = field(default_factory=dict)
    #: By the names in SIZES, for a row that has no such size.
    default_sizes: Mapping[str, int] = field(default_factory=dict)
    #: Where this column has a value, that counts and not `encoded`.
    encoded_column: Field | None = None

    def expression(self) -> Column:
        """Returns a struct of data, channels, height, width and encoded."""
        data = self.data.values
        if isinstance(self.data.dataType, T.StringType):
            data = F.try_to_binary(data, F.lit("base64"))
        elif is_vector_type(self.data.dataType):
            data = numbers(self.data)
        sizes = {name: self._size(name) for name in SIZES}
        if self.encoded is None:
            # Bytes are a file if they cannot be raw pixels.
            count = sizes["channels"].cast("double") * sizes["height"] * sizes["width"]
            encoded = (F.length(data) != count) | _begins_as_image_file(data)
        else:
            encoded = F.lit(self.encoded)
        if self.encoded_column:
            encoded = F.coalesce(self.encoded_column.try_cast("boolean"), encoded)
        return _image_struct(data, sizes, encoded)

    def streamed(self) -> ImageColumn:
        """Returns what makes the same struct from streamed rows."""
        return ImageColumn(
            data=Taken(self.data.path),
            sizes={name: Taken(size.path) for name, size in self.sizes.items()},
            encoded=self.encoded,
            encoded_column=Taken(self.encoded_column.path) if self.encoded_column else None,
            default_sizes=self.default_sizes,
        )

    def _size(self, name: str) -> Column:
        choices = [self.sizes[name].try_cast("int")] if name in self.sizes else []
        if name in self.default_sizes:
            choices.append(F.lit(self.default_sizes[name]))
        return F.coalesce(*choices)


def _begins_as_image_file(data: Column) -> Column:
    """Recognizes PNG, JPEG, GIF and WebP, for a file that is just as long as raw pixels would be.

    JPEG's signature is short, so its last two bytes are checked too.
    """
    ends = F.concat(F.hex(F.substring(data, 1, 12)), F.hex(F.substring(data, -2, 2)))
    return ends.rlike("^(89504E470D0A1A0A|FFD8FF.*FFD9$|474946383[79]61|52494646.{8}57454250)")


def _image_struct(data: Column, sizes: Mapping[str, Column], encoded: Column) -> Column:
    named = [size.cast("int").alias(name) for name, size in sizes.items()]
    return F.struct(data.alias("data"), *named, encoded.alias("encoded"))
