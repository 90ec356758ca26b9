"""Reads from a data layer's proto where its records come from."""

from dataclasses import dataclass

from sparkdl.data.sources.origin import Kind, Origin
from sparkdl.errors import SparkdlError, suggest_or_list
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.declared import DATA_OPTIONS

#: Layers whose tops come from a source of records.
DATA_LAYER_TYPES = tuple(DATA_OPTIONS)

_PACKAGE = "com.yahoo.ml.caffe."
_READERS: dict[str, Kind] = {
    "LMDB": "lmdb",
    "ImageDataFrame": "frame",
    "DataFrameSource": "frame",
    "SeqImageDataSource": "sequence",
}
USE_CONVERT = "Put the images in an LMDB or in parquet, with `sparkdl convert`."


@dataclass(frozen=True)
class LabelRange:
    """The labels that a layer accepts: 0 to `classes` - 1, and `ignored`."""

    classes: int
    ignored: int | None = None


def warn_about_unused_fields(layer: pb.LayerParameter, place: str) -> None:
    for field, value in layer.data_param.ListFields():
        if field.name in ("rand_skip", "force_encoded_color") and value:
            warn_once(f"{place}: {field.name} has no effect, here as in Caffe 1.0.")


def read_origin(layer: pb.LayerParameter) -> Origin:
    if layer.type == "WindowData":
        raise SparkdlError(
            "WindowData is not supported. Cut the windows out beforehand and list them for an "
            "ImageData layer, or sample them in a Python data layer."
        )
    if layer.source_class and layer.type in ("ImageData", "HDF5Data"):
        raise SparkdlError(f"{layer.type} takes no source_class. Use MemoryData or CoSData.")
    if layer.type == "ImageData":
        return Origin("images", layer.image_data_param.root_folder, layer.image_data_param.source)
    if layer.type == "HDF5Data":
        return Origin("hdf5", layer.hdf5_data_param.source)
    kind = _reader_kind(layer)
    memory = layer.memory_data_param
    blocks = {"Data": layer.data_param, "CoSData": layer.cos_data_param}
    param = blocks.get(layer.type, memory)
    if kind != "frame":
        for field, _ in param.ListFields():
            if field.name.startswith("dataframe_"):
                raise SparkdlError(f"{field.name} applies only to a DataFrame. Remove it.")
    if layer.data_param.HasField("backend") and layer.data_param.backend != pb.DataParameter.LMDB:
        raise SparkdlError(f"LevelDB is not supported. {USE_CONVERT}")
    if kind == "custom":
        reader = layer.source_class
    else:
        reader = getattr(param, "dataframe_format", "parquet")
    path = getattr(param, "source", "")
    select = tuple(memory.dataframe_column_select)
    return Origin(kind, path, reader=reader, select=select, encoded=memory.image_encoded)


def _reader_kind(layer: pb.LayerParameter) -> Kind:
    name = layer.source_class.removeprefix(_PACKAGE)
    if not name and layer.type == "MemoryData":
        raise SparkdlError(
            f'it names no reader. Add source_class: "{_PACKAGE}LMDB", and the path as '
            "memory_data_param's source."
        )
    name = name or ("DataFrameSource" if layer.type == "CoSData" else "LMDB")
    if name not in _READERS:
        is_dotted = "." in name or ":" in name
        is_java_class = layer.source_class.startswith(("com.", "org."))
        if is_dotted and not is_java_class:
            return "custom"
        hint = suggest_or_list(layer.source_class, [_PACKAGE + each for each in _READERS])
        raise SparkdlError(
            f'the source_class "{layer.source_class}" is unknown.{hint} A reader of your own is a '
            'Python class, named as "module.Class".'
        )
    if layer.type == "CoSData" and _READERS[name] != "frame":
        raise SparkdlError(
            f"CoSData reads columns, so its source_class is {_PACKAGE}DataFrameSource."
        )
    return _READERS[name]
