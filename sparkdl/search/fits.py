"""A trial as an ordinary fit of an estimator."""

import posixpath
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sparkdl import user_code
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import hushed
from sparkdl.ml.params import Training
from sparkdl.ml.task_model import HasTask
from sparkdl.report.mlflow_run import child_run_named
from sparkdl.search.estimator_params import EstimatorCandidate
from sparkdl.search.scheduling import Cancelled, EndsSearch, PreparedTrial, Pruned
from sparkdl.search.scores import (
    ask_for_metric,
    epoch_score,
    final_score,
    require_comparable,
    require_prunable,
)
from sparkdl.search.subject import SearchRequest, trial_config
from sparkdl.spark.cancelling import jobs_cancelled_by
from sparkdl.spark.shared_rows import SharedRows
from sparkdl.storage.paths import display


@dataclass(frozen=True)
class FitTrials:
    """Makes each trial's estimator, and fits it on the rows that all trials share."""

    request: SearchRequest
    base: EstimatorCandidate
    rows: SharedRows
    metric: str
    #: The names of the `loss` methods of the Tasks that `build` has given.
    _task_losses: set[str] = field(default_factory=set)

    def prepare(self, trial: Any, stage: str) -> PreparedTrial:
        request = self.request
        built = self._built(trial)
        candidate = self.base.changed(built)
        candidate.update({**request.settings[stage], **request.space.draw(trial, candidate)})
        estimator = candidate.estimator
        require_comparable(estimator, self.metric, built, "build")
        if self.metric == "loss" and isinstance(estimator, HasTask) and built.get("task"):
            self._require_same_loss(built["task"])
        epochs_vary = "epochs" in built or "epochs" in request.space.dimensions
        if request.prunes and stage == "search" and trial.number == 0 and not epochs_vary:
            require_prunable([estimator])
        ask_for_metric(estimator, self.metric)
        conf = trial_config(request.session, estimator._config_settings())
        least = min(conf.minClusterSize or conf.clusterSize, conf.clusterSize)
        estimator.setParams(clusterSize=conf.clusterSize, minClusterSize=least)
        estimator._cores = max(1, int(request.cores_of_a_task(conf) * conf.clusterSize))
        self._give_own_paths(estimator, stage, trial.number)
        return PreparedTrial(conf.clusterSize, partial(self._run, estimator, trial, stage))

    def _built(self, trial: Any) -> Mapping[str, Any]:
        """Returns the Params that the user's `build` gives this trial."""
        request = self.request
        if not request.build:
            return {}
        # A module then starts from the same weights in both stages, and when the search resumes.
        with seeded(trial.number), user_code.running("build"):
            built = request.build(trial)
        if not (isinstance(built, Mapping) and all(isinstance(key, str) for key in built)):
            raise SettingError(
                'for an estimator, build must return a dict of Params, as in {"model": module}, '
                f"not a {type(built).__name__}."
            )
        for key in built:
            if any(key in keys for keys in (request.space.dimensions, *request.settings.values())):
                raise SettingError(
                    f'build gives "{key}", which the space or the settings give too. Keep one.'
                )
        return built

    def _require_same_loss(self, task: Any) -> None:
        self._task_losses.add(type(task).loss.__qualname__)
        if len(self._task_losses) > 1:
            raise SettingError(
                f"build gives tasks whose losses cannot be compared: "
                f"{' and '.join(sorted(self._task_losses))}. Give another metric, or let the "
                "tasks inherit one loss."
            )

    def _give_own_paths(self, estimator: Training, stage: str, number: int) -> None:
        name = f"{stage}-{number}"
        if logs := estimator._get("logDir"):
            estimator.setParams(logDir=f"{logs}/{name}")
        if report := estimator._get("reportPath"):
            stem, ending = posixpath.splitext(report)
            estimator.setParams(reportPath=f"{stem}-{name}{ending}")
        if stage == "search":
            # An interrupted search trial starts again under a new number.
            estimator.setParams(checkpointDir=None)
        elif checkpoints := estimator._get("checkpointDir"):
            estimator.setParams(checkpointDir=f"{checkpoints}/{name}")
        else:
            estimator.setParams(checkpointDir=self.request.folder.checkpoints(number))

    def _run(self, estimator: Any, trial: Any, stage: str, cancel: threading.Event) -> float:
        session = self.request.session
        watcher = _EpochWatcher(
            metric=self.metric,
            trial=trial if stage == "search" and self.request.prunes else None,
            epochs=estimator._get("epochs"),
        )
        estimator.setParams(callbacks=[watcher, *estimator._get("callbacks")])
        try:
            with (
                hushed(),
                jobs_cancelled_by(cancel, session),
                child_run_named(f"{stage}-{trial.number}"),
            ):
                model = estimator.fit(self._frame())
        except Exception:
            if cancel.is_set():
                raise Cancelled from None
            raise
        if watcher.pruned_at:
            raise Pruned(f"it was behind the median after epoch {watcher.pruned_at}.")
        value = final_score(model.history, self.metric)
        if stage == "train":
            self._save(model, trial.number)
        return value

    def _save(self, model: Any, number: int) -> None:
        path = self.request.folder.stage(number)
        try:
            model.write().session(self.request.session).overwrite().save(path)
        except Exception as error:
            # A trial that is recorded as failed would never run again.
            raise EndsSearch(
                f"train trial {number} could not save its model in {display(path)} ({error}). "
                "Its checkpoints are kept. Remove the cause, and run the search again."
            ) from error

    def _frame(self) -> Any:
        try:
            return self.rows.frame()
        except SparkdlError as error:
            raise EndsSearch(str(error)) from None


@dataclass
class _EpochWatcher:
    """A fit's callback. It fails at the first validation that lacks the metric, and it prunes."""

    metric: str
    #: Optuna's trial, if it may be pruned.
    trial: Any
    epochs: float
    pruned_at: int | None = None

    def __call__(self, row: Mapping[str, Any]) -> bool:
        score = epoch_score(row, self.metric)
        if self.trial is not None and row["epoch"] < self.epochs:
            epoch = round(row["epoch"])
            self.trial.report(score, epoch)
            if self.trial.should_prune():
                self.pruned_at = epoch
        return self.pruned_at is not None
