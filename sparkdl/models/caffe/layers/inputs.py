"""Layers whose tops are handed to the net, or made up."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.declared import DATA_OPTIONS, batch_axes, declared_shapes
from sparkdl.models.caffe.layers.base import MANY, Layer, Source, layer_type, require
from sparkdl.models.caffe.net.fillers import check_filler, fill


@layer_type("Input", reads="input_param")
class Input(Layer):
    bottom_count = (0, 0)
    top_count = (1, MANY)

    def declared_shapes(self) -> dict[str, Shape]:
        tops, shapes = self.proto.top, [tuple(each.dim) for each in self.proto.input_param.shape]
        require(
            len(shapes) in (0, 1, len(tops)),
            f"it has {len(shapes)} shapes for {len(tops)} tops. Give one for each, or one for all.",
        )
        return dict(zip(tops, shapes * len(tops), strict=False))

    def shapes_with(self, given: Mapping[str, Shape]) -> dict[str, Shape]:
        return self.declared_shapes() | {top: given[top] for top in self.proto.top if top in given}


class Data(Input):
    """`sparkdl.data` reads the records. To the net they are inputs like any other."""

    def declared_shapes(self) -> dict[str, Shape]:
        return declared_shapes(self.proto)

    def shapes_with(self, given: Mapping[str, Shape]) -> dict[str, Shape]:
        """The other tops follow the batch size that is given for one."""
        shapes, axes = super().shapes_with(given), batch_axes(self.proto)
        sizes = [given[top][axis : axis + 1] for top, axis in axes.items() if top in given]
        for top, shape in shapes.items():
            if sizes and top not in given:
                shapes[top] = shape[: axes[top]] + sizes[0] + shape[axes[top] + 1 :]
        return shapes


for _name, _options in DATA_OPTIONS.items():
    layer_type(_name, reads=_options)(Data)


@layer_type("DummyData", reads="dummy_data_param")
class DummyData(Source):
    bottom_count = (0, 0)
    top_count = (1, MANY)

    def setup(self) -> None:
        super().setup()
        param = self.proto.dummy_data_param
        old = {name: getattr(param, name) for name in ("num", "channels", "height", "width")}
        if any(old.values()):
            require(not param.shape, "it sets both shape and num, channels, height or width.")
            self.shapes = list(zip(*(self._per_top(*each) for each in old.items()), strict=True))
        else:
            self.shapes = [tuple(each.dim) for each in self._per_top("shape", param.shape)]
        self.fillers = self._per_top("data_filler", param.data_filler or [pb.FillerParameter()])
        for filler in self.fillers:
            check_filler(filler)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return self.shapes

    def forward(self) -> list[Tensor]:
        pairs = zip(self.shapes, self.fillers, strict=True)
        return [fill(self.anchor.new_empty(shape), filler) for shape, filler in pairs]

    def _per_top(self, name: str, values: Sequence[Any]) -> list[Any]:
        tops = len(self.proto.top)
        require(
            len(values) in (1, tops),
            f"it has {len(values)} {name} for {tops} tops. Give one for each, or one for all.",
        )
        return (list(values) * tops)[:tops]
