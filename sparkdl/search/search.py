"""Search: checks what it is asked, runs the trials, and writes the results."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from sparkdl.config import Config
from sparkdl.config.settings import above_zero, choice, positive, text, whole
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.search.folder import SearchFolder
from sparkdl.search.limits import Limits
from sparkdl.search.plots import plot_trials, png_bytes
from sparkdl.search.results import Leaderboard, as_table
from sparkdl.search.scheduling import EndsSearch, Scheduler
from sparkdl.search.solvers import SolverSubject
from sparkdl.search.space import Space
from sparkdl.search.specs import SearchTrialSpec, TrainTrialSpec, checked, require_packages
from sparkdl.search.study import Study, TrialRow
from sparkdl.search.subject import SearchRequest, Subject
from sparkdl.spark.capacity import wait_for_slots
from sparkdl.spark.connect import storage_of
from sparkdl.spark.session import context_of, session_of
from sparkdl.spark.tables import table_frame
from sparkdl.storage.paths import display

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl.ml.params import Training


class Search:
    """Short search trials over a space, and full train trials for the best of them.

        search = Search(spark, estimator, "out", data=df,
                        space={"learningRate": {"log": [1e-4, 1e-1]}},
                        search=SearchTrialSpec(24, 4), train=TrainTrialSpec(2, 8))
        search.run().bestModel.transform(df)

    `conf` is an estimator of sparkdl.ml, which is fitted on `data`, or a Caffe solver's Config.
    `build` takes an Optuna trial. It returns a dict of Params for an estimator, and for a solver
    the net, as a prototxt's text or a NetParameter.
    """

    def __init__(
        self,
        sc: object,
        conf: "Config | Training",
        output: str | os.PathLike[str],
        *,
        search: SearchTrialSpec,
        train: TrainTrialSpec | None = None,
        data: "DataFrame | None" = None,
        space: Mapping[str, Any] | None = None,
        build: Callable[[Any], object] | None = None,
        metric: str | None = None,
        goal: str | None = None,
        algorithm: str = "tpe",
        pruner: str = "none",
        max_parameters: int | None = None,
        max_latency_ms: float | None = None,
        seed: int = 0,
    ) -> None:
        require_packages()
        session = session_of(sc)
        algorithm = checked("algorithm", choice("tpe", "random", "grid"), algorithm)
        pruner = checked("pruner", choice("none", "median"), pruner)
        seed = checked("seed", whole, seed)
        request = SearchRequest(
            session=session,
            folder=SearchFolder(storage_of(session), checked("output", text, output)),
            search=search,
            train=train or TrainTrialSpec(),
            space=Space({} if space is None else space),
            build=build,
            metric=checked("metric", text, metric, optional=True),
            goal=checked("goal", choice("maximize", "minimize"), goal, optional=True),
            prunes=pruner != "none",
            limits=Limits(
                parameters=checked("max_parameters", positive, max_parameters, optional=True),
                latency_ms=checked("max_latency_ms", above_zero, max_latency_ms, optional=True),
            ),
        )
        _check_kinds(request)
        _check_space(request, algorithm)
        grid = request.space.grid(seed) if algorithm == "grid" else None
        self._request = request
        self._folder = request.folder
        self._subject = _subject_of(request, conf, data)
        self._metric = self._subject.metric
        #: The fitted model that was loaded last, with the number of its trial.
        self._loaded: tuple[int, Any] | None = None

        # The keys are stored with the study, and appear in the error that refuses another search.
        identity = {
            "metric": self._metric,
            "goal": self._subject.goal,
            "algorithm": algorithm,
            "space": {key: asdict(each) for key, each in request.space.dimensions.items()},
            "set of settings": request.settings,
            **self._subject.identity,
            "seed": seed if grid else None,
        }
        self._open_study = partial(
            Study,
            storage=self._folder.storage,
            path=self._folder.study,
            identity=identity,
            pruner=pruner,
            seed=seed,
            grid=grid,
            version=self._subject.version,
        )
        with ExitStack() as on_failure:
            on_failure.callback(self._subject.close)
            self._study = self._open_study()
            on_failure.pop_all()

    def run(self) -> "Search":
        """Runs what is left to run, and writes the results."""
        request = self._request
        self._study = self._open_study()
        self._wait_for_slots()
        board = Leaderboard(self._study, self._metric, request.search.max_trial_count)
        board.begin(request.task_slots())

        def on_change() -> None:
            board.update()
            self._write_table()
            self._delete_spent_checkpoints()

        scheduler = Scheduler(
            study=self._study,
            trials=self._subject.trials,
            search=request.search,
            train=request.train,
            slots=request.task_slots,
            on_change=on_change,
        )
        try:
            scheduler.run()
        except KeyboardInterrupt:
            log.info("The finished trials are kept. Run the search again to go on.")
            raise
        except EndsSearch:
            # The remedy is another metric or DataFrame, which the journal would refuse.
            if not self._study.ranked("search"):
                self._folder.forget_search()
            raise
        finally:
            # Opening the study again queues the interrupted trials, so none is shown as running.
            self._study = self._open_study()
            self._write_results()
        # No trial is left to run. After an error the data is kept, for another call of run.
        self._subject.close()
        if self.best is None:
            messages = [row.message for row in self._study.rows() if row.message]
            cause = messages[-1] if messages else ""
            raise SparkdlError(
                f"no trial was trained in full. See {display(self._folder.table)}. "
                f"The last: {cause}"
            )
        return self

    @property
    def best(self) -> dict[str, Any] | None:
        """The best train trial, as its row of `trials`."""
        ranked = self._study.ranked("train")
        if not ranked:
            return None
        parameters = dict(ranked[0].parameters)
        for key, dimension in self._request.space.dimensions.items():
            parameters[key] = dimension.value_of(parameters[key])
        ranked[0] = replace(ranked[0], parameters=parameters)
        header, cells = as_table(ranked, self._metric)
        return dict(zip(header, cells[0], strict=True))

    @property
    def bestModel(self) -> Any:
        """The model that an estimator's best train trial has fitted."""
        ranked = self._study.ranked("train")
        if not ranked:
            raise SparkdlError("no trial has been trained in full yet. Run the search first.")
        number = ranked[0].trial
        if self._loaded is None or self._loaded[0] != number:
            self._loaded = (number, self._subject.load_model(number))
        return self._loaded[1]

    def trials(self) -> "DataFrame":
        """Returns the rows of trials.csv."""
        header, cells = as_table(self._study.rows(), self._metric)
        return table_frame(self._request.session, header, cells)

    def plot(self) -> Any:
        """Returns a matplotlib Figure of the metric by trial, and against each parameter."""
        return plot_trials(self._study.rows(), self._metric, self._study.maximizes)

    def _wait_for_slots(self) -> None:
        """Fails now, and not after the search trials, if the train trials will lack slots."""
        conf = self._subject.conf
        most = max(self._request.cluster_sizes(conf))
        least = min(most, conf.minClusterSize or most)
        wait_for_slots(self._request.cluster, least, least, conf.timeout, False, lambda: False)

    def _write_table(self) -> None:
        header, cells = as_table(self._study.rows(), self._metric)
        self._folder.write_table(header, cells)

    def _delete_spent_checkpoints(self) -> None:
        """Until the journal has a train trial as complete, a resumed search needs them."""
        for row in self._study.ranked("train"):
            self._folder.storage.delete(self._folder.checkpoints(row.trial))

    def _write_results(self) -> None:
        folder = self._folder
        folder.clear_leftovers()
        self._delete_spent_checkpoints()
        if folder.storage.exists(folder.study):
            self._write_table()
        if self._study.ranked("search"):
            folder.write_plot(png_bytes(self.plot()))
        if ranked := self._study.ranked("train"):
            self._write_best(ranked[0])

    def _write_best(self, row: TrialRow) -> None:
        self._subject.write_best(self._study.fixed_trial(row))
        score = f"{self._metric} {row.value:.4g}"
        place = display(self._folder.best)
        log.info("The best is trial %d, with %s. It is in %s.", row.trial, score, place)


