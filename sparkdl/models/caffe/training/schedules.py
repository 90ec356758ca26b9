"""The learning rate at each iteration."""

import math

from sparkdl.errors import SparkdlError, suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb

POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine")


def _check_policy(solver: pb.SolverParameter) -> None:
    policy = solver.lr_policy
    if policy not in POLICIES:
        found = f'lr_policy "{policy}" is unknown' if policy else "it sets no lr_policy"
        raise SparkdlError(f"{found}.{suggest_or_list(policy, POLICIES)}")
    if policy == "step" and not solver.stepsize:
        raise SparkdlError('lr_policy "step" needs a stepsize above 0. Set one.')
    if policy in ("poly", "cosine") and solver.max_iter <= 0:
        raise SparkdlError(f'lr_policy "{policy}" needs a max_iter above 0. Set one.')


class Schedule:
    def __init__(self, solver: pb.SolverParameter, current_step: int = 0) -> None:
        # A run of no iterations only saves the first weights, and asks for no rate.
        self._is_checked = solver.max_iter != 0 or not solver.HasField("max_iter")
        if self._is_checked:
            _check_policy(solver)
        self._solver = solver
        #: How often the rate has dropped. Caffe counts this as it goes, and saves it in a state.
        self.current_step = current_step

    def advance(self, iteration: int) -> float:
        """The rate for `iteration`. Call it once for each, in order."""
        if not self._is_checked:
            _check_policy(self._solver)
        try:
            warmth = min(1, (iteration + 1) / (self._solver.warmup_iter + 1))
            return self._solver.base_lr * warmth * self._factor(iteration)
        except (OverflowError, ValueError, ZeroDivisionError):
            raise SparkdlError(
                f"the learning rate overflowed at iteration {iteration}. Check gamma and power."
            ) from None

    def _factor(self, iteration: int) -> float:
        solver, policy = self._solver, self._solver.lr_policy
        if policy == "step":
            self.current_step = math.trunc(iteration / solver.stepsize)
        elif policy == "multistep":
            upcoming = solver.stepvalue[self.current_step : self.current_step + 1]
            self.current_step += any(iteration >= value for value in upcoming)
        elif policy == "exp":
            return solver.gamma**iteration
        elif policy == "inv":
            return math.pow(1 + solver.gamma * iteration, -solver.power)
        elif policy == "poly":
            return float(max(0.0, 1 - iteration / solver.max_iter) ** solver.power)
        elif policy == "cosine":
            span = max(1, solver.max_iter - solver.warmup_iter)
            return (
                1 + math.cos(math.pi * min(1, max(0, iteration - solver.warmup_iter) / span))
            ) / 2
        elif policy == "sigmoid":
            return 1 / (1 + math.exp(min(700, -solver.gamma * (iteration - solver.stepsize))))
        else:
            return 1.0
        return solver.gamma**self.current_step
