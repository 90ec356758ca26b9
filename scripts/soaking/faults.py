"""The faults: which can happen in which phase, how one is drawn, and which processes it hits."""

import random
import signal
from dataclasses import dataclass

import psutil

from soaking.cluster import Cluster, descendants, is_alive, parent_of
from soaking.phases import (
    END,
    PREPARING,
    READING,
    SAVING,
    SHARDING,
    START_UP,
    TRAINING,
    VALIDATION,
)

KILL_TRAINER = "kill a trainer"
FREEZE_TRAINER = "freeze a trainer"
KILL_WORKER = "kill a Python worker"
KILL_EXECUTOR = "kill an executor"
KILL_EXECUTORS = "kill both executors"
KILL_DRIVER = "kill the driver"
DAMAGE = "damage a checkpoint"

#: How often each is drawn. Those from which a job takes longest to recover are the rarest.
_WEIGHTS = {
    KILL_TRAINER: 18,
    FREEZE_TRAINER: 6,
    KILL_WORKER: 12,
    KILL_EXECUTOR: 5,
    KILL_EXECUTORS: 2,
    KILL_DRIVER: 2,
}
#: Only a new driver counts and samples the rows, so this share of its faults is moved there.
_EARLY_SHARE = 0.5
#: There are no trainers yet in these phases, and most queries need no Python worker.
_ONLY = {
    READING: (KILL_WORKER, KILL_EXECUTOR, KILL_EXECUTORS, KILL_DRIVER),
    PREPARING: (KILL_EXECUTOR, KILL_EXECUTORS, KILL_DRIVER),
}


@dataclass(frozen=True)
class _Phase:
    #: The phases of one attempt come in this order.
    order: int
    weight: float
    #: A fault lets up to this many of the phase's reports pass, and then waits up to this long.
    most_skipped: int
    longest_delay_s: float = 0


PHASES = {
    READING: _Phase(0, weight=12, most_skipped=1),
    PREPARING: _Phase(1, weight=1, most_skipped=4, longest_delay_s=0.3),
    SHARDING: _Phase(2, weight=2, most_skipped=1),
    START_UP: _Phase(3, weight=2, most_skipped=0, longest_delay_s=3),
    TRAINING: _Phase(4, weight=3, most_skipped=40),
    VALIDATION: _Phase(4, weight=3, most_skipped=3),
    SAVING: _Phase(4, weight=3, most_skipped=8),
    END: _Phase(5, weight=0, most_skipped=0),
}


@dataclass
class Fault:
    action: str
    phase: str
    #: How many more of the phase's reports go by first, and how long it waits after the next.
    skips: int
    delay_s: float

    @property
    def cue(self) -> str:
        """A trainer that is starting cannot report. It starts while its shards are written."""
        return SHARDING if self.phase == START_UP else self.phase


def draw(chance: random.Random, earliest: str) -> Fault:
    """A fault in that phase or a later one. Only asking for the end gives a fault there."""
    names = [name for name, each in PHASES.items() if each.order >= PHASES[earliest].order]
    phase = END
    if earliest != END:
        (phase,) = chance.choices(names, [PHASES[name].weight for name in names])
    if earliest == READING and phase != READING and chance.random() < _EARLY_SHARE:
        phase = PREPARING
    actions = _ONLY.get(phase, tuple(_WEIGHTS))
    weights = [_WEIGHTS[each] for each in actions]
    if phase in (SAVING, END):
        # This is where a driver's death leaves files behind.
        weights[actions.index(KILL_DRIVER)] *= 8
    (action,) = chance.choices(actions, weights)
    skips = chance.randint(0, PHASES[phase].most_skipped)
    return Fault(action, phase, skips, chance.uniform(0, PHASES[phase].longest_delay_s))


def strike(
    fault: Fault, cluster: Cluster, reporter: psutil.Process, chance: random.Random
) -> list[psutil.Process]:
    """Returns the processes that should end because of it. There are none if it has missed."""
    victims = list(filter(is_alive, _candidates(fault, cluster, reporter)))
    if fault.action == KILL_EXECUTORS and len(victims) < 2:
        return []
    if fault.action != KILL_EXECUTORS:
        victims = chance.sample(victims, min(1, len(victims)))
    below = [each for victim in victims for each in descendants(victim)]
    doomed = [*victims, *below, *cluster.trainers()]
    if fault.action == KILL_DRIVER:
        doomed += cluster.executors()
        # The driver's JVM dies with it if their machine fails. Otherwise it is left to notice.
        if chance.random() < 0.5:
            victims += below
    number = signal.SIGSTOP if fault.action == FREEZE_TRAINER else signal.SIGKILL
    hit = [each for each in victims if _send(each, number)]
    return doomed if hit else []


def _send(process: psutil.Process, number: int) -> bool:
    try:
        process.send_signal(number)
    except psutil.NoSuchProcess:
        return False
    return True


def _candidates(fault: Fault, cluster: Cluster, reporter: psutil.Process) -> list[psutil.Process]:
    if fault.action == KILL_DRIVER:
        return [cluster.driver]
    if fault.action in (KILL_EXECUTOR, KILL_EXECUTORS):
        return cluster.executors()
    if fault.action != KILL_WORKER:
        return cluster.trainers()
    if fault.phase == READING:
        return [reporter]
    # A trainer whose worker has just died has another parent, which must not be hit.
    below = [each for executor in cluster.executors() for each in descendants(executor)]
    return [each for each in map(parent_of, cluster.trainers()) if each in below]