def _subject_of(request: SearchRequest, conf: object, data: object) -> Subject:
    if not isinstance(conf, Config):
        # Imported here, since a solver's search has no need of Spark ML.
        from sparkdl.search.estimators import EstimatorSubject

        return EstimatorSubject(request, conf, data)
    if data is not None:
        raise SettingError("data is for an estimator. A solver reads its net's sources. Remove it.")
    context_of(request.session, "a search over a solver")
    return SolverSubject(request, conf)


def _check_kinds(request: SearchRequest) -> None:
    kinds = ((request.search, SearchTrialSpec), (request.train, TrainTrialSpec))
    if not all(isinstance(given, kind) for given, kind in kinds):
        raise SettingError(
            "Search takes a SearchTrialSpec as search, and a TrainTrialSpec as train."
        )
    if not (request.build is None or callable(request.build)):
        raise SettingError(
            "build must be a function that takes a trial, and returns a net or a dict of Params."
        )


def _check_space(request: SearchRequest, algorithm: str) -> None:
    space = request.space
    if not (space.dimensions or request.build):
        raise SettingError("there is nothing to search. Give a space.")
    if request.build and algorithm == "grid":
        raise SettingError(
            "a grid cannot know what build will ask for. Use the algorithm tpe or random."
        )
    for stage, fixed in request.settings.items():
        if both := set(fixed).intersection(space.dimensions):
            raise SettingError(
                f'"{min(both)}" is both in the space and in the {stage} settings. Keep one.'
            )
        try:
            json.dumps(fixed)
        except TypeError:
            raise SettingError(
                f"the {stage} settings must be numbers, texts, lists and dicts."
            ) from None
