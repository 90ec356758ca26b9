"""Decides which trial runs when.

The scheduler hands out the task slots itself, so that no two trials each hold a part of what the
other needs.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.search.specs import SearchTrialSpec, TrainTrialSpec, max_failures
from sparkdl.search.study import FINISHED, Study, TrialRow

#: A search ends if its limits rule out this many candidates for each trial that it may run.
_MAX_REJECTIONS_PER_TRIAL = 20


class Rejected(Exception):
    """A limit rules the candidate out."""


class Pruned(Exception):
    """The trial was stopped early, because it was behind the others."""


class Cancelled(Exception):
    """The trial was stopped because the whole search is ending."""


class EndsSearch(SparkdlError):
    """A running trial has met an error that every other trial would meet too."""


@dataclass(frozen=True)
class PreparedTrial:
    """A trial that has been checked, and can start once `slots` task slots are free."""

    slots: int
    #: Returns the metric. It raises Cancelled soon after its argument is set.
    run: Callable[[threading.Event], float]


class Trials(Protocol):
    def prepare(self, trial: Any, stage: str) -> PreparedTrial: ...


@dataclass(frozen=True)
class _Job:
    stage: str
    prepared: PreparedTrial
    #: The study's entry for it: Optuna's trial in the search stage, and a row in the train stage.
    entry: Any


class Scheduler:
    def __init__(
        self,
        study: Study,
        trials: Trials,
        search: SearchTrialSpec,
        train: TrainTrialSpec,
        slots: Callable[[], int | None],
        on_change: Callable[[], object],
    ) -> None:
        """`slots` gives the task slots, or None for no limit. It raises if Spark has gone."""
        self._study = study
        self._trials = trials
        self._search = search
        self._train = train
        self._slots = slots
        self._on_change = on_change
        #: Each running job, with the time at which it began.
        self._running: dict[Future[float], tuple[_Job, float]] = {}
        #: The next trial of each stage, while it waits for slots.
        self._next: dict[str, _Job | None] = {"train": None, "search": None}
        #: Whether the grid is used up, or too many candidates have been rejected.
        self._exhausted = False

    def run(self) -> None:
        cancel = threading.Event()
        threads = self._search.max_parallel_trial_count + self._train.max_parallel_trial_count
        with ThreadPoolExecutor(threads, thread_name_prefix="sparkdl-trial") as pool:
            try:
                while self._start_what_fits(pool, cancel):
                    self._on_change()
                    done, _ = wait(self._running, return_when=FIRST_COMPLETED)
                    # Only one is recorded, so that each ranking sees exactly the trials before it.
                    self._finish(done.pop())
            finally:
                cancel.set()
        self._on_change()
        if self._has_too_many_failures():
            first = self._rows("search", "failed")[0]
            limit = format_count(max_failures(self._search), "trial")
            raise SparkdlError(
                f"the search has stopped, since over {limit} failed. Its results are kept, and it "
                f"goes on with a higher max_failed_trial_count. "
                f"Trial {first.trial}: {first.message}"
            )

    def _rows(self, stage: str, *states: str) -> list[TrialRow]:
        rows = [row for row in self._study.rows() if row.stage == stage]
        return [row for row in rows if row.state in states] if states else rows

    def _has_too_many_failures(self) -> bool:
        return len(self._rows("search", "failed")) > max_failures(self._search)

    def _start_what_fits(self, pool: ThreadPoolExecutor, cancel: threading.Event) -> bool:
        """Starts trials while there are slots for them, and returns whether any is running.

        A train trial that waits for slots holds back the search trials.
        """
        while not self._has_too_many_failures():
            self._rank_if_due()
            job = self._next_job("train") or self._next_job("search")
            if job is None:
                # The search trials may just have run out, which makes the last ranking due.
                if self._rank_if_due():
                    continue
                break
            if not self._fits(job):
                break
            self._start(job, pool, cancel)
        return bool(self._running)

    def _start(self, job: _Job, pool: ThreadPoolExecutor, cancel: threading.Event) -> None:
        self._next[job.stage] = None
        if job.stage == "train":
            self._study.save_train_trial(replace(job.entry, state="running"))
        else:
            self._study.save()
        future = pool.submit(job.prepared.run, cancel)
        self._running[future] = (job, time.monotonic())

    def _fits(self, job: _Job) -> bool:
        """Returns whether the job has its slots now.

        One that is too wide for the cluster runs alone, and then waits or fails as any job does.
        """
        taken = sum(running.prepared.slots for running, _ in self._running.values())
        if not taken:
            return True
        slots = self._slots()
        return slots is None or taken + job.prepared.slots <= slots

    def _next_job(self, stage: str) -> _Job | None:
        """Returns the stage's next trial, prepared, or None if the stage may not start one now.

        A trial that cannot be prepared is recorded as ended, and the next one is tried.
        """
        while self._next[stage] is None and not self._has_too_many_failures():
            entry = self._next_train_entry() if stage == "train" else self._next_search_entry()
            if entry is None:
                break
            trial = self._study.fixed_trial(entry) if stage == "train" else entry
            try:
                self._next[stage] = _Job(stage, self._trials.prepare(trial, stage), entry)
            except SettingError:
                raise
            except Exception as error:
                self._record_error(entry, error, seconds=None)
                self._rank_if_due()
        return self._next[stage]

    def _next_train_entry(self) -> TrialRow | None:
        if len(self._rows("train", "running")) >= self._train.max_parallel_trial_count:
            return None
        waiting = self._rows("train", "waiting")
        return waiting[0] if waiting else None

    def _next_search_entry(self) -> Any:
        limit = self._search.max_trial_count
        if len(self._rows("search", "rejected")) >= _MAX_REJECTIONS_PER_TRIAL * limit:
            self._exhausted = True
        running = len(self._rows("search", "running"))
        if (
            self._exhausted
            or running >= self._search.max_parallel_trial_count
            or running + len(self._rows("search", *FINISHED)) >= limit
        ):
            return None
        trial = self._study.ask()
        self._exhausted = trial is None
        return trial

    def _rank_if_due(self) -> bool:
        """Queues train trials for the best search trials, and returns whether it queued any."""
        finished = len(self._rows("search", *FINISHED))
        if not self._is_ranking_due(finished):
            return False
        already_promoted = {row.trial for row in self._rows("train")}
        best = self._study.ranked("search")[: self._train.max_parallel_trial_count]
        promoted = [row for row in best if row.trial not in already_promoted]
        if promoted or finished != self._study.finished_at_last_ranking:
            self._study.promote(promoted, finished)
        return bool(promoted)

    def _is_ranking_due(self, finished: int) -> bool:
        """A ranking is due after every `frequency` search trials, and after the last one."""
        has_no_more = self._exhausted or finished >= self._search.max_trial_count
        if has_no_more and not self._rows("search", "running"):
            return True
        frequency = self._train.frequency
        if not frequency:
            return False
        return finished // frequency > self._study.finished_at_last_ranking // frequency

    def _finish(self, future: Future[float]) -> None:
        job, began = self._running.pop(future)
        seconds = round(time.monotonic() - began, 1)
        try:
            value = future.result()
        except EndsSearch:
            raise
        except Exception as error:
            self._record_error(job.entry, error, seconds)
        else:
            self._record(job.entry, "complete", value=value, seconds=seconds, message="")

    def _record_error(self, entry: Any, error: Exception, seconds: float | None) -> None:
        """Ends only this trial. If the error ended the search, every resumption would meet it."""
        # This raises if Spark has stopped. The trial is then not to blame, and will run again.
        self._slots()
        state = {Rejected: "rejected", Pruned: "pruned"}.get(type(error), "failed")
        if isinstance(error, SparkdlError | Rejected | Pruned):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {error}"
        self._record(entry, state, value=None, seconds=seconds, message=message)

    def _record(
        self, entry: Any, state: str, value: float | None, seconds: float | None, message: str
    ) -> None:
        if isinstance(entry, TrialRow):
            row = replace(entry, state=state, value=value, seconds=seconds, message=message)
            self._study.save_train_trial(row)
        else:
            self._study.tell(entry, state, value=value, seconds=seconds, message=message)
