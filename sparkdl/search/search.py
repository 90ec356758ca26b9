"""Search: checks what it is asked, runs the trials, and writes the results."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from sparkdl.config import Config, given_settings
from sparkdl.config.settings import above_zero, choice, positive, text, whole
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.launch.cores import usable_cores
from sparkdl.logs import log
from sparkdl.models.caffe.protection import add_starting_point, paths_read
from sparkdl.search.candidates import OWN_SETTINGS, Candidate, serialize_definitions
from sparkdl.search.folder import SearchFolder
from sparkdl.search.limits import Limits
from sparkdl.search.plots import plot_trials, png_bytes
from sparkdl.search.results import Leaderboard, as_table
from sparkdl.search.scheduling import Scheduler
from sparkdl.search.space import Space
from sparkdl.search.specs import SearchTrialSpec, TrainTrialSpec, checked, require_packages
from sparkdl.search.study import Study, TrialRow
from sparkdl.search.trials import SparkTrials
from sparkdl.spark.capacity import wait_for_slots
from sparkdl.spark.failures import explained
from sparkdl.spark.session import session_of, task_slots
from sparkdl.spark.storage import HadoopStorage
from sparkdl.spark.tables import table_frame
from sparkdl.storage.paths import display

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_Settings = Mapping[str, Mapping[str, Any]]


class Search:
    """Short search trials over a space, and full train trials for the best of them.

        search = Search(sc, conf, "out", space={"solver.base_lr": {"log": [1e-4, 1e-1]}},
                        search=SearchTrialSpec(24, 4), train=TrainTrialSpec(2, 8))
        search.run()

    `build` takes an Optuna trial, and returns the net as a prototxt's text or a NetParameter.
    """

    def __init__(
        self,
        sc: object,
        conf: Config,
        output: str | os.PathLike[str],
        *,
        search: SearchTrialSpec,
        train: TrainTrialSpec | None = None,
        space: Mapping[str, Any] | None = None,
        build: Callable[[Any], object] | None = None,
        metric: str = "accuracy",
        goal: str = "maximize",
        algorithm: str = "tpe",
        pruner: str = "none",
        max_parameters: int | None = None,
        max_latency_ms: float | None = None,
        seed: int = 0,
    ) -> None:
        require_packages()
        self._session = session_of(sc)
        self._search = search
        self._train = train or TrainTrialSpec()
        _check_arguments(conf, search, self._train, build)
        self._folder = SearchFolder(HadoopStorage(self._session), checked("output", text, output))
        self._metric = checked("metric", text, metric)
        goal = checked("goal", choice("maximize", "minimize"), goal)
        algorithm = checked("algorithm", choice("tpe", "random", "grid"), algorithm)
        pruner = checked("pruner", choice("none", "median"), pruner)
        seed = checked("seed", whole, seed)
        limits = Limits(
            parameters=checked("max_parameters", positive, max_parameters, optional=True),
            latency_ms=checked("max_latency_ms", above_zero, max_latency_ms, optional=True),
        )
        search_space = Space({} if space is None else space)
        settings = {"search": search.settings, "train": self._train.settings}
        _check_space(search_space, settings, build, algorithm)
        grid = search_space.grid(seed) if algorithm == "grid" else None

        base = Candidate.of(conf, with_net=not build)
        # By default a job takes all executors, which would leave none for other trials.
        base.conf = Config(self._session, [], **{"clusterSize": 1, **given_settings(conf)})
        self._trials = SparkTrials(
            session=self._session,
            base=base,
            folder=self._folder,
            space=search_space,
            build=build,
            settings=settings,
            metric=self._metric,
            prunes=pruner != "none",
            limits=limits,
            cores=self._cores_of_a_task(base),
        )
        self._trials.check_stages()
        read = paths_read(conf, with_nets=not build)
        add_starting_point(read, conf)
        self._folder.check(read)

        definitions = serialize_definitions(conf, with_net=not build)
        # The keys are stored with the study, and appear in the error that refuses another search.
        identity = {
            "metric": self._metric,
            "goal": goal,
            "algorithm": algorithm,
            "space": {key: asdict(each) for key, each in search_space.dimensions.items()},
            "set of settings": settings,
            "solver or net": hashlib.sha256(definitions).hexdigest(),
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
        )
        self._study = self._open_study()

    def run(self) -> "Search":
        """Runs what is left to run, and writes the results."""
        self._study = self._open_study()
        self._wait_for_slots()
        board = Leaderboard(self._study, self._metric, self._search.max_trial_count)
        board.begin(self._task_slots())

        def on_change() -> None:
            board.update()
            self._write_table()

        scheduler = Scheduler(
            study=self._study,
            trials=self._trials,
            search=self._search,
            train=self._train,
            slots=self._task_slots,
            on_change=on_change,
        )
        try:
            scheduler.run()
        except KeyboardInterrupt:
            log.info("The finished trials are kept. Run the search again to go on.")
            raise
        finally:
            # Opening the study again queues the interrupted trials, so none is shown as running.
            self._study = self._open_study()
            self._write_results()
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
        header, cells = as_table(self._study.ranked("train"), self._metric)
        return dict(zip(header, cells[0], strict=True)) if cells else None

    def trials(self) -> "DataFrame":
        """Returns the rows of trials.csv."""
        header, cells = as_table(self._study.rows(), self._metric)
        return table_frame(self._session, header, cells)

    def plot(self) -> Any:
        """Returns a matplotlib Figure of the metric by trial, and against each parameter."""
        return plot_trials(self._study.rows(), self._metric, self._study.maximizes)

    def _cluster_sizes(self, base: Candidate) -> list[int]:
        """Returns the number of tasks of a search trial, and that of a train trial."""
        sizes = (
            each.settings.get("clusterSize", base.conf.clusterSize)
            for each in (self._search, self._train)
        )
        return [checked("clusterSize", positive, each) for each in sizes]

    def _cores_of_a_task(self, base: Candidate) -> float:
        """Shares this machine's cores among the tasks that may run at once, for local mode."""
        searching, training = self._cluster_sizes(base)
        busy = searching * self._search.max_parallel_trial_count
        if self._train.frequency:
            busy += training * self._train.max_parallel_trial_count
        return usable_cores() / max(1, min(busy, self._task_slots()))

    def _wait_for_slots(self) -> None:
        """Fails now, and not after the search trials, if the train trials will lack slots."""
        base = self._trials.base
        context = self._session.sparkContext
        most = max(self._cluster_sizes(base))
        least = min(most, base.conf.minClusterSize or most)
        wait_for_slots(context, least, least, base.conf.timeout, False, lambda: False)

    def _task_slots(self) -> int:
        context: Any = self._session.sparkContext
        with suppress(SparkdlError, OSError), explained("count its task slots"):
            if context._jsc is not None and not context._jsc.sc().isStopped():
                return task_slots(context)
        raise SparkdlError("Spark has stopped. Run the search again to go on.")

    def _write_table(self) -> None:
        header, cells = as_table(self._study.rows(), self._metric)
        self._folder.write_table(header, cells)

    def _write_results(self) -> None:
        folder = self._folder
        folder.clear_leftovers()
        if folder.storage.exists(folder.study):
            self._write_table()
        if self._study.ranked("search"):
            folder.write_plot(png_bytes(self.plot()))
        if ranked := self._study.ranked("train"):
            self._write_best(ranked[0])

    def _write_best(self, row: TrialRow) -> None:
        candidate = self._trials.candidate(self._study.fixed_trial(row), "train")
        self._folder.write_best(row.trial, candidate)
        score = f"{self._metric} {row.value:.4g}"
        place = display(self._folder.best)
        log.info("The best is trial %d, with %s. It is in %s.", row.trial, score, place)


