"""The driver's side of a launch."""

import math
import pickle
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sparkdl import user_code
from sparkdl.engine.devices import HostDevices
from sparkdl.engine.stopping import StopRequests
from sparkdl.errors import ProgramFailed, SparkdlError, Stopped, format_count, format_names
from sparkdl.gang.gang import Gang
from sparkdl.gang.protocol import Event
from sparkdl.gang.script_events import (
    CheckpointChanged,
    CheckpointPiece,
    EndedOnRequest,
    Exited,
    Output,
    Reported,
    ResultPiece,
)
from sparkdl.launcher.checkpoint_store import ScriptCheckpoints
from sparkdl.launcher.console import Console
from sparkdl.launcher.delivery import Piece, in_batches
from sparkdl.launcher.exits import exit_status, failure_error, lost_a_peer
from sparkdl.launcher.gpus import share_gpus
from sparkdl.launcher.reports import Reports
from sparkdl.launcher.spec import LaunchSpec
from sparkdl.launcher.supervisor import ScriptProgram
from sparkdl.logs import log
from sparkdl.report.events import Note
from sparkdl.storage.paths import display

#: After a failure, the other ranks are ended this much later, so that their own can be seen.
_END_AFTER_S = 1
#: A rank that has only lost its peer waits longer for word of that peer.
_CAUSE_WAIT_S = 10


