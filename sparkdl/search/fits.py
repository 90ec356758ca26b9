"""A trial as an ordinary fit of an estimator."""

import posixpath
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparkdl import user_code
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import hushed
from sparkdl.ml.params import Training
from sparkdl.search.estimator_params import EstimatorCandidate
from sparkdl.search.scheduling import Cancelled, EndsSearch, PreparedTrial, Pruned
from sparkdl.search.scores import ask_for_metric, epoch_score, final_score
from sparkdl.search.subject import SearchRequest, trial_config
from sparkdl.spark.cancelling import jobs_cancelled_by
from sparkdl.spark.shared_rows import SharedRows


@dataclass(frozen=True)
class FitTrials:
    """Makes each trial's estimator, and fits it on the rows that all trials share."""

    request: SearchRequest
    base: EstimatorCandidate
    rows: SharedRows
    metric: str

    def prepare(self, trial: Any, stage: str) -> PreparedTrial:
        request = self.request
        candidate = self.base.changed(self._built(trial))
        candidate.update({**request.settings[stage], **request.space.draw(trial, candidate)})
        estimator = candidate.estimator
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
        folder = self.request.folder
        watcher = _EpochWatcher(
            metric=self.metric,
            trial=trial if stage == "search" and self.request.prunes else None,
            epochs=estimator._get("epochs"),
        )
        estimator.setParams(callbacks=[watcher, *estimator._get("callbacks")])
        try:
            with hushed(), jobs_cancelled_by(cancel, session.sparkContext):
                model = estimator.fit(self._frame())
        except Exception:
            if cancel.is_set():
                raise Cancelled from None
            raise
        if watcher.pruned_at:
            raise Pruned(f"it was behind the median after epoch {watcher.pruned_at}.")
        value = final_score(model.history, self.metric)
        if stage == "train":
            model.write().session(session).overwrite().save(folder.stage(trial.number))
            folder.storage.delete(folder.checkpoints(trial.number))
        return value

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
