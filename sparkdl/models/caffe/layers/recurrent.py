"""Recurrent layers, over time x stream x features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.layers.base import BlobSpec, Layer, layer_type, require
from sparkdl.models.caffe.layers.precision import Precision


class Recurrent(Layer):
    """Its bottoms: the input, `cont`, perhaps a static input, and the states if they are exposed.

    `cont` is 0 where a sequence begins. As in Caffe, no gradient passes from batch to batch, nor
    through exposed states.
    """

    precision = Precision.AUTOCAST
    #: The number of states, of gates, and of tensors apart from the static input's.
    states = gates = own_blobs = 0

    def setup(self) -> None:
        self.param = param = self.proto.recurrent_param
        require(param.num_output, "it needs a num_output of 1 or more.")
        self.exposed = self.states * param.expose_hidden
        self.bottom_count = (2 + self.exposed, 3 + self.exposed)
        self.top_count = (1 + self.exposed,) * 2
        self.has_static = len(self.proto.bottom) > 2 + self.exposed
        self.blob_count = self.own_blobs + self.has_static
        self.carries_state = not param.expose_hidden
        self.traced = param.debug_info
        self._carried: Sequence[Tensor] = ()

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        x, cont, *rest = bottoms
        require(
            len(x) >= 2 and x[0] and cont == x[:2],
            f"its bottoms are {format_shape(x)} and {format_shape(cont)}, but it needs time x "
            "stream x features, and then time x stream.",
        )
        state = (1, x[1], self.param.num_output)
        if self.has_static:
            static = rest.pop(0)
            require(
                static[:1] == x[1:2],
                f"its static input is {format_shape(static)}, but it has {x[1]} streams.",
            )
        for shape in rest:
            require(
                shape == state,
                f"it has a state of {format_shape(shape)}, but needs {format_shape(state)}.",
            )
        return [(*x[:2], self.param.num_output), *rest]

    def blob_specs(self, *bottoms: Shape) -> Sequence[BlobSpec]:
        static = bottoms[2][1:] if self.has_static else ()
        return self.specs(math.prod(bottoms[0][2:]), math.prod(static))

    def blob_specs_from(self, stored: Sequence[Shape]) -> Sequence[BlobSpec]:
        return self.specs(math.prod(stored[0][-1:]), math.prod(stored[2][-1:]))

    def specs(self, inputs: int, static_inputs: int) -> list[BlobSpec]:
        size, weights = self.param.num_output, self.param.weight_filler
        rows = self.gates * size
        return [
            BlobSpec((rows, inputs), weights),
            BlobSpec((rows,), self.param.bias_filler),
            *[BlobSpec((rows, static_inputs), weights)] * self.has_static,
            BlobSpec((rows, size), weights),
        ]

    def forward(self, x: Tensor, cont: Tensor, *rest: Tensor) -> list[Tensor]:
        weight, bias, *others = self.blobs
        driven = F.linear(x.unsqueeze(-1).flatten(2), weight, bias)
        if self.has_static:
            driven = driven + F.linear(rest[0].unsqueeze(-1).flatten(1), others.pop(0))
        if self.exposed:
            states = [each.detach()[0].to(weight.dtype) for each in rest[self.has_static :]]
        else:
            states = self._carried_states(x.shape[1], like=weight)
        recurrence, hidden = others[0].t(), []
        for drive, goes_on in zip(driven.unbind(), cont.detach()[..., None], strict=True):
            gates = torch.addmm(drive, states[0] * goes_on, recurrence)
            # Autocast rounds only the products. A cell that is rounded stops growing at 256.
            states = self.step(gates.to(weight.dtype), states, goes_on)
            hidden.append(states[0])
        self._carried = [each.detach() for each in states]
        last = [each[None] for each in self._carried[: self.exposed]]
        return [self.output(torch.stack(hidden)), *last]

    def step(self, gates: Tensor, states: Sequence[Tensor], goes_on: Tensor) -> list[Tensor]:
        """The next states, of which the hidden one is first."""
        raise NotImplementedError

    def output(self, hidden: Tensor) -> Tensor:
        return hidden

    def _carried_states(self, streams: int, like: Tensor) -> list[Tensor]:
        """A batch with fewer streams goes on with the first of them. New ones start at zero."""
        carried = self._carried or [like.new_zeros(streams, self.param.num_output)] * self.states
        return [F.pad(each.to(like), (0, 0, 0, streams - len(each))) for each in carried]


@layer_type("LSTM", reads="recurrent_param")
class LSTM(Recurrent):
    states, gates, own_blobs = 2, 4, 3

    def step(self, gates: Tensor, states: Sequence[Tensor], goes_on: Tensor) -> list[Tensor]:
        cell, hidden = _lstm_unit(states[1], gates, goes_on)
        return [hidden, cell]


@layer_type("RNN", reads="recurrent_param")
class RNN(Recurrent):
    states, gates, own_blobs = 1, 1, 5

    def specs(self, inputs: int, static_inputs: int) -> list[BlobSpec]:
        specs = super().specs(inputs, static_inputs)
        # The output's weight and bias are like the recurrence and the input's bias.
        return [*specs, specs[-1], specs[1]]

    def step(self, gates: Tensor, states: Sequence[Tensor], goes_on: Tensor) -> list[Tensor]:
        return [gates.tanh()]

    def output(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, *self.blobs[-2:]).tanh()


@layer_type("LSTMUnit")
class LSTMUnit(Layer):
    bottom_count = (3, 3)
    top_count = (2, 2)
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        streams, size = (1, 1, *bottoms[0])[-2:]
        require(
            bottoms == ((1, streams, size), (1, streams, 4 * size), (1, streams)),
            f"its bottoms are {', '.join(map(format_shape, bottoms))}, but it needs 1 x N x H, "
            "1 x N x 4H and 1 x N.",
        )
        return bottoms[:1] * 2

    def forward(self, cell: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
        return _lstm_unit(cell, gates, cont.detach()[..., None])


def _lstm_unit(cell: Tensor, gates: Tensor, goes_on: Tensor) -> tuple[Tensor, Tensor]:
    """Caffe's gates are input, forget, output, candidate. torch has the last two swapped."""
    squashed, candidate = gates.split([3 * cell.shape[-1], cell.shape[-1]], -1)
    admit, keep, emit = squashed.sigmoid().chunk(3, -1)
    cell = torch.addcmul(admit * candidate.tanh(), keep * goes_on, cell)
    return cell, emit * cell.tanh()
