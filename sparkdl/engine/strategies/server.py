"""The parameter server's state and rules. Its callers are threads, one for each trainer."""

import math
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkdl.engine.step import ServerOptimizer
from sparkdl.engine.strategies.sync import Sync


@dataclass(frozen=True)
class Push:
    rank: int
    #: The round whose model it was computed from.
    round: int
    #: The steps in it, counted once for each virtual rank.
    work: int
    #: Its trainer's `TrainStep.share`.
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
    #: The push came too late, and was not applied.
    dropped: bool
    #: The most steps that the trainer may take for its next push.
    steps: int


class Server:
    """A round is one update of the model. An iteration is one applied step of each virtual rank."""

    def __init__(
        self,
        sync: Sync,
        optimizer: ServerOptimizer,
        statistics: Tensor,
        iteration: int,
        trainers: int,
        virtual_world_size: int,
    ) -> None:
        self._sync = sync
        self._has_backups = sync.update_type == "SBP"
        self._optimizer = optimizer
        self._statistics = statistics.clone()
        self._virtual_world_size = virtual_world_size
        #: The steps that have been applied, counted as in a Push.
        self._work = iteration * virtual_world_size
        self._pause = iteration
        #: The pushes that close a round, and those that wait for that.
        self._quorum = max(1, trainers - sync.backups) if self._has_backups else 1
        self._waiting: list[Push] = []
        self._first_round = self._work // self._quorum
        self._round = self._first_round
        self._rate = 0.0
        # The next four have an entry for each trainer.
        self._finished_rounds = [0] * trainers
        self._virtual_rank_counts = [
            len(range(rank, virtual_world_size, trainers)) for rank in range(trainers)
        ]
        self._claimed_work = [0] * trainers
        self._weights_taken = (
            [optimizer.weights.clone() for _ in range(trainers)] if sync.averages_models else []
        )
        #: The others' pushes that usually come between a trainer's reply and its next gradient.
        self._delay = 0 if self._has_backups or sync.steps_locally else trainers - 1
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def exchange(self, push: Push, weights: Tensor, statistics: Tensor) -> Reply:
        """Returns when the trainer may go on, with the model in `weights` and `statistics`."""
        with self._changed:
            if push.pause != self._pause:
                self._begin_stretch(push.pause)
            self._claimed_work[push.rank] = 0
            is_late = self._has_backups and max(push.round, self._first_round) != self._round
            dropped = is_late or self._is_at_pause()
            if not dropped:
                self._accept(push)
            if self._is_at_pause():
                # All trainers meet at the pause, so none leads after it.
                self._finished_rounds = [max(self._finished_rounds)] * len(self._finished_rounds)
            if self._failure:
                raise self._failure
            self._copy_model(push.rank, weights, statistics)
            iteration = min(self._work // self._virtual_world_size, push.pause)
            steps = self._claim_steps(push.rank, iteration)
            return Reply(self._round, iteration, self._rate, dropped, steps)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def optimizer_state(self) -> Any:
        with self._changed:
            return self._optimizer.state()

    def _begin_stretch(self, pause: int) -> None:
        """After a pause, each trainer has begun its next steps without asking."""
        steps = min(self._sync.period, pause - self._pause)
        self._claimed_work = [steps * count for count in self._virtual_rank_counts]
        self._pause = pause

    def _accept(self, push: Push) -> None:
        self._waiting.append(push)
        self._finished_rounds[push.rank] += 1
        if len(self._waiting) == self._quorum:
            self._close_round()
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._failure or self._may_go_on(push))

    def _copy_model(self, rank: int, weights: Tensor, statistics: Tensor) -> None:
        weights.copy_(self._optimizer.weights)
        if self._delay and not self._is_at_pause():
            # With momentum, gradients of the present weights would come late enough to diverge.
            self._optimizer.coast(weights, self._delay)
        statistics.copy_(self._statistics)
        if self._weights_taken:
            self._weights_taken[rank].copy_(self._optimizer.weights)

    def _is_at_pause(self) -> bool:
        return self._work >= self._pause * self._virtual_world_size

    def _unclaimed_work(self) -> int:
        """The work up to the pause that no trainer is doing. Backup workers do some twice."""
        claimed = 0 if self._has_backups else sum(self._claimed_work)
        return self._pause * self._virtual_world_size - self._work - claimed

    def _claim_steps(self, rank: int, iteration: int) -> int:
        """Hands out no more than is left, so that a run is the same work as under BSP."""
        if self._is_at_pause():
            return self._sync.period
        count = self._virtual_rank_counts[rank]
        steps_left = math.ceil(self._unclaimed_work() / count)
        steps = min(self._sync.period, self._pause - iteration, steps_left)
        self._claimed_work[rank] = steps * count
        return steps

    def _may_go_on(self, push: Push) -> bool:
        if any(each is push for each in self._waiting):
            return False
        if self._is_at_pause():
            return True
        lead = self._finished_rounds[push.rank] - min(self._finished_rounds)
        is_within_bound = self._sync.staleness is None or lead <= self._sync.staleness
        return self._unclaimed_work() > 0 and is_within_bound

    def _close_round(self) -> None:
        """Each push moves the model by its share, so that a push from every trainer is one step."""
        pushes = sorted(self._waiting, key=lambda push: push.rank)
        self._waiting = []
        optimizer = self._optimizer
        total_share = sum(push.share for push in pushes)
        fraction = total_share / self._virtual_world_size
        mean = optimizer.gradients.zero_()
        mean_statistics = torch.zeros_like(self._statistics)
        # A trainer with an empty shard may have no share at all.
        for push in (each for each in pushes if each.share):
            mean.add_(push.values, alpha=push.share / total_share)
            mean_statistics.add_(push.statistics, alpha=push.share / total_share)
        self._round += 1
        self._rate = optimizer.advance(self._work // self._virtual_world_size)
        self._work += sum(push.work for push in pushes)
        if not total_share:
            return
        self._statistics.lerp_(mean_statistics, 1.0 if self._has_backups else min(1, fraction))
        if not self._sync.steps_locally:
            optimizer.apply(fraction, self._round)
        elif not self._sync.averages_models:
            optimizer.weights.add_(mean, alpha=fraction)
        elif self._has_backups:
            optimizer.weights.add_(mean)
        else:
            trainers_weights = mean.add_(self._weights_taken[pushes[0].rank])
            optimizer.weights.lerp_(trainers_weights, min(1, fraction))