class LaunchCoordinator:
    """The gang's client. `supervisor` is the other side of its meetings."""

    def __init__(
        self,
        title: str,
        spec: LaunchSpec,
        files: dict[str, str],
        shard_sizes: Sequence[int] | None,
        checkpoints: ScriptCheckpoints,
        console: Console,
        reports: Reports,
        stop: StopRequests,
    ) -> None:
        """`files` has the driver's file for each path in a node's folder."""
        self._title = title
        self._spec = spec
        self._files = files
        self._shard_sizes = shard_sizes
        self._checkpoints = checkpoints
        self._console = console
        self._reports = reports
        self._stop = stop
        self._has_begun = False
        #: When the ranks that still run are ended, and whether that has been asked for.
        self._end_at = math.inf
        self._has_asked_to_end = False
        self._reset()

    def run(self, gang: Gang) -> list[Any]:
        """Returns what each rank's function has returned. Raises Stopped after an interrupt."""
        try:
            has_finished = gang.run(self)
        except SparkdlError as error:
            if isinstance(error, ProgramFailed) or not self._failures:
                raise
            # A process has been killed, and no restart is left.
            failed = ProgramFailed(str(error))
            failed.exitStatus = exit_status(self._failures)
            raise failed from None
        if not has_finished:
            raise self._stopped()
        if not self._checkpoints.place and (names := self._checkpoints.files()):
            log.warning(
                "%s has left %s in its checkpointDir, which is temporary and is deleted. To keep "
                "files, set checkpointDir.",
                self._title,
                format_names(names, 5),
            )
        with user_code.running(f"loading what {self._title} has returned"):
            pickles = [self._results.pop(rank, None) for rank in range(gang.layout.trainers)]
            return [pickle.loads(each) if each else None for each in pickles]

    def program(self) -> ScriptProgram:
        return ScriptProgram(self._spec)

    def rewind(self) -> str:
        self._console.finish_line()
        if self._stop.made():
            raise self._stopped()
        self._checkpoints.rewind()
        self._spec = replace(self._spec, restarts=self._spec.restarts + 1)
        self._reset()
        count = len(self._checkpoints.files())
        return f"{format_count(count, 'file')} in checkpointDir" if count else "the beginning"

    def wants_to_stop(self) -> bool:
        self._checkpoints.check()
        self._reports.show_progress()
        self._has_asked_to_end = self._stop.made() or time.monotonic() > self._end_at
        return self._has_asked_to_end

    def take(self, event: Event) -> None:
        if isinstance(event, Output):
            self._console.show(event)
        elif isinstance(event, Reported):
            self._reports.add(event)
        elif isinstance(event, CheckpointPiece):
            self._checkpoints.add_piece(event)
        elif isinstance(event, CheckpointChanged):
            self._checkpoints.commit(event)
        elif isinstance(event, ResultPiece):
            self._results[event.rank] += event.data
        elif isinstance(event, Note):
            self._console.finish_line()
            log.warning("%s", event.text)
        elif isinstance(event, EndedOnRequest):
            self._ended.append(event)
        elif isinstance(event, Exited) and event.status:
            self._failures.append(event)
            wait_s = _CAUSE_WAIT_S if lost_a_peer(event) else _END_AFTER_S
            self._end_at = min(self._end_at, time.monotonic() + wait_s)

    def meet(self, facts: list[dict[str, Any]]) -> dict[str, Any]:
        stage = facts[0]["stage"]
        if stage == "joined":
            return self._introduce(facts)
        if stage == "claimed":
            return {"paths": [each["path"] for each in facts[:: self._spec.devices]]}
        if stage == "receiving":
            if self._stop.made():
                raise self._stopped()
            return {"pieces": next(self._batches, [])}
        if stage == "sharing":
            return facts[0]
        if stage == "ended":
            self._has_finished = all(each["finished"] for each in facts) and not self._failures
            self._is_moving = any(each["stop_asked"] for each in facts)
            self._is_moving &= not self._has_asked_to_end
        if stage == "closed":
            return self._conclude(facts)
        return {}

    def _reset(self) -> None:
        self._batches: Iterator[list[Piece]] = iter(())
        self._failures: list[Exited] = []
        self._ended: list[EndedOnRequest] = []
        self._end_at = math.inf
        self._has_asked_to_end = False
        #: The gang itself has stopped the ranks, since an executor is about to be taken away.
        self._is_moving = False
        self._results: dict[int, bytearray] = defaultdict(bytearray)
        self._has_finished = False

    def _introduce(self, members: list[dict[str, Any]]) -> dict[str, Any]:
        spec = self._spec
        nodes = [HostDevices(each["host"], each["gpus"]) for each in members[:: spec.devices]]
        checkpoints = self._checkpoints.files()
        if not self._has_begun:
            self._has_begun = True
            log.info("%s", self._describe_plan(members, len(checkpoints)))
        restored = {f"{spec.checkpoint_path}/{path}": each for path, each in checkpoints.items()}
        self._batches = in_batches(self._files | restored)
        return {
            "members": members,
            "gpus": share_gpus(nodes, spec.devices),
            "fewest_rows": min(self._shard_sizes) if self._shard_sizes else None,
        }

    def _describe_plan(self, members: list[dict[str, Any]], checkpoint_count: int) -> str:
        spec = self._spec
        ranks = format_count(len(members), "rank")
        hosts = format_names(dict.fromkeys(each["host"] for each in members))
        threads = format_count(int(members[0]["threads"]), "thread")
        lines = [
            f"Launching {self._title}",
            f"  distribution: {spec.distribution}",
            f"  processes:    {ranks} on {hosts}, {threads} each",
        ]
        if spec.parameter_servers:
            lines[-1] += f", and {format_count(spec.parameter_servers, 'parameter server')}"
        if sizes := self._shard_sizes:
            lines.append(f"  rows:         {sum(sizes):,}, or {min(sizes):,} for each rank")
            if larger := sizes.count(min(sizes) + 1):
                lines[-1] += f" and one more for {larger}. rows(trim=True) leaves that one out."
        if place := self._checkpoints.place:
            found = format_count(checkpoint_count, "file")
            lines.append(f"  checkpoints:  {display(place)}, which has {found}")
        return "\n".join(lines)

    def _conclude(self, facts: list[dict[str, Any]]) -> dict[str, Any]:
        """All trainers have come, so no failure is the echo of a lost executor."""
        self._console.finish_line()
        self._warn_of_files(facts)
        if self._stop.made() and (self._failures or not self._has_finished):
            raise self._stopped()
        if self._is_moving:
            # A rank that has failed has only missed one that was ended before it.
            self._end_at = math.inf
        elif self._failures:
            is_sent = self._spec.local_dir is None
            raise failure_error(self._title, self._failures, self._ended, is_sent)
        return {"finished": self._has_finished}

    def _warn_of_files(self, facts: list[dict[str, Any]]) -> None:
        if cut_files := sorted({path for each in facts for path in each["cut_files"]}):
            log.warning(
                "the last writing of %s in checkpointDir was cut short, and is not kept.",
                format_names(cut_files, 5),
            )
        if lost_files := sorted({path for each in facts for path in each["lost_files"]}):
            log.warning(
                "%s wrote %s in its working directory on the executors, which is deleted. To keep "
                "files, set checkpointDir and write them there.",
                self._title,
                format_names(lost_files, 5),
            )

    def _stopped(self) -> Stopped:
        if place := self._checkpoints.place:
            return self._stop.outcome(f"The same launch starts with the files in {display(place)}.")
        return self._stop.outcome("To keep checkpoints beyond a launch, set checkpointDir.")
