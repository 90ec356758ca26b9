"""Shows a run as it goes: a bar on a terminal, and plain lines anywhere else."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from sparkdl.errors import format_count
from sparkdl.logs import is_hushed, log
from sparkdl.report.events import Note, Plan, Progress, Skipped, TrainerSummary, Validation
from sparkdl.report.history import History
from sparkdl.report.notebook import NotebookBar, in_notebook
from sparkdl.report.skips import SkipLog
from sparkdl.report.timing import advice, describe_split

#: Without a terminal, the longest that a run goes without printing a line.
_SILENCE_S = 30


class Reporter:
    """Keeps the history always, and prints from `begin` to the end of its `with` block."""

    def __init__(self) -> None:
        self.history, self.skips = History(), SkipLog()
        self._plan: Plan | None = None
        self._bar: Any = None
        self._began = self._printed = 0.0
        self._iteration, self.summary = 0, ""
        #: The time and the iteration of the first report since the trainers last started.
        self._first: tuple[float, int] | None = None

    def begin(self, plan: Plan, notes: Sequence[str] = ()) -> None:
        self._plan, self._iteration, self._first = plan, plan.first_iteration, None
        self.summary = describe_plan(plan)
        self._began = self._printed = time.monotonic()
        for line in (self.summary, *notes):
            log.info("%s", line)
        if 0 < plan.records < plan.batch_size * plan.iter_size * plan.virtual_world_size:
            log.warning(
                "there are fewer records than the global batch, so each batch repeats some."
            )
        self._bar = open_bar(plan.max_iteration, plan.first_iteration)

    def report(self, event: Progress | Validation | Note | Skipped | TrainerSummary) -> None:
        if isinstance(event, TrainerSummary):
            self.history._account(event)
            return
        if isinstance(event, Skipped):
            self.skips.add(event.records)
            return
        if isinstance(event, Note):
            log.info("%s", event.text)
            return
        if isinstance(event, Validation) or event.milestone:
            self.history._add(event)
        if self._plan is None:
            return
        self._iteration = event.iteration
        if isinstance(event, Validation):
            which = f" #{event.net}" if event.net else ""
            total = "" if event.loss is None else f", weighted loss {event.loss:.4g}"
            scores = format_scores(event.scores)
            log.info("Validation%s at iteration %d: %s%s", which, event.iteration, scores, total)
        else:
            self._show(event, self._plan)

    def rewind(self, iteration: int) -> None:
        """The trainers start again from there."""
        self.history._rewind(iteration)
        self._first = None

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._plan and error_type is None:
            done = format_count(self._iteration - self._plan.first_iteration, "iteration")
            log.info("Trained %s in %s.", done, format_duration(time.monotonic() - self._began))
            if trainers := self.history.trainers:
                log.info("%s", " ".join(filter(None, (describe_split(trainers), advice(trainers)))))
            self.skips.summarize()
        self._plan = self._bar = None

    def _show(self, event: Progress, plan: Plan) -> None:
        now = time.monotonic()
        since, start = self._first = self._first or (now, event.iteration)
        if event.iteration > start:
            each_s = (now - since) / (event.iteration - start)
        else:
            each_s = (
                plan.batch_size
                * plan.iter_size
                * plan.virtual_world_size
                / (event.images_per_s or 1)
            )
        left = format_duration(each_s * (plan.max_iteration - event.iteration))
        figures = f"loss {event.loss:.4g}, {event.images_per_s:,.0f} images/s, {left} left"
        if self._bar is not None:
            self._bar.n = event.iteration
            self._bar.set_description_str(figures)
        elif event.milestone or now - self._printed > _SILENCE_S:
            self._printed = now
            total = plan.max_iteration
            log.info("Iteration %d/%d: rate %.4g, %s", event.iteration, total, event.rate, figures)


class RecordCounter:
    """The progress of a job that passes once over some records."""

    def __init__(self, doing: str, total: int) -> None:
        self._doing, self._total, self.done = doing, total, 0
        self._bar, self._printed = open_bar(total), time.monotonic()

    def add(self, count: int) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._printed > 5:
            self._printed = time.monotonic()
            log.info(
                "%s: %s of %s.", self._doing, f"{self.done:,}", format_count(self._total, "record")
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def open_bar(total: int, initial: int = 0) -> Any:
    """None where there is nothing to draw it on."""
    if is_hushed() or not log.isEnabledFor(logging.INFO):
        return None
    if in_notebook():
        return NotebookBar(total, initial)
    if not (columns := _terminal_columns()):
        return None
    return tqdm(
        total=total,
        initial=initial,
        file=sys.stderr,
        ncols=min(columns, 120) - 1,
        nrows=24,
        leave=False,
        bar_format="{percentage:3.0f}% |{bar}| {n}/{total}  {desc}",
    )


def describe_plan(plan: Plan) -> str:
    trainers = max(plan.virtual_world_size, len(plan.devices))
    kinds = Counter("CPU trainer" if device == "cpu" else "GPU trainer" for device in plan.devices)
    devices = " and ".join(format_count(count, kind) for kind, count in kinds.items())
    global_batch = plan.batch_size * plan.iter_size * trainers
    passes = f" x iter_size {plan.iter_size}" if plan.iter_size > 1 else ""
    iterations = max(0, plan.max_iteration - plan.first_iteration)
    length = format_count(iterations, "iteration")
    if plan.first_iteration:
        length += f" from iteration {plan.first_iteration:,}"
    if plan.records:
        epochs = iterations * global_batch / plan.records
        length += f", {epochs:,.{1 if epochs > 1 else 3}f} epochs"
        length += f" of {format_count(plan.records, 'record')}"
    return (
        f"Training {plan.net_name}\n"
        f"  devices:      {devices}, {format_count(plan.threads, 'thread')} each\n"
        f"  global batch: {global_batch:,} ({plan.batch_size}{passes} on each trainer)\n"
        f"  length:       {length}"
    ) + f"\n  exchange:     {plan.sync}" * bool(plan.sync)


def format_scores(scores: Mapping[str, Sequence[float]]) -> str:
    return ", ".join(
        f"{name} {' '.join(f'{value:.4g}' for value in values[:10])}{' ...' * (len(values) > 10)}"
        for name, values in scores.items()
    )


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else str(tqdm.format_interval(seconds))


def _terminal_columns() -> int:
    """The width of the terminal that stderr reaches, or 0."""
    if os.environ.get("TERM") == "dumb":
        return 0
    try:
        if sys.stderr.isatty():
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
        # spark-submit reads Python's output through a pipe, and copies it to its own stdout.
        if "PYSPARK_GATEWAY_PORT" in os.environ and sys.stderr is sys.__stderr__:
            path = os.readlink(f"/proc/{os.getppid()}/fd/1")
            if path.startswith(("/dev/pts/", "/dev/tty")):
                with open(os.open(path, os.O_WRONLY | os.O_NOCTTY), "w") as terminal:
                    return os.get_terminal_size(terminal.fileno()).columns or 80
    except (OSError, ValueError):
        pass
    return 0
