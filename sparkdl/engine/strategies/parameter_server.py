"""ASP, SSP and SBP: trainers push to a parameter server, which is threads of rank 0's process."""

import copy
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.engine.meter import check_loss
from sparkdl.engine.strategies.base import Advance, Strategy
from sparkdl.engine.strategies.server import Push, Reply, Server
from sparkdl.engine.world import PATIENCE, World
from sparkdl.models.caffe.training.step import TrainStep

_WIRE_TYPES = {"none": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
#: The numbers of a Reply. A Push has one fewer.
_HEADER_VALUES = 5


class Served(Strategy):
    def __init__(self, stepper: TrainStep, iteration: int) -> None:
        super().__init__(stepper)
        updater, world = stepper.updater, self.world
        stepper.gather_statistics()
        self._round, self._steps = 0, self.sync.period
        #: The server's model as this trainer last took it.
        self._weights, self._statistics = (
            each.to("cpu", copy=True) for each in (updater.weights, updater.statistics)
        )
        group = None
        if world.size > 1:
            with world.waiting():
                group = dist.new_group(backend="gloo", timeout=PATIENCE)
        wire = _WIRE_TYPES[self.sync.compression]
        if world.rank:
            link = _Link(world, 0, group, wire, self._weights, self._statistics)
            self._exchange: Any = link.exchange
            return
        self._server = Server(
            self.sync,
            updater,
            copy.copy(stepper.schedule),
            iteration,
            world.size,
            world.virtual_world_size,
        )
        self._exchange = self._server.exchange
        for peer in range(1, world.size):
            link = _Link(world, peer, group, wire, self._weights, self._statistics)
            threading.Thread(
                target=link.serve, args=(self._server,), name="sparkdl-serve", daemon=True
            ).start()

    def advance(self, iteration: int, pause: int) -> Advance:
        stepper, world, updater = self.stepper, self.world, self.stepper.updater
        steps = min(self._steps, pause - iteration)
        if self.sync.steps_locally:
            loss = torch.stack(
                [stepper.local_step(iteration + step)[0] for step in range(steps)]
            ).mean()
            values = updater.weights.cpu() - self._weights
        else:
            stepper.gradients()
            loss, values = stepper.loss() / stepper.share, updater.gradients.cpu()
            values = values if stepper.share == 1 else values / stepper.share
        check_loss(loss.item(), iteration + steps)  # Before it can ruin the server's model.
        stepper.gather_statistics()
        push = Push(
            world.rank,
            self._round,
            steps * len(world.virtual_ranks),
            stepper.share,
            pause,
            values,
            updater.statistics.cpu(),
        )
        with world.waiting():
            reply: Reply = self._exchange(push, self._weights, self._statistics)
        self._round, self._steps = reply.round, reply.steps
        self.dropped += reply.dropped
        if reply.iteration == pause:
            # No trainer may begin on what follows until all are here.
            world.sum(torch.zeros(1, device=world.device))
        updater.weights.copy_(self._weights)
        if reply.iteration == pause and self.sync.compression != "none":
            world.share([updater.weights])  # Each has had its own rounding errors.
        updater.statistics.copy_(self._statistics)
        stepper.scatter_statistics()
        stepper.clock.lap("communication")
        return Advance(reply.iteration, loss, reply.rate)

    def solver_state(self) -> tuple[list[Array], int]:
        return super().solver_state() if self.sync.steps_locally else self._server.solver_state()


class _Link:
    """One trainer's connection to the server, from either end.

    Compressed, the model travels as its difference from what the trainer has, so that rounding
    errors are made good in the next exchange.
    """

    def __init__(
        self,
        world: World,
        peer: int,
        group: Any,
        wire: torch.dtype,
        weights: Tensor,
        statistics: Tensor,
    ) -> None:
        self._world, self._peer, self._group = world, peer, group
        self._header = torch.zeros(_HEADER_VALUES + len(statistics), dtype=torch.float64)
        self._body = torch.zeros(len(weights), dtype=wire)
        self._compresses = wire != torch.float32
        self._known = weights.clone() if self._compresses and peer else None

    def exchange(self, push: Push, weights: Tensor, statistics: Tensor) -> Reply:
        body = self._body.copy_(push.values) if self._compresses else push.values
        self._send((push.round, push.work, push.share, push.pause, 0), push.statistics, body)
        landing = self._body if self._compresses else weights
        round, iteration, rate, dropped, steps = self._receive(landing)
        if self._compresses:
            weights.add_(self._body)
        statistics.copy_(self._header[_HEADER_VALUES:])
        return Reply(int(round), int(iteration), rate, bool(dropped), int(steps))

    def serve(self, server: Server) -> None:
        weights = torch.zeros(len(self._body))
        statistics = torch.zeros(len(self._header) - _HEADER_VALUES)
        try:
            while True:
                round, work, share, pause, _ = self._receive(self._body)
                theirs = self._header[_HEADER_VALUES:].float()
                push = Push(
                    self._peer, int(round), int(work), share, int(pause), self._body.float(), theirs
                )
                reply = server.exchange(push, weights, statistics)
                if self._known is not None:
                    self._known.add_(self._body.copy_(weights.sub_(self._known)))
                self._send(reply, statistics, self._body if self._compresses else weights)
        except BaseException as error:
            server.fail(error)

    def _send(self, numbers: tuple[float, ...], statistics: Tensor, body: Tensor) -> None:
        self._header[:_HEADER_VALUES] = torch.tensor(numbers, dtype=torch.float64)
        self._header[_HEADER_VALUES:] = statistics
        for tensor in filter(torch.numel, (self._header, body)):
            dist.send(tensor, self._peer, self._group)
            self._world.traffic.sent += tensor.nbytes

    def _receive(self, body: Tensor) -> list[float]:
        for tensor in filter(torch.numel, (self._header, body)):
            dist.recv(tensor, self._peer, self._group)
        return self._header[:_HEADER_VALUES].tolist()
