"""Follows one job to its end, through the faults that it is given."""

import json
import random
import select
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from soaking import faults, outputs, phases
from soaking.cluster import Cluster, is_alive, is_trainer
from soaking.faults import PHASES, Fault

#: The longest that a job may go without any of its processes reporting.
_SILENCE_S = 900


class SoakFailure(Exception):
    """A job has not survived its faults, or has left something behind."""


class JobRun:
    def __init__(
        self,
        cluster: Cluster,
        listener: socket.socket,
        job: dict,
        budget: int,
        chance: random.Random,
        on_hit: Callable[[str, str, str], None],
    ) -> None:
        """The job gets at most `budget` faults. `on_hit` takes the action, phase and details."""
        self._cluster = cluster
        self._listener = listener
        self._job = job
        self._budget = budget
        self._chance = chance
        self._on_hit = on_hit
        self._fault: Fault | None = None
        #: When a fault that has had its cue strikes, and the process that gave the cue.
        self._due: tuple[float, psutil.Process] | None = None
        #: No fault strikes until these have ended, so that each one meets a job that is running.
        self._doomed: list[psutil.Process] = []
        #: The last damage to a checkpoint, and how long the driver's log was then.
        self._damage: outputs.Damage | None = None
        self._log_size_at_damage = 0

    def follow(self) -> dict:
        """Returns the driver's last report."""
        self._cluster.submit(self._job)
        self._draw(phases.READING)
        last_heard = time.monotonic()
        while time.monotonic() - last_heard < _SILENCE_S:
            if self._due and time.monotonic() > self._due[0]:
                self._strike(self._due[1])
            if select.select([self._listener], [], [], 0.05 if self._due else 1)[0]:
                last_heard = time.monotonic()
                if result := self._answer():
                    return result
            elif not is_alive(self._cluster.driver):
                raise SoakFailure("the driver has died by itself.")
        raise SoakFailure(f"the job has hung for {_SILENCE_S} s.")

    def _answer(self) -> dict | None:
        connection, _ = self._listener.accept()
        with connection, connection.makefile() as lines:
            try:
                report = json.loads(lines.readline())
                reporter = psutil.Process(report["pid"])
            except (ValueError, OSError, psutil.NoSuchProcess):
                # It has been killed while it reported.
                return None
            phase = report["phase"]
            if phase == phases.FAILED:
                raise SoakFailure(f"the job has failed.\n{report['error']}")
            if phase == phases.FINISHED:
                if self._damage_is_unnoticed():
                    raise SoakFailure(f"no warning says that {self._damage.name} is damaged.")
                return report
            # The driver runs the model too, to check it.
            if phase not in (phases.TRAINING, phases.VALIDATION) or is_trainer(reporter):
                self._consider(phase, reporter)
        return None

    def _consider(self, phase: str, reporter: psutil.Process) -> None:
        self._doomed = list(filter(is_alive, self._doomed))
        if self._doomed or not self._fault:
            return
        has_passed = PHASES[phase].order > PHASES[self._fault.phase].order
        if self._due:
            if has_passed:
                self._strike(self._due[1])
            return
        if has_passed:
            self._draw(phase)
        fault = self._fault
        if phase != fault.cue:
            return
        if fault.skips:
            fault.skips -= 1
        elif fault.delay_s:
            self._due = (time.monotonic() + fault.delay_s, reporter)
        else:
            self._strike(reporter)

    def _draw(self, earliest: str) -> None:
        """A job's last fault is kept for its end."""
        self._due = None
        self._fault = None
        if self._budget:
            self._fault = faults.draw(self._chance, phases.END if self._budget == 1 else earliest)

    def _strike(self, reporter: psutil.Process) -> None:
        fault = self._fault
        self._doomed = faults.strike(fault, self._cluster, reporter, self._chance)
        if self._doomed:
            self._count(fault.action, fault.phase)
        earliest = phases.PREPARING
        if self._doomed and fault.action == faults.KILL_DRIVER:
            self._cluster.forget_driver()
            self._damage_checkpoint()
            self._cluster.submit(self._job)
            earliest = phases.READING
        if self._doomed and fault.phase == phases.END:
            self._budget = 0
        self._draw(earliest)

    def _count(self, action: str, phase: str, details: str = "") -> None:
        self._budget -= 1
        self._on_hit(action, phase, details)

    def _damage_checkpoint(self) -> None:
        if not self._budget or self._damage_is_unnoticed() or self._chance.random() < 0.25:
            return
        # A checkpoint that is damaged already would be passed over for that, and prove nothing.
        if self._damage and self._damage.remains():
            return
        if damage := outputs.damage_newest(Path(self._job["output"]), self._chance):
            self._damage = damage
            self._log_size_at_damage = self._cluster.driver_log.stat().st_size
            self._count(faults.DAMAGE, "the driver is down", damage.details)

    def _damage_is_unnoticed(self) -> bool:
        if not self._damage:
            return False
        since = self._cluster.driver_log.read_bytes()[self._log_size_at_damage :]
        lines = since.decode(errors="replace").splitlines()
        warnings = [line for line in lines if "passing over" in line or "is damaged" in line]
        return not any(self._damage.name in line for line in warnings)
