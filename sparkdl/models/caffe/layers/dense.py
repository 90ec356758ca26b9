"""Fully connected layers, and plain learned tensors."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.data.captions.vocabulary import PADDING
from sparkdl.models.caffe.formats.data_layers import LabelRange
from sparkdl.models.caffe.layers.base import BlobSpec, Layer, layer_type
from sparkdl.models.caffe.layers.checks import canonical_axis, require
from sparkdl.models.caffe.layers.labels import check_indices
from sparkdl.models.caffe.layers.operations import channels_last, is_tracing
from sparkdl.models.caffe.layers.precision import Precision


@layer_type("InnerProduct", reads="inner_product_param")
class InnerProduct(Layer):
    precision = Precision.AUTOCAST
    top_can_be_overwritten = True

    def setup(self) -> None:
        self.param = self.proto.inner_product_param
        self.blob_count = 2 if self.param.bias_term else 1
        require(self.param.num_output, "it needs a num_output of 1 or more.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        axis = canonical_axis(self.param.axis, bottoms[0])
        return [(*bottoms[0][:axis], self.param.num_output)]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        return self._specs(math.prod(bottoms[0][self.param.axis :]))

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        # The ones stand in for missing axes. Loading reports such a weight as not fitting.
        rows, columns = (1, 1, *stored[0])[-2:]
        return self._specs(rows if self.param.transpose else columns)

    def _specs(self, inputs: int) -> Sequence[BlobSpec]:
        outputs = self.param.num_output
        weight = (inputs, outputs) if self.param.transpose else (outputs, inputs)
        specs = [BlobSpec(weight, self.param.weight_filler)]
        if self.param.bias_term:
            specs.append(BlobSpec((outputs,), self.param.bias_filler))
        return specs

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.blobs
        if self.param.transpose:
            weight = weight.t()
        if x.dim() == 4 and x.requires_grad and not (x.is_contiguous() or is_tracing()):
            # The bottom is channels-last, but its gradient would not be. The earlier layers would
            # then copy between the two layouts. The view keeps the hook to this layer's gradient.
            x = x.view_as(x)
            x.register_hook(_gradient_to_channels_last)
        return F.linear(x.flatten(self.param.axis), weight, *bias)


def _gradient_to_channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else channels_last(gradient)


@layer_type("Embed", reads="embed_param")
class Embed(Layer):
    top_can_be_overwritten = True

    def setup(self) -> None:
        param = self.proto.embed_param
        self.param = param
        self.blob_count = 2 if param.bias_term else 1
        require(param.num_output and param.input_dim, "it needs a num_output and an input_dim.")

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [(*bottoms[0], self.param.num_output)]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        param = self.param
        specs = [BlobSpec((param.input_dim, param.num_output), param.weight_filler)]
        if param.bias_term:
            specs.append(BlobSpec((param.num_output,), param.bias_filler))
        return specs

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        return self.blob_specs()

    def label_range(self, *bottoms: Shape) -> LabelRange:
        return LabelRange(self.param.input_dim, PADDING)

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.blobs
        indices = x.detach().long()
        # Captions are padded with -1. Caffe reads outside its weights there, and here it is zeros.
        is_padding = indices == PADDING
        indices = indices.masked_fill(is_padding, 0)
        check_indices(indices, len(weight), "index", "rows (input_dim)")
        rows = F.embedding(indices, weight).masked_fill(is_padding[..., None], 0)
        return rows + bias[0] if bias else rows


@layer_type("Parameter", reads="parameter_param")
class Parameter(Layer):
    bottom_count = (0, 0)
    blob_count = 1

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return [tuple(self.proto.parameter_param.shape.dim)]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        return [BlobSpec(self.top_shapes()[0])]

    def forward(self) -> Tensor:
        return self.blobs[0].clone()
