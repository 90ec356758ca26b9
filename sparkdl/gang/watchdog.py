"""Decides from the trainers' heartbeats whether one is lost or stuck, and which."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sparkdl.errors import format_names
from sparkdl.gang.protocol import Heartbeat, Joined

#: However short the timeout, a trainer may take this long to load torch and to build its model.
_START_S = 60


@dataclass
class _Trainer:
    host: str
    heartbeat: Heartbeat
    #: When its latest heartbeat came, and when one last showed progress.
    heard_at: float
    advanced_at: float


class Watchdog:
    def __init__(self, timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout_s = timeout_s
        self._clock = clock
        self._trainers: dict[int, _Trainer] = {}
        #: Training has been seen to advance.
        self.under_way = False

    def note(self, message: Joined | Heartbeat) -> None:
        now = self._clock()
        if isinstance(message, Joined):
            for rank in message.ranks:
                self._trainers[rank] = _Trainer(message.host, Heartbeat(rank), now, now)
        elif trainer := self._trainers.get(message.rank):
            if message.ticks != trainer.heartbeat.ticks:
                trainer.advanced_at = now
            trainer.heard_at = now
            trainer.heartbeat = message

    def restart_timers(self) -> None:
        """The driver has been too busy to listen, which is no trainer's fault."""
        for trainer in self._trainers.values():
            trainer.heard_at = trainer.advanced_at = self._clock()

    def dismiss(self, rank: int) -> None:
        """Stops watching a rank that has finished."""
        self._trainers.pop(rank, None)

    def name(self, ranks: Iterable[int]) -> str:
        return format_names(
            f"rank {rank} on {self._trainers[rank].host}"
            for rank in ranks
            if rank in self._trainers
        )

    def complaint(self) -> str | None:
        """What is wrong, as a sentence, or None."""
        now = self._clock()
        trainers = self._trainers
        limit = self._timeout_s if self.under_way else max(self._timeout_s, _START_S)
        if silent := [rank for rank, each in trainers.items() if now - each.heard_at > limit]:
            return f"nothing has been heard from {self.name(silent)} for {limit:g} s."
        # One that has only just fallen silent is named above, a moment later.
        if any(now - each.heard_at > limit / 2 for each in trainers.values()):
            return None
        idle = [rank for rank, each in trainers.items() if now - each.advanced_at > limit]
        if stuck := [rank for rank in idle if not trainers[rank].heartbeat.waiting]:
            return (
                f"{self.name(stuck)} made no progress for {limit:g} s. If a step takes that long, "
                "raise timeout."
            )
        if idle and len(idle) == len(trainers):
            return (
                f"{self.name(idle)} have waited for each other for {limit:g} s. Check that they "
                "can reach each other on any port, or set networkInterface."
            )
        return None
