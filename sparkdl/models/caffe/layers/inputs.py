"""Layers with no bottoms, whose tops are given to the net or come from fillers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.declared import DATA_OPTIONS, batch_axes, declared_shapes
from sparkdl.models.caffe.layers.base import MANY, Layer, Source, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.net.fillers import check_filler, fill


@layer_type("Input", reads="input_param")
class Input(Layer):
    bottom_count = (0, 0)
    top_count = (1, MANY)

    def declared_shapes(self) -> dict[str, Shape]:
        tops = self.proto.top
        shapes = [tuple(shape.dim) for shape in self.proto.input_param.shape]
        if not shapes:
            return {}
        require(
            len(shapes) in (1, len(tops)),
            f"it has {len(shapes)} shapes for {len(tops)} tops. Give one for each, or one for all.",
        )
        if len(shapes) == 1:
            return dict.fromkeys(tops, shapes[0])
        return dict(zip(tops, shapes, strict=True))

    def shapes_with(self, given: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shapes of its tops. Those that are `given` replace the declared ones."""
        return self.declared_shapes() | {top: given[top] for top in self.proto.top if top in given}


class Data(Input):
    """Any data layer. Its records are read outside the net, and come in as other inputs do."""

    def declared_shapes(self) -> dict[str, Shape]:
        return declared_shapes(self.proto)

    def shapes_with(self, given: Mapping[str, Shape]) -> dict[str, Shape]:
        """When the shape of one top is given, the other tops take its batch size."""
        shapes = super().shapes_with(given)
        axes = batch_axes(self.proto)
        # These are slices, since a given shape may be too short to have the axis.
        given_sizes = [given[top][axis : axis + 1] for top, axis in axes.items() if top in given]
        if not given_sizes:
            return shapes
        for top, shape in shapes.items():
            if top not in given:
                axis = axes[top]
                shapes[top] = shape[:axis] + given_sizes[0] + shape[axis + 1 :]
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
        old_fields = {name: getattr(param, name) for name in ("num", "channels", "height", "width")}
        if any(old_fields.values()):
            require(not param.shape, "it sets both shape and num, channels, height or width.")
            sizes = [self._per_top(name, values) for name, values in old_fields.items()]
            self.shapes = list(zip(*sizes, strict=True))
        else:
            self.shapes = [tuple(each.dim) for each in self._per_top("shape", param.shape)]
        self.fillers = self._per_top("data_filler", param.data_filler or [pb.FillerParameter()])
        for filler in self.fillers:
            check_filler(filler)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return self.shapes

    def forward(self) -> list[Tensor]:
        pairs = zip(self.shapes, self.fillers, strict=True)
        return [fill(self.prototype.new_empty(shape), filler) for shape, filler in pairs]

    def _per_top(self, name: str, values: Sequence[Any]) -> list[Any]:
        """Returns one value for each top, from a field that may give one for all."""
        tops = len(self.proto.top)
        require(
            len(values) in (1, tops),
            f"it has {len(values)} {name} for {tops} tops. Give one for each, or one for all.",
        )
        return [values[0]] * tops if len(values) == 1 else list(values)
