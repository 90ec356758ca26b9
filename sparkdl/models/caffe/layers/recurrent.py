"""Recurrent layers, whose inputs are time x stream x features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.layers.base import BlobSpec, Layer, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.precision import Precision


class Recurrent(Layer):
    """The base of LSTM and RNN.

    Its bottoms are the input (time x stream x features), `cont` (time x stream), an optional static
    input (stream x features), and with `expose_hidden` each state (1 x stream x num_output). `cont`
    is 0 where a sequence begins. As in Caffe, no gradient passes from batch to batch, nor through
    exposed states.
    """

    precision = Precision.AUTOCAST
    state_count = 0
    gate_count = 0
    #: How many tensors it keeps, apart from the weight of the static input.
    base_blob_count = 0

    def setup(self) -> None:
        param = self.proto.recurrent_param
        self.param = param
        require(param.num_output, "it needs a num_output of 1 or more.")
        exposed = self.state_count if param.expose_hidden else 0
        self.exposed_count = exposed
        self.bottom_count = (2 + exposed, 3 + exposed)
        self.top_count = (1 + exposed, 1 + exposed)
        self.has_static = len(self.proto.bottom) > 2 + exposed
        self.blob_count = self.base_blob_count + 1 if self.has_static else self.base_blob_count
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
        """The input's weight and bias, any static input's weight, and the recurrent weight."""
        size = self.param.num_output
        rows = self.gate_count * size
        filler = self.param.weight_filler
        specs = [BlobSpec((rows, inputs), filler), BlobSpec((rows,), self.param.bias_filler)]
        if self.has_static:
            specs.append(BlobSpec((rows, static_inputs), filler))
        specs.append(BlobSpec((rows, size), filler))
        return specs

    def forward(self, x: Tensor, cont: Tensor, *rest: Tensor) -> list[Tensor]:
        weight, bias, *other_blobs = self.blobs
        # The input's share of the gates is computed for all times at once: time x stream x gates.
        from_input = F.linear(x.unsqueeze(-1).flatten(2), weight, bias)
        if self.has_static:
            static = rest[0].unsqueeze(-1).flatten(1)
            from_input = from_input + F.linear(static, other_blobs.pop(0))
        if self.exposed_count:
            given_states = rest[-self.exposed_count :]
            states = [state.detach()[0].to(weight.dtype) for state in given_states]
        else:
            states = self._carried_states(x.shape[1], like=weight)

        recurrent_weight = other_blobs[0].t()
        hidden = []
        for input_gates, continues in zip(
            from_input.unbind(), cont.detach()[..., None], strict=True
        ):
            gates = torch.addmm(input_gates, states[0] * continues, recurrent_weight)
            # The states stay float32 under autocast: in bfloat16 a cell would stop growing at 256.
            states = self.step(gates.to(weight.dtype), states, continues)
            hidden.append(states[0])

        self._carried = [state.detach() for state in states]
        last_states = [state[None] for state in self._carried[: self.exposed_count]]
        return [self.output(torch.stack(hidden)), *last_states]

    def step(self, gates: Tensor, states: Sequence[Tensor], continues: Tensor) -> list[Tensor]:
        """Returns the next states, each stream x num_output. The hidden state is first."""
        raise NotImplementedError

    def output(self, hidden: Tensor) -> Tensor:
        return hidden

    def _carried_states(self, streams: int, like: Tensor) -> list[Tensor]:
        """Returns the states that the last batch left, with one row for each of `streams`.

        A batch with fewer streams continues the first of them, and new streams start at zero.
        """
        carried = self._carried
        if not carried:
            carried = [like.new_zeros(streams, self.param.num_output)] * self.state_count
        return [F.pad(state.to(like), (0, 0, 0, streams - len(state))) for state in carried]


@layer_type("LSTM", reads="recurrent_param")
class LSTM(Recurrent):
    state_count = 2
    gate_count = 4
    base_blob_count = 3

    def step(self, gates: Tensor, states: Sequence[Tensor], continues: Tensor) -> list[Tensor]:
        cell, hidden = _lstm_unit(states[1], gates, continues)
        return [hidden, cell]


@layer_type("RNN", reads="recurrent_param")
class RNN(Recurrent):
    state_count = 1
    gate_count = 1
    base_blob_count = 5

    def specs(self, inputs: int, static_inputs: int) -> list[BlobSpec]:
        specs = super().specs(inputs, static_inputs)
        # The output's weight is shaped like the recurrent weight, and its bias like the input's.
        return [*specs, specs[-1], specs[1]]

    def step(self, gates: Tensor, states: Sequence[Tensor], continues: Tensor) -> list[Tensor]:
        return [gates.tanh()]

    def output(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, *self.blobs[-2:]).tanh()


@layer_type("LSTMUnit")
class LSTMUnit(Layer):
    bottom_count = (3, 3)
    top_count = (2, 2)
    precision = Precision.FLOAT32

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        # The ones stand in for missing axes, so that such a bottom reaches the check below.
        streams, size = (1, 1, *bottoms[0])[-2:]
        require(
            bottoms == ((1, streams, size), (1, streams, 4 * size), (1, streams)),
            f"its bottoms are {', '.join(map(format_shape, bottoms))}, but it needs 1 x N x H, "
            "1 x N x 4H and 1 x N.",
        )
        return [bottoms[0], bottoms[0]]

    def forward(self, cell: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
        return _lstm_unit(cell, gates, cont.detach()[..., None])


def _lstm_unit(cell: Tensor, gates: Tensor, continues: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the next cell and hidden state.

    Caffe's gates are in the order input, forget, output, candidate. torch swaps the last two.
    """
    sigmoid_gates, candidate = gates.split([3 * cell.shape[-1], cell.shape[-1]], -1)
    input_gate, forget_gate, output_gate = sigmoid_gates.sigmoid().chunk(3, -1)
    cell = torch.addcmul(input_gate * candidate.tanh(), forget_gate * continues, cell)
    return cell, output_gate * cell.tanh()
