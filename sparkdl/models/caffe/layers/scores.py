"""Layers that judge or rank predictions. They have no gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.models.caffe.layers.base import Layer, canonical_axis, layer_type, require
from sparkdl.models.caffe.layers.labels import Classifier
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.models.caffe.layers.shapes import with_size


@layer_type("Accuracy", reads="accuracy_param")
class Accuracy(Classifier):
    top_count = (1, 2)

    def setup(self) -> None:
        param = self.proto.accuracy_param
        self.axis, self.top_k = param.axis, param.top_k
        self.ignored = param.ignore_label if param.HasField("ignore_label") else None

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        classes = self.check_shapes(*bottoms)
        require(self.top_k <= classes, f"top_k is {self.top_k}, with {classes} classes.")
        return [(), (classes,)][: len(self.proto.top)]

    def mean_weights(self, *bottoms: Tensor) -> Sequence[Tensor]:
        _, counts = self._tally(*bottoms)
        return [counts.sum(), counts]

    def forward(self, x: Tensor, labels: Tensor) -> list[Tensor]:
        hits, counts = self._tally(x, labels)
        return [hits.sum() / counts.sum(), hits / counts.clamp(min=1)][: len(self.proto.top)]

    def _tally(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each class: its right predictions, and its labels."""
        scores, targets, valid = self.arrange(x.detach(), labels)
        own = scores.gather(1, targets)
        classes = torch.arange(scores.shape[1], device=x.device)[:, None]
        # Of equal scores, Caffe 1.0 ranks the later class first.
        ahead = (scores > own) | ((scores == own) & (classes > targets))
        hit = (ahead.sum(1, keepdim=True) < self.top_k) & ~own.isnan()
        labelled = classes == targets if valid is None else (classes == targets) & valid
        return (labelled & hit).sum((0, 2)).float(), labelled.sum((0, 2)).float()


@layer_type("ArgMax", reads="argmax_param")
class ArgMax(Layer):
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        param, shape = self.proto.argmax_param, bottoms[0]
        axis = canonical_axis(param.axis, shape)
        choices = shape[axis] if param.HasField("axis") else math.prod(shape[1:])
        require(1 <= param.top_k <= choices, f"top_k is {param.top_k}, of {choices} values.")
        if param.HasField("axis"):
            return [with_size(shape, axis, param.top_k)]
        return [(shape[0], 1 + param.out_max_val, param.top_k, *[1] * (len(shape) - 3))]

    def forward(self, x: Tensor) -> Tensor:
        param, along = self.proto.argmax_param, self.proto.argmax_param.HasField("axis")
        scores, axis = (x, param.axis) if along else (x.unsqueeze(-1).flatten(1), 1)
        # Of equal values, Caffe ranks the later first.
        flipped = scores.detach().flip(axis)
        if param.top_k == 1:
            values, places = flipped.max(axis, keepdim=True)
        else:
            ranked = flipped.sort(dim=axis, descending=True, stable=True)
            values, places = (each.narrow(axis, 0, param.top_k) for each in ranked)
        places = (scores.shape[axis] - 1 - places).to(x.dtype)
        if along:
            return values if param.out_max_val else places
        rows = torch.stack([places, values][: 1 + param.out_max_val], 1)
        return rows.reshape(self.top_shapes(x.shape)[0])
