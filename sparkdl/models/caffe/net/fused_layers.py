"""The layers that `fuse` puts in the place of a net's own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.models.caffe.layers.activations import ReLU
from sparkdl.models.caffe.layers.arithmetic import Scale
from sparkdl.models.caffe.layers.base import Layer
from sparkdl.models.caffe.layers.convolution import Convolution
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.normalization import BatchNorm
from sparkdl.models.caffe.layers.operations import channels_last
from sparkdl.models.caffe.layers.pooling import Pooling
from sparkdl.models.caffe.layers.precision import at_least_float32, without_autocast
from sparkdl.models.caffe.net.folding import optimized_copy
from sparkdl.user_code import running


class Fused(Layer):
    """A layer that takes the place, and the name, of the first of the layers that it joins.

    It has no blobs of its own.
    """

    top_can_be_overwritten = True

    def __init__(self, first: Layer) -> None:
        # Layer's constructor is skipped, since `first` has checked the options already.
        torch.nn.Module.__init__(self)
        self.precision = first.precision
        self.proto = first.proto
        self.blob_shapes = []
        self.top_shapes = first.top_shapes  # type: ignore[method-assign]


class ScaledNorm(Fused):
    """A BatchNorm and the Scale after it, as one call of torch's batch_norm."""

    def __init__(self, norm: BatchNorm, scale: Scale) -> None:
        super().__init__(norm)
        self.norm = norm
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        scale, *bias = self.scale.blobs
        return self.norm.normalize(x, scale, bias[0] if bias else None)


class PoolThenRectify(Fused):
    """A ReLU and the max pooling after it, in the reverse order.

    The result is the same, and the ReLU has fewer values to work on.
    """

    top_can_be_overwritten = False

    def __init__(self, relu: ReLU, pooling: Pooling) -> None:
        super().__init__(relu)
        self.pooling = pooling

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.pooling(x), inplace=True)


class FinalModule(Fused):
    """A torch module whose weights are final. An optimized copy runs if it gives equal results."""

    top_can_be_overwritten = False

    def __init__(self, source: ModuleLayer) -> None:
        super().__init__(source)
        self.source = source
        self.optimized: torch.nn.Module | None = None
        self._has_tried = False

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        if not self._has_tried and all(x.dim() == 4 for x in bottoms):
            self.optimized = self._optimize(bottoms)
            self._has_tried = True
        if self.optimized is None:
            return self.source.forward(*bottoms)
        with running(self.source.label):
            inputs = [x.clone(memory_format=torch.channels_last) for x in bottoms]
            return self.source.tops(self.optimized(*inputs))

    def _optimize(self, bottoms: Sequence[Tensor]) -> torch.nn.Module | None:
        # The copy is checked on seeded noise, since real images might be blank. That also makes
        # the outcome the same in every partition.
        generator = torch.Generator().manual_seed(0)
        noise = [
            torch.randn(2, *x.shape[1:], generator=generator).to(at_least_float32(x))
            for x in bottoms
        ]
        self.source.set_mode()
        # Rounding to bfloat16 would make every copy look wrong.
        with without_autocast(bottoms[0].device):
            return optimized_copy(self.source.module, noise, self.source.tops)


class FinalConvolution(Fused):
    """A 2-D convolution whose weights are final, with any BatchNorm, Scale and ReLU folded in.

    On a CPU, its weights are converted once to the layout that oneDNN computes in.
    """

    def __init__(
        self,
        source: Convolution,
        weight: Tensor,
        bias: Tensor | None = None,
        rectifies: bool = False,
    ) -> None:
        super().__init__(source)
        self.source = source
        self.rectifies = rectifies
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self._packed: Tensor | None = None

    def scaled(self, factor: Tensor, offset: Tensor | None = None) -> "FinalConvolution":
        """Returns a convolution that gives factor * output + offset, with both for each channel."""
        weight = self.weight * factor.view(-1, 1, 1, 1)
        bias = torch.zeros_like(factor) if self.bias is None else self.bias * factor
        if offset is not None:
            bias = bias + offset
        return FinalConvolution(self.source, weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        window = self.source.window(2)
        if x.dim() != 4:
            batch_shape = x.shape[:-3]
            y = self.forward(x.reshape(-1, *x.shape[-3:]))
            return y.reshape(*batch_shape, *y.shape[1:])
        has_onednn = x.is_cpu and torch.backends.mkldnn.is_available()
        if not has_onednn or not x.numel() or torch.is_autocast_enabled("cpu"):
            y = self.source.compute(x, self.weight, self.bias, window)
            return F.relu(y, inplace=True) if self.rectifies else y
        x = channels_last(window.extended(x))
        # These are the operators that torch.compile uses for the same purpose.
        ops = torch.ops.mkldnn
        geometry = (window.pad, window.stride, window.dilation, self.source.groups(x.shape[1]))
        if self._packed is None:
            self._packed = ops._reorder_convolution_weight(self.weight, *geometry, x.shape)
        activation = "relu" if self.rectifies else "none"
        # The last two arguments are the activation's scalars and algorithm. ReLU has neither.
        top: Tensor = ops._convolution_pointwise(
            x, self._packed, self.bias, *geometry, activation, [], ""
        )
        return top