def _check_arguments(conf: Config, search: object, train: object, build: object) -> None:
    kinds = ((conf, Config), (search, SearchTrialSpec), (train, TrainTrialSpec))
    if not all(isinstance(given, kind) for given, kind in kinds):
        raise SettingError(
            "Search takes a Config, and a SearchTrialSpec and a TrainTrialSpec as search and train."
        )
    if not (build is None or callable(build)):
        raise SettingError("build must be a function that takes a trial, and returns a net.")
    for name in OWN_SETTINGS:
        if getattr(conf, name):
            raise SettingError(f"a search has no use for {name}. Remove it.")


def _check_space(space: Space, settings: _Settings, build: object, algorithm: str) -> None:
    if not (space.dimensions or build):
        raise SettingError("there is nothing to search. Give a space.")
    if build and algorithm == "grid":
        raise SettingError(
            "a grid cannot know what build will ask for. Use the algorithm tpe or random."
        )
    for stage, fixed in settings.items():
        if both := set(fixed).intersection(space.dimensions):
            raise SettingError(
                f'"{min(both)}" is both in the space and in the {stage} settings. Keep one.'
            )
        try:
            json.dumps(fixed)
        except TypeError:
            raise SettingError(f"the {stage} settings must be numbers, texts and lists.") from None
