"""The parameter server's state and rules. Its callers are threads, one for each trainer."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.models.caffe.jobs import Sync
from sparkdl.models.caffe.training.schedules import Schedule
from sparkdl.models.caffe.training.snapshots import to_array
from sparkdl.models.caffe.training.updater import Updater


@dataclass(frozen=True)
class Push:
    rank: int
    #: The round whose model it was computed from.
    round: int
    #: The trainer-iterations in it, and what its trainer counts for among the planned ones.
    work: int
    share: float
    #: The iteration at which the run pauses next.
    pause: int
    #: A gradient, or else the change of the trainer's weights.
    values: Tensor
    statistics: Tensor


class Reply(NamedTuple):
    round: int
    iteration: int
    rate: float
    dropped: bool
    #: The most steps that the trainer may take for its next push.
    steps: int


class Server:
    """An iteration is as much applied work as one of BSP's: a step from each planned trainer."""

    def __init__(
        self,
        sync: Sync,
        updater: Updater,
        schedule: Schedule,
        iteration: int,
        trainers: int,
        virtual_world_size: int,
    ) -> None:
        self._sync, self._updater, self._schedule = sync, updater.twin(), schedule
        self._statistics = updater.statistics.to("cpu", copy=True)
        self._planned, self._work = virtual_world_size, iteration * virtual_world_size
        self._quorum = max(1, trainers - sync.backups) if sync.update_type == "SBP" else 1
        self._round, self._rate = iteration * virtual_world_size // self._quorum, 0.0
        self._first_round, self._waiting = self._round, list[Push]()
        #: The rounds that each trainer has finished, and the weights that it took last.
        self.clocks = [0] * trainers
        self._taken = [
            self._updater.weights.clone() for _ in range(trainers * sync.averages_models)
        ]
        #: The planned trainers that each one stands for, and the work that it has set out to do.
        self._virtual_ranks = [
            len(range(rank, virtual_world_size, trainers)) for rank in range(trainers)
        ]
        self._claims, self._pause = [0] * trainers, iteration
        #: The others' pushes that usually come between a trainer's reply and its next gradient.
        self._delay = 0 if sync.update_type == "SBP" or sync.steps_locally else trainers - 1
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def exchange(self, push: Push, weights: Tensor, statistics: Tensor) -> Reply:
        """Returns when the trainer may go on, with the model in `weights` and `statistics`."""
        with self._changed:
            if push.pause != self._pause:
                # Since the last pause, each has set out by itself.
                steps = min(self._sync.period, push.pause - self._pause)
                self._claims, self._pause = (
                    [steps * each for each in self._virtual_ranks],
                    push.pause,
                )
            self._claims[push.rank] = 0
            late = (
                self._sync.update_type == "SBP"
                and max(push.round, self._first_round) != self._round
            )
            if not (dropped := late or self._has_reached()):
                self._waiting.append(push)
                self.clocks[push.rank] += 1
                if len(self._waiting) == self._quorum:
                    self._close_round()
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._failure or self._may_go_on(push))
            if self._has_reached():
                # All trainers meet at the pause, and set out level again.
                self.clocks = [max(self.clocks)] * len(self.clocks)
            if self._failure:
                raise self._failure
            weights.copy_(self._updater.weights)
            if self._delay and not self._has_reached():
                # With momentum, gradients of the present weights come late enough to diverge.
                self._updater.coast(weights, self._delay)
            statistics.copy_(self._statistics)
            if self._taken:
                self._taken[push.rank].copy_(self._updater.weights)
            iteration = min(self._work // self._planned, push.pause)
            steps = self._claim(push.rank, iteration)
            return Reply(self._round, iteration, self._rate, dropped, steps)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def solver_state(self) -> tuple[list[Array], int]:
        with self._changed:
            return list(map(to_array, self._updater.history())), self._schedule.current_step

    def _has_reached(self) -> bool:
        return self._work >= self._pause * self._planned

    def _unclaimed(self) -> int:
        """The work up to the pause that no trainer is doing. SBP's backups do some twice."""
        claimed = 0 if self._sync.update_type == "SBP" else sum(self._claims)
        return self._pause * self._planned - self._work - claimed

    def _claim(self, rank: int, iteration: int) -> int:
        """Hands out no more than is left, so that `max_iter` is the same work as under BSP."""
        if self._has_reached():
            return self._sync.period
        virtual_ranks = self._virtual_ranks[rank]
        steps = min(
            self._sync.period, self._pause - iteration, -(-self._unclaimed() // virtual_ranks)
        )
        self._claims[rank] = steps * virtual_ranks
        return steps

    def _may_go_on(self, push: Push) -> bool:
        if any(each is push for each in self._waiting):
            return False
        lead, limit = self.clocks[push.rank] - min(self.clocks), self._sync.staleness
        return self._has_reached() or (self._unclaimed() > 0 and (limit is None or lead <= limit))

    def _close_round(self) -> None:
        """Each push moves the model by its share, so that a push from every trainer is one step."""
        pushes, self._waiting = sorted(self._waiting, key=lambda push: push.rank), []
        updater, total = self._updater, sum(push.share for push in pushes)
        fraction = total / self._planned
        updater.gradients.zero_()
        mean = torch.zeros_like(self._statistics)
        for push in pushes:
            updater.gradients.add_(push.values, alpha=push.share / total)
            mean.add_(push.statistics, alpha=push.share / total)
        self._statistics.lerp_(mean, 1.0 if self._sync.update_type == "SBP" else min(1, fraction))
        self._round += 1
        self._rate = self._schedule.advance(self._work // self._planned)
        self._work += sum(push.work for push in pushes)
        if not self._sync.steps_locally:
            updater.apply(self._rate * fraction, self._round)
        elif self._sync.averages_models and self._sync.update_type != "SBP":
            updater.weights.lerp_(
                updater.gradients.add_(self._taken[pushes[0].rank]), min(1, fraction)
            )
        else:
            updater.weights.add_(
                updater.gradients, alpha=1 if self._sync.averages_models else fraction
            )
