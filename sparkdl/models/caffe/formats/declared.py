"""Works out the shapes of a data layer's tops, as far as its prototxt alone gives them."""

from typing import Any

from sparkdl.arrays import Shape
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb

#: The layers whose tops come from a source of records, and the blocks that each reads.
DATA_OPTIONS = {
    "Data": "data_param transform_param",
    "MemoryData": "memory_data_param transform_param",
    "CoSData": "cos_data_param",
    "ImageData": "image_data_param transform_param",
    "HDF5Data": "hdf5_data_param",
    "WindowData": "window_data_param transform_param",
}

IMAGE_COLUMNS = (
    pb.CoSDataParameter.ENCODED_IMAGE,
    pb.CoSDataParameter.RAW_IMAGE,
    pb.CoSDataParameter.ENCODED_IMAGE_WITH_DIM,
)


def own_block(layer: pb.LayerParameter) -> Any:
    """Returns the block that gives the layer's source and batch size, such as `data_param`."""
    return getattr(layer, DATA_OPTIONS[layer.type].split()[0])


def batch_size(layer: pb.LayerParameter) -> int:
    return int(own_block(layer).batch_size)


def record_columns(layer: pb.LayerParameter) -> list[tuple[str, bool]]:
    """The name of each column that the layer reads, and whether it holds images."""
    if layer.type == "CoSData":
        pairs = zip(layer.top, layer.cos_data_param.top, strict=False)
        return [(column.name or top, column.type in IMAGE_COLUMNS) for top, column in pairs]
    if layer.type == "HDF5Data":
        return [(top, False) for top in layer.top]
    if len(layer.top) == 1:
        return [("data", True)]
    return [("data", True), ("label", False)]


def batch_axes(layer: pb.LayerParameter) -> dict[str, int]:
    """The axis along which each top holds its records."""
    columns = layer.cos_data_param.top if layer.type == "CoSData" else ()
    transposed = {top: int(each.transpose) for top, each in zip(layer.top, columns, strict=False)}
    return dict.fromkeys(layer.top, 0) | transposed


def declared_shapes(layer: pb.LayerParameter) -> dict[str, Shape]:
    """The shape of a whole batch, for each top whose sizes the prototxt gives in full."""
    axes = batch_axes(layer)
    size = batch_size(layer)
    shapes = {}
    for top, sample in zip(layer.top, _sample_shapes(layer), strict=False):
        if sample is not None and all(sample):
            axis = axes[top]
            shapes[top] = (*sample[:axis], size, *sample[axis:])
    return shapes


def column_shape(column: pb.CoSDataParameter.TopBlob) -> Shape:
    """One record's shape in a top of a CoSData layer."""
    sizes: Shape = (column.channels, column.height, column.width)
    if column.type in (
        pb.CoSDataParameter.STRING,
        pb.CoSDataParameter.INT,
        pb.CoSDataParameter.FLOAT,
    ):
        sizes = tuple(size or 1 for size in sizes)
    sizes = cropped(sizes, column.transform_param.crop_size)
    overrides = (column.out_channels, column.out_height, column.out_width)
    sizes = tuple(override or size for override, size in zip(overrides, sizes, strict=True))
    return sizes[: column.sample_num_axes]


def cropped(shape: Shape, crop_size: int) -> Shape:
    """The channels x height x width of an image after a square crop. A size of 0 is no crop."""
    return (shape[0], crop_size, crop_size) if crop_size else shape


def _sample_shapes(layer: pb.LayerParameter) -> list[Shape | None]:
    """One record's shape in each top. A size of 0 is one that only the data can tell."""
    if layer.type == "CoSData":
        if len(layer.top) != len(layer.cos_data_param.top):
            raise SparkdlError(
                f"it has {len(layer.top)} tops, but its cos_data_param describes "
                f"{len(layer.cos_data_param.top)}. Describe each one."
            )
        return list(map(column_shape, layer.cos_data_param.top))
    memory = layer.memory_data_param
    images = layer.image_data_param
    sizes = {
        "Data": (0, 0, 0),
        "MemoryData": (memory.channels, memory.height, memory.width),
        "ImageData": (3 if images.is_color else 1, images.new_height, images.new_width),
        "WindowData": (3, 0, 0),
    }
    if layer.type not in sizes:
        return []
    return [cropped(sizes[layer.type], layer.transform_param.crop_size), ()]
