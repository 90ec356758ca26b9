"""An estimator of sparkdl.ml and its DataFrame as the subject of a search."""

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from sparkdl.errors import SettingError, located
from sparkdl.ml.columns import require_fittable
from sparkdl.ml.params import Training
from sparkdl.ml.persistence import Persistent
from sparkdl.search.estimator_params import EstimatorCandidate
from sparkdl.search.fits import FitTrials
from sparkdl.search.scores import ask_for_metric, choose_goal, require_comparable, require_prunable
from sparkdl.search.subject import SearchRequest, Subject, trial_config
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.fields import require_column
from sparkdl.spark.shared_rows import SharedRows
from sparkdl.storage.stages import SavedStage

#: The Params that name columns which a fit reads.
_COLUMN_PARAMS = (
    "inputCols",
    "inputCol",
    "pairCol",
    "labelCol",
    "weightCol",
    "validationIndicatorCol",
)


class EstimatorSubject(Subject):
    """Making one evaluates the DataFrame, after all the checks that need no rows."""

    version = 2

    def __init__(self, request: SearchRequest, estimator: object, data: Any) -> None:
        if not (isinstance(estimator, Training) and isinstance(estimator, Persistent)):
            raise SettingError(
                "Search takes a Config or an estimator of sparkdl.ml, not a "
                f"{type(estimator).__name__}."
            )
        self._request = request
        base = EstimatorCandidate(estimator).copy()
        self.metric = request.metric or estimator._get("monitor") or "loss"
        self.conf = trial_config(request.session, estimator._config_settings())
        split = estimator._get("validationIndicatorCol")
        self._check_arguments(data, split)
        request.space.check(base)
        require_comparable(estimator, self.metric, request.space.dimensions, "the space")
        examples = list(self._checked_examples(base, data))
        self.goal = choose_goal(self.metric, request.goal, examples)
        request.folder.check(estimator._paths_read())

        self._rows = SharedRows(data)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            # This refuses a column that is not boolean, or that leaves one side with no rows.
            evaluate_once(self._rows.frame(), {split: split}, split, seed=0).close()
            self.identity = {**base.identity(), "DataFrame": self._rows.digest}
            on_failure.pop_all()
        self.trials = FitTrials(request, base, self._rows, self.metric)

    def write_best(self, trial: Any) -> None:
        saved = self._saved(trial.number)
        names = [path.removeprefix(f"{saved.folder}/") for path in saved.paths()]
        self._request.folder.write_best((name, saved.read(name)) for name in names)

    def load_model(self, number: int) -> Any:
        saved = self._saved(number)
        kind = pkgutil.resolve_name(saved.metadata["class"])
        return kind.read().session(self._request.session).load(saved.folder)

    def close(self) -> None:
        self._rows.close()

    def _saved(self, number: int) -> SavedStage:
        folder = self._request.folder
        return SavedStage.open(folder.storage, folder.stage(number))

    def _check_arguments(self, data: Any, split: str | None) -> None:
        request = self._request
        if data is None:
            raise SettingError("the search of an estimator needs a DataFrame. Give it as data.")
        with located("data"):
            require_fittable(data)
        if not split:
            raise SettingError(
                "a search ranks its trials by their validation score. Set the estimator's "
                "validationIndicatorCol."
            )
        if request.limits.parameters or request.limits.latency_ms:
            name = "max_parameters" if request.limits.parameters else "max_latency_ms"
            raise SettingError(
                f"{name} is only for a Caffe solver, since an estimator makes its model during "
                "the fit. Remove it, and leave the larger models out of the space."
            )

    def _checked_examples(self, base: EstimatorCandidate, data: Any) -> Iterator[Training]:
        """Yields each stage's estimator at the space's examples, once it has been checked."""
        request = self._request
        for stage, fixed in request.settings.items():
            with located(f"{stage} trials"):
                points = request.space.examples()
                examples = [base.changed(fixed).changed(drawn).estimator for drawn in points]
                for estimator in examples:
                    estimator._training_options()
                    _check_columns(estimator, data)
                    ask_for_metric(estimator, self.metric)
                # With build, which may give the epochs, the first trial is checked instead.
                if stage == "search" and request.prunes and not request.build:
                    require_prunable(examples)
            yield from examples


def _check_columns(estimator: Training, data: Any) -> None:
    for name in filter(estimator.hasParam, _COLUMN_PARAMS):
        given = estimator._get(name) if estimator.isSet(name) else None
        columns = [given] if isinstance(given, str) else given or []
        with located(name):
            for column in filter(None, columns):
                require_column(data.schema, column)
