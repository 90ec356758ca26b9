"""The `Python` layer: a class written for pycaffe, run on NumPy copies of its bottoms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sparkdl.arrays import Shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import MANY, BlobSpec, Source, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.models.caffe.net import pycaffe
from sparkdl.user_code import find, running


@layer_type("Python", reads="python_param")
class Python(Source):
    """Calls `setup` and `reshape` once, and then `reshape` before each `forward`, as Caffe does."""

    bottom_count = (0, MANY)
    top_count = (0, MANY)
    reads_values = True
    has_effects = True
    needs_shapes = True
    precision = Precision.AUTOCAST

    def setup(self) -> None:
        super().setup()
        proto = self.proto
        param = proto.python_param
        require(param.module and param.layer, "its python_param needs a module and a layer.")
        pycaffe.offer()
        self._class = find(f"{param.module}.{param.layer}", self.files.folder)
        self._instance: Any = None
        self._bottoms = [pycaffe.Blob() for _ in proto.bottom]
        self._tops: list[pycaffe.Blob] = []
        for index, name in enumerate(proto.top):
            is_in_place = index < len(proto.bottom) and proto.bottom[index] == name
            self._tops.append(self._bottoms[index] if is_in_place else pycaffe.Blob())
        # With no bottom it is a data layer, which keeps its own place in its records.
        self.carries_state = not proto.bottom
        self._own_blobs = pycaffe.BlobVec()
        self._shapes: dict[Sequence[Shape], list[Shape]] = {}

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        if bottoms not in self._shapes:
            for blob, shape in zip(self._bottoms, bottoms, strict=True):
                blob.reshape(*shape)
            if self._instance is None:
                self._create()
            self._call("reshape", self._bottoms, self._tops)
            self._shapes[bottoms] = [top.shape for top in self._tops]
            self.blob_count = len(self._own_blobs)
        return self._shapes[bottoms]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        return [BlobSpec(blob.shape, initial=torch.tensor(blob.data)) for blob in self._own_blobs]

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        tops: Sequence[Tensor] = _PythonFunction.apply(self, *bottoms, *self.blobs)  # type: ignore[no-untyped-call]
        return tops

    def run_forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Runs the user's `forward`. `tensors` are the bottoms, and then the layer's own."""
        blobs = [*self._bottoms, *self._own_blobs]
        arrays = [tensor.detach().float().cpu().numpy() for tensor in tensors]
        for blob, array in zip(blobs, arrays, strict=True):
            blob.reshape(*array.shape)
            blob.data[...] = array
            # The gradient is cleared now, and not before the backward pass, because some losses
            # work it out in their forward pass.
            blob.diff[...] = 0
        self._call("reshape", self._bottoms, self._tops)
        self._call("forward", self._bottoms, self._tops)
        # Its edits are copied back. As in Caffe, later layers see what it wrote into a bottom, and
        # statistics that it keeps in its own blobs are there for the next batch.
        for blob, array, tensor in zip(blobs, arrays, tensors, strict=True):
            edited = blob.shape == array.shape and not np.array_equal(blob.data, array)
            if edited and blob not in self._tops:
                tensor.data.copy_(torch.from_numpy(blob.data))
        return tuple(self.prototype.new_tensor(top.data) for top in self._tops)

    def run_backward(
        self, gradients: Sequence[Tensor], needs_gradient: Sequence[bool]
    ) -> list[Any]:
        """Runs the user's `backward` on the gradients of the tops.

        Returns a gradient, or None, for each bottom and then for each of the layer's own tensors.
        """
        blobs = [*self._bottoms, *self._own_blobs]
        for top, gradient in zip(self._tops, gradients, strict=True):
            top.diff[...] = gradient.float().cpu().numpy()
        propagate_down = needs_gradient[: len(self._bottoms)]
        self._call("backward", self._tops, propagate_down, self._bottoms)
        pairs = zip(blobs, needs_gradient, strict=True)
        return [self.prototype.new_tensor(blob.diff) if needed else None for blob, needed in pairs]

    def _create(self) -> None:
        with running(self._class.__name__):
            self._instance = pycaffe.instantiate(self._class, self._own_blobs)
            self._instance.param_str = self.proto.python_param.param_str
        self._call("setup", self._bottoms, self._tops)

    def _call(self, method: str, *arguments: Sequence[Any]) -> None:
        name = self._class.__name__
        require(hasattr(self._instance, method), f"{name} has no {method} method. Add one.")
        with running(f"{name}.{method}"):
            self._instance.phase = pb.TRAIN if self.in_training else pb.TEST
            getattr(self._instance, method)(*map(list, arguments))


class _PythonFunction(torch.autograd.Function):
    """Connects a Python layer's two passes to autograd."""

    @staticmethod
    def forward(ctx: Any, layer: Python, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.layer = layer
        return layer.run_forward(tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *ctx.layer.run_backward(gradients, ctx.needs_input_grad[1:])
