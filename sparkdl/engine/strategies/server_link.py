"""The connection between one trainer and the parameter server."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparkdl.engine.strategies.server import Push, Reply, Server
from sparkdl.engine.world import World

_COMPRESSED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
#: A message's header has this many numbers, and then the statistics.
_NUMBERS = len(Reply._fields)


class ServerLink:
    """A trainer calls `exchange` on its end, and a thread of rank 0 runs `serve` on the other.

    Compressed, the model travels as its difference from what the trainer has, so that the next
    exchange makes good the rounding errors of this one.
    """

    def __init__(
        self,
        world: World,
        peer: int,
        group: Any,
        compression: str,
        weights: Tensor,
        statistics: Tensor,
    ) -> None:
        self._world = world
        self._peer = peer
        self._group = group
        self._dtype = weights.dtype
        self._compresses = compression != "none"
        self._header = torch.zeros(_NUMBERS + len(statistics), dtype=torch.float64)
        self._body = torch.zeros_like(weights, dtype=_COMPRESSED_TYPES.get(compression))
        #: On the server's end of a compressed link, the weights that the trainer has.
        self._trainers_weights = weights.clone() if self._compresses and peer else None

    def exchange(self, push: Push, weights: Tensor, statistics: Tensor) -> Reply:
        """Like `Server.exchange`."""
        body = self._body.copy_(push.values) if self._compresses else push.values
        self._send((push.round, push.work, push.share, push.pause, 0), push.statistics, body)
        numbers = self._receive(self._body if self._compresses else weights)
        if self._compresses:
            weights.add_(self._body)
        statistics.copy_(self._header[_NUMBERS:])
        round, iteration, rate, dropped, steps = numbers
        return Reply(int(round), int(iteration), rate, bool(dropped), int(steps))

    def serve(self, server: Server) -> None:
        weights = torch.zeros(len(self._body), dtype=self._dtype)
        statistics = torch.zeros(len(self._header) - _NUMBERS, dtype=self._dtype)
        try:
            while True:
                reply = server.exchange(self._receive_push(), weights, statistics)
                if self._trainers_weights is None:
                    self._send(reply, statistics, weights)
                else:
                    self._body.copy_(weights.sub_(self._trainers_weights))
                    self._trainers_weights.add_(self._body)
                    self._send(reply, statistics, self._body)
        except BaseException as error:
            server.fail(error)

    def _receive_push(self) -> Push:
        round, work, share, pause, _ = self._receive(self._body)
        return Push(
            rank=self._peer,
            round=int(round),
            work=int(work),
            share=share,
            pause=int(pause),
            values=self._body.to(self._dtype),
            statistics=self._header[_NUMBERS:].to(self._dtype, copy=True),
        )

    def _send(self, numbers: Sequence[float], statistics: Tensor, body: Tensor) -> None:
        self._header[:_NUMBERS] = torch.tensor(numbers, dtype=torch.float64)
        self._header[_NUMBERS:] = statistics
        for tensor in filter(torch.numel, (self._header, body)):
            dist.send(tensor, self._peer, self._group)
            self._world.traffic.sent += tensor.nbytes

    def _receive(self, body: Tensor) -> list[float]:
        for tensor in filter(torch.numel, (self._header, body)):
            dist.recv(tensor, self._peer, self._group)
        return self._header[:_NUMBERS].tolist()
