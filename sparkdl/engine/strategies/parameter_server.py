"""ASP, SSP and SBP: trainers push to a parameter server, which is threads of rank 0's process."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.engine.meter import check_loss
from sparkdl.engine.step import TrainStep
from sparkdl.engine.strategies.base import StepResult, Strategy
from sparkdl.engine.strategies.server import Push, Reply, Server
from sparkdl.engine.strategies.server_link import ServerLink
from sparkdl.engine.strategies.sync import Sync
from sparkdl.engine.world import COLLECTIVE_TIMEOUT


class ParameterServer(Strategy):
    def __init__(self, step: TrainStep, sync: Sync) -> None:
        super().__init__(step, sync)
        step.read_model()
        #: The server's model and round, as this trainer last took them.
        self._weights = step.flat.weights.to("cpu", copy=True)
        self._statistics = step.flat.statistics.to("cpu", copy=True)
        self._round = 0
        self._allowed_steps = sync.period
        self._exchange = self._connect()

    def advance(self, iteration: int, pause: int) -> StepResult:
        step = self.step
        steps = min(self._allowed_steps, pause - iteration)
        loss, values = self._compute(iteration, steps)
        # A loss that is not finite must not reach the server's model.
        check_loss(loss.item(), iteration + steps, step.divergence_advice)
        push = Push(
            rank=self.world.rank,
            round=self._round,
            work=steps * len(self.world.virtual_ranks),
            share=step.share,
            pause=pause,
            values=values,
            statistics=step.flat.statistics.cpu(),
        )
        with self.world.waiting():
            reply = self._exchange(push, self._weights, self._statistics)
        self._round = reply.round
        self._allowed_steps = reply.steps
        self.dropped_pushes += reply.dropped
        self._take_model(at_pause=reply.iteration == pause)
        step.clock.lap("communication")
        return StepResult(reply.iteration, loss, reply.rate)

    def optimizer_state(self) -> Any:
        if self.sync.steps_locally:
            return super().optimizer_state()
        return self._server.optimizer_state()

    def _connect(self) -> Callable[[Push, Tensor, Tensor], Reply]:
        """Rank 0 starts the server, with a thread for each other rank."""
        world = self.world
        group = None
        if world.size > 1:
            with world.waiting():
                group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

        def link_to(peer: int) -> ServerLink:
            compression = self.sync.compression
            return ServerLink(world, peer, group, compression, self._weights, self._statistics)

        if world.rank > 0:
            return link_to(0).exchange
        self._server = Server(
            sync=self.sync,
            optimizer=self.step.server_optimizer(),
            statistics=self._statistics,
            iteration=self.step.position,
            trainers=world.size,
            virtual_world_size=world.virtual_world_size,
        )
        for peer in range(1, world.size):
            serve = link_to(peer).serve
            threading.Thread(
                target=serve, args=(self._server,), name="sparkdl-serve", daemon=True
            ).start()
        return self._server.exchange

    def _compute(self, iteration: int, steps: int) -> tuple[Tensor, Tensor]:
        """The loss, and what to push: a gradient, or else the change of the weights."""
        step = self.step
        if not self.sync.steps_locally:
            loss = step.flat_gradients()
            step.read_model()
            return loss, step.flat.gradients.cpu()
        losses = [step.local_step(iteration + index)[0] for index in range(steps)]
        step.read_model()
        return torch.stack(losses).mean(), step.flat.weights.cpu() - self._weights

    def _take_model(self, at_pause: bool) -> None:
        flat = self.step.flat
        if at_pause:
            # No trainer may begin on what follows until all are here.
            self.world.sum(torch.zeros(1, device=self.world.device))
        flat.weights.copy_(self._weights)
        if at_pause and self.sync.compression != "none":
            # Each trainer's weights have rounding errors of their own.
            self.world.share([flat.weights])
        flat.statistics.copy_(self._statistics)
        self.step.write_model()
