"""Update rules, as Caffe has them.

They are not torch.optim's: Caffe keeps the rate inside the momentum history, and torch outside,
so the two part whenever the rate changes.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from sparkdl.errors import SparkdlError, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb


class Numbers(NamedTuple):
    """What changes from one update to the next.

    They are scalars on the device where the update is recorded, since a float would be a constant.
    """

    rate: Tensor | float
    #: Adam's correction of the bias, and what it adds to its divisor.
    correction: Tensor | float = 1.0
    epsilon: Tensor | float = 0.0


def add_scaled(total: Tensor, values: Tensor, factor: Tensor | float) -> Tensor:
    """Add `values` times `factor` to `total`, in one pass."""
    if isinstance(factor, Tensor):
        return total.addcmul_(values, factor)
    return total.add_(values, alpha=factor)


class Rule:
    #: How many history buffers it keeps for each tensor.
    buffers: ClassVar[int] = 1
    takes_momentum: ClassVar[bool] = True
    #: Weight decay acts on the weights, and not through the gradient.
    decouples_decay: ClassVar[bool] = False
    #: The solver's fields that are meant to be at least 0 and below 1.
    decays: ClassVar[tuple[str, ...]] = ()

    def __init__(self, solver: pb.SolverParameter) -> None:
        self.solver = solver
        if solver.momentum and not self.takes_momentum:
            raise SparkdlError(f"{solver.type} takes no momentum. Remove it.")
        for name in self.decays:
            if not self.takes_decay(name, value := getattr(solver, name)):
                raise SparkdlError(f"{name} is {value:g}, but {solver.type} needs it in [0, 1).")
        # A weight with no gradient so far would otherwise change by 0 / 0.
        self.delta = solver.delta or torch.finfo(torch.float32).tiny

    def takes_decay(self, name: str, value: float) -> bool:
        """Whether the rule runs with this value in one of its `decays`."""
        return 0 <= value < 1

    def numbers(self, rate: float, step: int) -> Numbers:
        """`step` counts the updates from 1."""
        return Numbers(rate)

    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        """What to subtract from the weights. May overwrite `gradient`."""
        raise NotImplementedError


class SGD(Rule):
    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        return add_scaled(history[0].mul_(self.solver.momentum), gradient, numbers.rate)


class Nesterov(SGD):
    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        velocity = super().change(gradient, history, numbers)
        return gradient.mul_(numbers.rate).add_(velocity, alpha=self.solver.momentum)


class AdaGrad(Rule):
    takes_momentum = False

    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        squares = history[0].addcmul_(gradient, gradient)
        return gradient.div_(squares.sqrt().add_(self.delta)).mul_(numbers.rate)


class RMSProp(Rule):
    takes_momentum, decays = False, ("rms_decay",)

    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        squares = _average_square(history[0], gradient, self.solver.rms_decay)
        return gradient.div_(squares.sqrt().add_(self.delta)).mul_(numbers.rate)


class AdaDelta(Rule):
    buffers, decays = 2, ("momentum",)

    def takes_decay(self, name: str, value: float) -> bool:
        return True

    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        squares = _average_square(history[0], gradient, self.solver.momentum)
        gradient.mul_((history[1] + self.delta).div_(squares + self.delta).sqrt_())
        _average_square(history[1], gradient, self.solver.momentum)
        return gradient.mul_(numbers.rate)


class Adam(Rule):
    """Caffe adds `delta` before the correction of the bias, and torch after."""

    buffers, decays = 2, ("momentum", "momentum2")

    def takes_decay(self, name: str, value: float) -> bool:
        """With any other value, the correction of the bias is not a number."""
        return abs(value) != 1 if name == "momentum" else abs(value) <= 1

    def epsilon(self, step: int) -> float:
        return self.delta

    def numbers(self, rate: float, step: int) -> Numbers:
        correction = math.sqrt(1 - self.solver.momentum2**step) / (1 - self.solver.momentum**step)
        return Numbers(rate, correction, self.epsilon(step))

    def change(self, gradient: Tensor, history: Sequence[Tensor], numbers: Numbers) -> Tensor:
        first, second = self.solver.momentum, self.solver.momentum2
        mean = history[0].lerp_(gradient, 1 - first)
        squares = _average_square(history[1], gradient, second)
        spread = torch.sqrt(squares, out=gradient).add_(numbers.epsilon)
        return torch.div(mean, spread, out=gradient).mul_(numbers.rate * numbers.correction)


class AdamW(Adam):
    """torch.optim.AdamW, with `momentum` and `momentum2` as its betas."""

    decouples_decay = True

    def takes_decay(self, name: str, value: float) -> bool:
        return 0 <= value < 1

    def epsilon(self, step: int) -> float:
        return self.delta * math.sqrt(1 - self.solver.momentum2**step)


def _average_square(average: Tensor, values: Tensor, decay: float) -> Tensor:
    return average.mul_(decay).addcmul_(values, values, value=1 - decay)


RULES: dict[str, type[Rule]] = {
    rule.__name__: rule for rule in (SGD, Nesterov, AdaGrad, RMSProp, AdaDelta, Adam, AdamW)
}


def odd_settings(solver: pb.SolverParameter) -> list[str]:
    """A warning for each value that the rule runs with, as in Caffe, but was not made for."""
    rule = create_rule(solver)
    warnings = [
        f"{name} is {getattr(solver, name):g}, but {solver.type} is made for one in [0, 1)."
        for name in rule.decays
        if not 0 <= getattr(solver, name) < 1
    ]
    if solver.delta < 0 and not isinstance(rule, SGD):
        warnings.append(
            f"delta is {solver.delta:g}, so an update may divide by 0. Make it positive."
        )
    return warnings


def create_rule(solver: pb.SolverParameter) -> Rule:
    if solver.type not in RULES:
        hint = suggest_or_list(solver.type, RULES)
        raise SparkdlError(f'the solver type "{solver.type}" is unknown.{hint}')
    return RULES[solver.type](solver)
