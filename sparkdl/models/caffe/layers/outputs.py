"""Layers that end a branch of the net."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.models.caffe.formats.row_files import RowFiles
from sparkdl.models.caffe.layers.base import MANY, Layer, layer_type
from sparkdl.models.caffe.layers.checks import as_four_axes, require

#: Takes a file's name, and one batch of rows for each of its datasets.
RowSink = Callable[[str, Mapping[str, Array]], None]


@layer_type("Silence")
class Silence(Layer):
    bottom_count = (1, MANY)
    top_count = (0, 0)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return []

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        return []


@layer_type("HDF5Output", reads="hdf5_output_param")
class HDF5Output(Layer):
    """Appends each batch to an HDF5 file. Caffe itself can write only one batch."""

    bottom_count = (2, 2)
    top_count = (0, 0)
    has_effects = True

    def setup(self) -> None:
        self.file_name = self.proto.hdf5_output_param.file_name
        require(self.file_name, "it needs a file_name.")
        self.sink: RowSink = RowFiles().append

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        data, label = map(as_four_axes, bottoms)
        require(data[0] == label[0], f"it has {data[0]} rows of data, but {label[0]} of labels.")
        return []

    def forward(self, *bottoms: Tensor) -> list[Tensor]:
        data, label = (x.detach().float().reshape(as_four_axes(x.shape)) for x in bottoms)
        self.sink(self.file_name, {"data": data.cpu().numpy(), "label": label.cpu().numpy()})
        return []
