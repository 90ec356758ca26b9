"""Decides from the trainers' signs of life who is missing, and says so."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sparkdl.errors import format_names
from sparkdl.launch.protocol import Heartbeat, Joined

#: However short the timeout, a trainer may take this long to load torch and to build its net.
_START_S = 60


@dataclass
class _Life:
    host: str
    heard: float
    advanced: float
    heartbeat: Heartbeat


class Watchdog:
    def __init__(self, timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._timeout_s, self._clock = timeout_s, clock
        self._lives: dict[int, _Life] = {}
        #: Training has been seen to advance.
        self.under_way = False

    def note(self, message: Joined | Heartbeat) -> None:
        now = self._clock()
        if isinstance(message, Joined):
            self._lives |= {
                rank: _Life(message.host, now, now, Heartbeat(rank)) for rank in message.ranks
            }
        elif life := self._lives.get(message.rank):
            life.advanced = now if message.ticks != life.heartbeat.ticks else life.advanced
            life.heard, life.heartbeat = now, message

    def excuse(self, ranks: Iterable[int] | None = None) -> None:
        """These, or all, have just shown life in another way."""
        for rank in self._lives if ranks is None else ranks:
            self._lives[rank].heard = self._lives[rank].advanced = self._clock()

    def dismiss(self, rank: int) -> None:
        self._lives.pop(rank, None)

    def name(self, ranks: Iterable[int]) -> str:
        return format_names(
            f"rank {rank} on {self._lives[rank].host}" for rank in ranks if rank in self._lives
        )

    def complaint(self) -> str | None:
        now, lives = self._clock(), self._lives
        limit = self._timeout_s if self.under_way else max(self._timeout_s, _START_S)
        if silent := [rank for rank, life in lives.items() if now - life.heard > limit]:
            return f"nothing has been heard from {self.name(silent)} for {limit:g} s."
        # One that has only just fallen silent is named above, a moment later.
        if any(now - life.heard > limit / 2 for life in lives.values()):
            return None
        idle = [rank for rank, life in lives.items() if now - life.advanced > limit]
        if stuck := [rank for rank in idle if not lives[rank].heartbeat.waiting]:
            return (
                f"{self.name(stuck)} made no progress for {limit:g} s. If a step takes that long, "
                "raise timeout."
            )
        if idle and len(idle) == len(lives):
            return (
                f"{self.name(idle)} have waited for each other for {limit:g} s. Check that they "
                "can reach each other on any port, or set networkInterface."
            )
        return None
