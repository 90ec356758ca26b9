"""Follows one attempt from the driver: admits its slots, and acts on what they send."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from sparkdl.errors import SparkdlError
from sparkdl.gang.channel import SlotListener, hang_up
from sparkdl.gang.failures import PeerError, RetryableError, as_error
from sparkdl.gang.protocol import (
    CHECKPOINT,
    Answer,
    Arrived,
    Begin,
    Done,
    Event,
    Failed,
    Fetched,
    Gathered,
    Heartbeat,
    Joined,
    Message,
    PartSaved,
    Saved,
    Saving,
    Stop,
    receive,
    send,
)
from sparkdl.gang.script_events import Started
from sparkdl.gang.watchdog import Watchdog
from sparkdl.report.events import Progress

if TYPE_CHECKING:
    from sparkdl.gang.gang import Client, Layout, StartedSlots

#: How long a failure that only reports a loss waits for word of the real cause.
CAUSE_WAIT_S = 5
_POLL_S = 0.25
#: While the driver deals with messages for longer than this, the trainers are not to blame.
_BUSY_S = 1


class Follower:
    def __init__(
        self,
        listener: SlotListener,
        started: "StartedSlots",
        layout: "Layout",
        client: "Client",
        clock: Callable[[], float],
    ) -> None:
        self._listener = listener
        self._started = started
        self._layout = layout
        self._client = client
        self._clock = clock
        self._watchdog = Watchdog(layout.network.timeout_s, clock)
        #: The ranks of each slot that is connected.
        self._slots: dict[Connection, list[int]] = {}
        #: Connections that have yet to name their ranks, and second copies of slots.
        self._newcomers: list[Connection] = []
        self._copies: list[Connection] = []
        #: The address of each slot that has joined, by its first rank.
        self._addresses: dict[int, str] = {}
        #: The facts of the ranks that wait at the current meeting.
        self._arrived: dict[int, dict[str, Any]] = {}
        self._has_met = False
        #: What the program has returned on each rank.
        self._results: dict[int, bool] = {}
        self._stop_sent = False
        #: Why the program has been stopped, if it is to go on elsewhere.
        self._reason_to_move: str | None = None
        #: The rank and the iteration of each checkpoint that has been begun, and has not arrived.
        self._saving: set[tuple[int, int]] = set()
        #: A failure that is raised at the deadline, unless its cause is reported first.
        self._symptom: RetryableError | None = None
        self._symptom_deadline = 0.0

    def follow(self, may_restart: bool) -> bool:
        """Returns True when every rank has finished, and False if the program was stopped.

        With `may_restart`, it stops a program whose machine is about to go, and raises.
        """
        while True:
            self._poll()
            if self._is_over():
                return self._outcome()
            if may_restart and self._has_met and not self._stop_sent:
                self._reason_to_move = self._started.reason_to_move()
            if not self._stop_sent and (self._client.wants_to_stop() or self._reason_to_move):
                if not self._has_met:
                    return False
                self._stop_sent = True
                self._send_to_all(Stop())
            self._check_deadlines()

    def close(self) -> None:
        """Hangs up, which is what ends the slots."""
        self._listener.stop_listening()
        for slot in (*self._slots, *self._newcomers, *self._copies):
            hang_up(slot)
            slot.close()

    @property
    def _is_gathered(self) -> bool:
        return len(self._addresses) == self._layout.tasks

    def _outcome(self) -> bool:
        finished = all(self._results.values())
        if self._reason_to_move and not (finished or self._client.wants_to_stop()):
            raise RetryableError(self._reason_to_move)
        return finished

    def _is_over(self) -> bool:
        if len(self._results) == self._layout.trainers or self._results.get(0) is False:
            return True
        if not (self._results and self._arrived):
            return False
        # The meeting can never take place.
        if all(self._results.values()):
            raise SparkdlError(
                f"rank {min(self._results)} has ended while {self._watchdog.name(self._arrived)} "
                "waits to meet it. Every rank must come to every meeting."
            )
        return True

    def _poll(self) -> None:
        watched: list[Any] = [*self._slots, *self._newcomers, self._started.ended]
        if self._started.may_be_copied or not self._is_gathered:
            watched.append(self._listener)
        ready: list[Any] = wait(watched, _POLL_S)
        if ready == [self._started.ended]:
            raise self._started.failure()
        began = time.monotonic()
        if self._listener in ready and (newcomer := self._listener.accept()):
            self._newcomers.append(newcomer)
        for slot in [each for each in self._slots if each in ready]:
            self._receive(slot)
        for newcomer in [each for each in self._newcomers if each in ready]:
            self._newcomers.remove(newcomer)
            self._admit(newcomer)
        if time.monotonic() - began > _BUSY_S:
            self._watchdog.restart_timers()

    def _admit(self, slot: Connection) -> None:
        try:
            joined = receive(slot, self._layout.message_limit)
        except (EOFError, OSError):
            slot.close()
            return
        assert isinstance(joined, Joined)
        if joined.ranks[0] in self._addresses:
            # Spark would end the first copy if this one ended, so it is kept waiting.
            self._copies.append(slot)
            return
        self._slots[slot] = joined.ranks
        self._addresses[joined.ranks[0]] = joined.address
        self._watchdog.note(joined)
        if self._is_gathered:
            self._begin()

    def _begin(self) -> None:
        if not self._started.may_be_copied:
            self._listener.stop_listening()
        self._started.gathered()
        self._watchdog.restart_timers()
        self._send_to_all(Gathered(list(self._addresses.values())))

    def _receive(self, slot: Connection) -> None:
        try:
            message = receive(slot, self._layout.message_limit)
        except (EOFError, OSError):
            who = self._watchdog.name(self._slots.pop(slot))
            slot.close()
            self._note_symptom(
                RetryableError(f"the task of {who} was lost. See that executor's log.")
            )
            return
        self._handle(message)

    def _handle(self, message: Message) -> None:
        if isinstance(message, Heartbeat):
            self._watchdog.note(message)
        elif isinstance(message, Arrived):
            self._arrived[message.rank] = message.facts
            self._meet_if_complete()
        elif isinstance(message, Done):
            self._results[message.rank] = message.finished
            self._watchdog.dismiss(message.rank)
        elif isinstance(message, Failed):
            self._handle_failure(message)
        elif not isinstance(message, Joined | Gathered | Begin | Answer | Fetched | Stop):
            self._take(message)

    def _take(self, event: Event) -> None:
        if isinstance(event, Saving):
            self._saving.add((event.rank, event.iteration))
            return
        if isinstance(event, Saved):
            self._saving.discard((0, event.iteration))
        if isinstance(event, PartSaved) and event.purpose == CHECKPOINT:
            self._saving.discard((event.rank, event.iteration))
        self._watchdog.under_way |= isinstance(event, Progress | Started)
        if answer := self._client.take(event):
            self._send(
                [each for each, ranks in self._slots.items() if answer.rank in ranks], answer
            )

    def _handle_failure(self, report: Failed) -> None:
        error = as_error(report, self._layout.trainers)
        if isinstance(error, PeerError):
            self._note_symptom(error)
            return
        self._wait_for_checkpoints({report.rank})
        raise error

    def _wait_for_checkpoints(self, failed: set[int]) -> None:
        """One rank's error may overtake a checkpoint that the others took before it."""
        deadline = self._clock() + self._layout.network.timeout_s
        while self._clock() < deadline:
            awaited = {rank for rank, _ in self._saving} - failed
            # Rank 0's word that it has begun one may itself be on its way.
            saving_ranks = awaited | ({0} - failed)
            slots = [each for each, ranks in self._slots.items() if saving_ranks & set(ranks)]
            ready: list[Any] = wait(slots, _POLL_S if awaited else 0)
            if not slots or not (ready or awaited):
                return
            for slot in ready:
                try:
                    message = receive(slot, self._layout.message_limit)
                except (EOFError, OSError):
                    failed.update(self._slots[slot])
                    continue
                if isinstance(message, Failed):
                    failed.add(message.rank)
                elif isinstance(message, Event):
                    self._take(message)

    def _meet_if_complete(self) -> None:
        if len(self._arrived) == self._layout.trainers:
            facts = [self._arrived.pop(rank) for rank in range(self._layout.trainers)]
            self._send_to_all(Answer(self._client.meet(facts)))
            self._has_met = True

    def _send_to_all(self, message: Message) -> None:
        self._send(self._slots, message)

    def _send(self, slots: Iterable[Connection], message: Message) -> None:
        for slot in slots:
            # A slot that has gone is noticed when it is next read.
            with suppress(OSError):
                send(slot, message)

    def _note_symptom(self, error: RetryableError) -> None:
        """The first is kept, but a lost slot is nearer to the cause than a peer's complaint."""
        is_nearer = isinstance(self._symptom, PeerError) and not isinstance(error, PeerError)
        if self._symptom is None or is_nearer:
            self._symptom = error
            self._symptom_deadline = self._clock() + CAUSE_WAIT_S

    def _check_deadlines(self) -> None:
        if self._symptom:
            if self._clock() > self._symptom_deadline:
                raise self._symptom
        elif not self._is_gathered:
            ranks = [rank for ranks in self._slots.values() for rank in ranks]
            self._started.check_start(len(self._addresses), self._watchdog.name(ranks))
        elif complaint := self._watchdog.complaint():
            raise RetryableError(complaint)
