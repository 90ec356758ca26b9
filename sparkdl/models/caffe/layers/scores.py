"""Layers that score or rank predictions. They have no gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import canonical_axis, require
from sparkdl.models.caffe.layers.labels import Classifier
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.models.caffe.layers.shapes import with_size


@layer_type("Accuracy", reads="accuracy_param")
class Accuracy(Classifier):
    top_count = (1, 2)

    def setup(self) -> None:
        param = self.proto.accuracy_param
        self.axis = param.axis
        self.top_k = param.top_k
        self.ignored = param.ignore_label if param.HasField("ignore_label") else None

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        classes = self.check_shapes(*bottoms)
        require(self.top_k <= classes, f"top_k is {self.top_k}, with {classes} classes.")
        return [(), (classes,)] if len(self.proto.top) == 2 else [()]

    def mean_weights(self, *bottoms: Tensor) -> Sequence[Tensor]:
        _, counts = self._count_by_class(*bottoms)
        return [counts.sum(), counts]

    def forward(self, x: Tensor, labels: Tensor) -> list[Tensor]:
        hits, counts = self._count_by_class(x, labels)
        tops = [hits.sum() / counts.sum()]
        if len(self.proto.top) == 2:
            tops.append(hits / counts.clamp(min=1))
        return tops

    def _count_by_class(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the number of right predictions, and the number of labels, of each class."""
        scores, targets, valid = self.arrange(x.detach(), labels)
        label_scores = scores.gather(1, targets)
        classes = torch.arange(scores.shape[1], device=x.device)[:, None]
        # Of equal scores, Caffe 1.0 ranks the later class first.
        ahead = (scores > label_scores) | ((scores == label_scores) & (classes > targets))
        hit = (ahead.sum(1, keepdim=True) < self.top_k) & ~label_scores.isnan()
        is_label = classes == targets
        if valid is not None:
            is_label = is_label & valid
        hits = (is_label & hit).sum((0, 2)).float()
        counts = is_label.sum((0, 2)).float()
        return hits, counts


@layer_type("ArgMax", reads="argmax_param")
class ArgMax(Layer):
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        param = self.proto.argmax_param
        shape = bottoms[0]
        axis = canonical_axis(param.axis, shape)
        choices = shape[axis] if param.HasField("axis") else math.prod(shape[1:])
        require(1 <= param.top_k <= choices, f"top_k is {param.top_k}, of {choices} values.")
        if param.HasField("axis"):
            return [with_size(shape, axis, param.top_k)]
        # With no axis, each record has a row of indices and, with out_max_val, a row of values.
        rows = 2 if param.out_max_val else 1
        trailing_ones = [1] * (len(shape) - 3)
        return [(shape[0], rows, param.top_k, *trailing_ones)]

    def forward(self, x: Tensor) -> Tensor:
        param = self.proto.argmax_param
        has_axis = param.HasField("axis")
        scores = x if has_axis else x.unsqueeze(-1).flatten(1)
        axis = param.axis if has_axis else 1
        # Of equal values Caffe ranks the later first, and torch the earlier.
        flipped = scores.detach().flip(axis)
        if param.top_k == 1:
            values, indices = flipped.max(axis, keepdim=True)
        else:
            values, indices = flipped.sort(dim=axis, descending=True, stable=True)
            values = values.narrow(axis, 0, param.top_k)
            indices = indices.narrow(axis, 0, param.top_k)
        indices = (scores.shape[axis] - 1 - indices).to(x.dtype)
        if has_axis:
            return values if param.out_max_val else indices
        rows = [indices, values] if param.out_max_val else [indices]
        return torch.stack(rows, 1).reshape(self.top_shapes(x.shape)[0])
