"""Logs a fit to the active MLflow run. MLflow is used only if the user has imported it."""

import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from sparkdl.errors import Stopped
from sparkdl.logs import log, warn_once
from sparkdl.report.mlflow_values import (
    METRIC_PREFIXES,
    PARAM_PREFIX,
    MetricKeys,
    param_texts,
    row_metrics,
    score_metrics,
)
from sparkdl.report.waiting import skippable_wait

#: The longest that a fit which has ended waits for the tracking server.
_WAIT_S = 30
#: The runs that a fit of this process has taken. A slow server may not know of that yet.
_taken_runs: set[str] = set()
_child_name: contextvars.ContextVar[str] = contextvars.ContextVar("child_name")


@contextmanager
def child_run_named(name: str) -> Iterator[None]:
    """Inside it, a fit of this thread that gets a child run gives it this name."""
    token = _child_name.set(name)
    try:
        yield
    finally:
        _child_name.reset(token)


@contextmanager
def logged_to_mlflow(title: str, params: Mapping[str, object]) -> Iterator["MlflowRun | None"]:
    """Yields None if no run is active. `title` names the child run, if the fit gets one."""
    run = None
    try:
        run = _begin(_child_name.get(title), params)
    except Exception as error:
        log.warning("this fit is not logged to MLflow (%s). Training goes on.", _cause(error))
    status = "FAILED"
    try:
        yield run
        status = "FINISHED"
    except (Stopped, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        if run:
            run.close(status)


def _begin(title: str, params: Mapping[str, object]) -> "MlflowRun | None":
    fluent = sys.modules.get("mlflow.tracking.fluent")
    if fluent is None:
        return None
    own = fluent.active_run()
    active = own or _run_of_another_thread(fluent)
    if active is None:
        return None
    texts = param_texts(params)
    # A validator's trials leave the run itself to its last fit, whose model the user gets.
    as_child = own is None or active.info.run_id in _taken_runs
    if not as_child:
        _taken_runs.add(active.info.run_id)
    return MlflowRun(active.info.run_id, as_child, title, texts)


def _run_of_another_thread(fluent: Any) -> Any:
    """A run is active in one thread only, and Spark's validators fit in threads of their own."""
    if threading.current_thread() is threading.main_thread():
        return None
    # MLflow has no public way to ask this.
    stacks = fluent._active_run_stack.get_all_thread_values()
    runs = [run for thread in threading.enumerate() for run in stacks.get(thread.ident, [])[-1:]]
    if len({run.info.run_id for run in runs}) > 1:
        warn_once(
            "a fit is not logged to MLflow, because its thread has no active run and several "
            "other threads have one. Start a run in the fit's thread, or keep one run active."
        )
        return None
    return runs[0] if runs else None


class MlflowRun:
    """A thread of its own makes every request, so no method fails or waits with the server."""

    def __init__(self, active_id: str, as_child: bool, title: str, params: dict[str, str]) -> None:
        self._mlflow: Any = sys.modules["mlflow"]
        self._client = self._mlflow.MlflowClient()
        self._active_id = active_id
        self._as_child = as_child
        self._title = title
        self._params = params
        #: The run that the fit logs to, once the server has answered.
        self._run_id: str | None = None
        self._keys = MetricKeys()
        self._last_steps: dict[str, int] = {}
        self._unsent: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[tuple[str, Callable[[], None]] | None] = SimpleQueue()
        self._failed: set[str] = set()
        self._done = threading.Event()
        self._requests.put(("Params", self._send_params))
        # MLflow keeps the workspace in a context variable. A daemon does not delay Python's exit.
        context = contextvars.copy_context()
        threading.Thread(
            target=context.run, args=(self._make_requests,), name="sparkdl-mlflow", daemon=True
        ).start()

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Log what is new in a row of the history."""
        self._add_metrics(row_metrics(row), row["iteration"])

    def add_values(self, values: Mapping[str, float], step: int) -> None:
        """Log what a launched script has reported."""
        self._add_metrics({("train", name): value for name, value in values.items()}, step)

    def add_best(self, row: Mapping[str, Any]) -> None:
        """MLflow compares runs by their last values, which need not be the kept model's."""
        self._add_metrics(score_metrics(row, "best"), row["iteration"])

    def add_report(self, page: bytes) -> None:
        def send() -> None:
            self._client.log_text(self._run(), page.decode(), "sparkdl/report.html")

        self._requests.put(("report", send))

    def close(self, status: str) -> None:
        """Wait a limited time for what is unsent. The user's own run stays active."""
        self._requests.put(("status", lambda: self._end_child(status)))
        self._requests.put(None)
        with skippable_wait("MLflow's tracking server"):
            self._done.wait(_WAIT_S)
        if not self._done.is_set():
            log.warning(
                "MLflow has not taken all of this fit's records yet. They are sent in the "
                "background for as long as Python runs. Check the tracking server."
            )

    def _add_metrics(self, metrics: Mapping[tuple[str, str], float], step: int) -> None:
        milliseconds = int(time.time() * 1000)
        for (group, name), value in metrics.items():
            key = self._keys.key_of(group, name)
            # MLflow cannot delete a point, so the steps that a restart repeats are left out.
            if step > self._last_steps.get(key, -1):
                self._last_steps[key] = step
                self._unsent.put(self._mlflow.entities.Metric(key, value, milliseconds, step))
        self._requests.put(("metrics", self._send_metrics))

    def _make_requests(self) -> None:
        for what, send in iter(self._requests.get, None):
            try:
                send()
            except Exception as error:
                if what not in self._failed:
                    log.warning(
                        "MLflow did not take this fit's %s (%s). The model is not affected. "
                        "Check the tracking server.",
                        what,
                        _cause(error),
                    )
                self._failed.add(what)
        self._done.set()

    def _send_params(self) -> None:
        params = [self._mlflow.entities.Param(key, text) for key, text in self._params.items()]
        self._client.log_batch(self._run(), params=params, synchronous=True)

    def _send_metrics(self) -> None:
        """All that have gathered go in one batch, so that a slow server can catch up."""
        metrics = [self._unsent.get() for _ in range(self._unsent.qsize())]
        if metrics:
            self._client.log_batch(self._run(), metrics=metrics, synchronous=True)

    def _end_child(self, status: str) -> None:
        if self._run_id not in (None, self._active_id):
            self._client.set_terminated(self._run_id, status)

    def _run(self) -> str:
        """Returns the id of the active run, or of a new child if that one is another fit's."""
        if self._run_id is None:
            active = self._client.get_run(self._active_id)
            if self._as_child or _holds_a_fit(active):
                tags = {"mlflow.parentRunId": self._active_id, "mlflow.user": active.info.user_id}
                child = self._client.create_run(
                    active.info.experiment_id, tags=tags, run_name=self._title
                )
                self._run_id = child.info.run_id
            else:
                self._run_id = self._active_id
        return self._run_id


def _holds_a_fit(run: Any) -> bool:
    """The fit may be that of an earlier process, or of another library."""
    has_params = any(key.startswith(PARAM_PREFIX) for key in run.data.params)
    return has_params or any(key.startswith(METRIC_PREFIXES) for key in run.data.metrics)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
