"""Follows one attempt from the driver: admits its slots, and acts on what they send."""

import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from sparkdl.errors import SparkdlError
from sparkdl.launch.channel import Listener, hang_up
from sparkdl.launch.failures import PeerError, RetryableError, as_error
from sparkdl.launch.protocol import (
    Answer,
    Arrived,
    Begin,
    Done,
    Event,
    Failed,
    Heartbeat,
    Joined,
    Message,
    Saved,
    Saving,
    Stop,
    receive,
    send,
)
from sparkdl.launch.watchdog import Watchdog
from sparkdl.report.events import Progress

if TYPE_CHECKING:
    from sparkdl.launch.gang import Client, Layout, StartedSlots

#: How long a failure that only reports a loss waits for word of the real cause.
CAUSE_WAIT_S = 5
_POLL_S = 0.25
#: While the driver deals with one message for longer than this, the others have to wait.
_BUSY_S = 1


class Follower:
    def __init__(
        self,
        listener: Listener,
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
        self._admitted = 0
        #: The facts of the ranks that wait at the current meeting.
        self._arrived: dict[int, dict[str, Any]] = {}
        self._has_met = False
        #: What the program has returned on each rank.
        self._results: dict[int, bool] = {}
        self._stop_sent = False
        #: The iterations of the checkpoints that rank 0 has begun, and that have not yet arrived.
        self._saving: set[int] = set()
        #: A failure that is raised at the deadline, unless its cause is reported first.
        self._symptom: RetryableError | None = None
        self._symptom_deadline = 0.0

    def follow(self) -> bool:
        """Returns True when every rank has finished, and False if the program was stopped."""
        while True:
            self._poll()
            if self._is_over():
                return all(self._results.values())
            if not self._stop_sent and self._client.wants_to_stop():
                if not self._has_met:
                    return False
                self._stop_sent = True
                self._send_to_all(Stop())
            self._check_deadlines()

    def close(self) -> None:
        """Hangs up, which is what ends the slots."""
        self._listener.close()
        for slot in self._slots:
            hang_up(slot)
            slot.close()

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
        listening = [self._listener.socket] if self._admitted < self._layout.tasks else []
        ready = wait([*self._slots, *listening, self._started.ended], _POLL_S)
        speaking = [slot for slot in self._slots if slot in ready]
        for slot in speaking:
            self._receive(slot)
        if self._listener.socket in ready:
            self._admit()
        elif self._started.ended in ready and not speaking:
            raise self._started.failure()

    def _admit(self) -> None:
        if slot := self._listener.accept():
            self._slots[slot] = []
            self._admitted += 1
            if self._admitted == self._layout.tasks:
                self._listener.close()

    def _receive(self, slot: Connection) -> None:
        began = time.monotonic()
        try:
            message = receive(slot, self._layout.message_limit)
        except (EOFError, OSError):
            who = self._watchdog.name(self._slots.pop(slot))
            slot.close()
            self._note_symptom(
                RetryableError(f"the task of {who} was lost. See that executor's log.")
            )
            return
        if isinstance(message, Joined):
            self._slots[slot] = message.ranks
        self._handle(message)
        if time.monotonic() - began > _BUSY_S:
            self._watchdog.restart_timers()

    def _handle(self, message: Message) -> None:
        if isinstance(message, Joined | Heartbeat):
            self._watchdog.note(message)
        elif isinstance(message, Arrived):
            self._arrived[message.rank] = message.facts
            self._meet_if_complete()
        elif isinstance(message, Done):
            self._results[message.rank] = message.finished
            self._watchdog.dismiss(message.rank)
        elif isinstance(message, Failed):
            self._handle_failure(message)
        elif not isinstance(message, Begin | Answer | Stop):
            self._take(message)

    def _take(self, event: Event) -> None:
        if isinstance(event, Saving):
            self._saving.add(event.iteration)
            return
        if isinstance(event, Saved):
            self._saving.discard(event.iteration)
        self._watchdog.under_way |= isinstance(event, Progress)
        self._client.take(event)

    def _handle_failure(self, report: Failed) -> None:
        error = as_error(report, self._layout.trainers)
        if isinstance(error, PeerError):
            self._note_symptom(error)
            return
        if report.rank != 0:
            self._wait_for_checkpoints()
        raise error

    def _wait_for_checkpoints(self) -> None:
        """Another rank's error may overtake a checkpoint that rank 0 took before it."""
        slot = next((each for each, ranks in self._slots.items() if 0 in ranks), None)
        deadline = self._clock() + self._layout.network.timeout_s
        while slot and (self._saving or slot.poll()) and self._clock() < deadline:
            if not slot.poll(_POLL_S):
                continue
            try:
                message = receive(slot, self._layout.message_limit)
            except (EOFError, OSError):
                return
            if isinstance(message, Failed) and message.rank == 0:
                return
            if isinstance(message, Event):
                self._take(message)

    def _meet_if_complete(self) -> None:
        if len(self._arrived) == self._layout.trainers:
            facts = [self._arrived.pop(rank) for rank in range(self._layout.trainers)]
            self._send_to_all(Answer(self._client.meet(facts)))
            self._has_met = True

    def _send_to_all(self, message: Message) -> None:
        for slot in self._slots:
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
        elif self._admitted < self._layout.tasks:
            ranks = [rank for ranks in self._slots.values() for rank in ranks]
            self._started.check_start(self._admitted, self._watchdog.name(ranks))
        elif complaint := self._watchdog.complaint():
            raise RetryableError(complaint)
