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
from sparkdl.engine.devices import usable_cores
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.models.caffe.protection import add_starting_point, paths_read
from sparkdl.search.candidates import OWN_SETTINGS, Candidate, definitions
from sparkdl.search.folder import Folder
from sparkdl.search.ledger import Ledger
from sparkdl.search.results import Leaderboard, as_table, plot_trials, png_bytes
from sparkdl.search.scheduling import Scheduler
from sparkdl.search.space import Space
from sparkdl.search.specs import SearchTrialSpec, TrainTrialSpec, checked, require_packages
from sparkdl.search.trials import Limits, SparkTrials
from sparkdl.spark.capacity import wait_for_slots
from sparkdl.spark.display import table_frame
from sparkdl.spark.failures import explained
from sparkdl.spark.session import session_of, task_slots
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.files import display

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
        self._search, self._train = search, train or TrainTrialSpec()
        _check_arguments(conf, search, self._train, build)
        self._folder = Folder(HadoopStorage(self._session), checked("output", text, output))
        self._metric = checked("metric", text, metric)
        goal = checked("goal", choice("maximize", "minimize"), goal)
        algorithm = checked("algorithm", choice("tpe", "random", "grid"), algorithm)
        pruner = checked("pruner", choice("none", "median"), pruner)
        seed = checked("seed", whole, seed)
        limits = Limits(
            checked("max_parameters", positive, max_parameters, optional=True),
            checked("max_latency_ms", above_zero, max_latency_ms, optional=True),
        )
        spread = Space({} if space is None else space)
        settings = {"search": search.settings, "train": self._train.settings}
        _check_space(spread, settings, build, algorithm)
        grid = spread.grid(seed) if algorithm == "grid" else None

        base = Candidate.of(conf, with_net=not build)
        # A lone job takes all executors by default, which would leave none for other trials.
        base.conf = Config(self._session, [], **{"clusterSize": 1, **given_settings(conf)})
        self._trials = SparkTrials(
            session=self._session,
            base=base,
            folder=self._folder,
            space=spread,
            build=build,
            settings=settings,
            metric=self._metric,
            prunes=pruner != "none",
            limits=limits,
            cores=self._cores_of_a_task(base),
        )
        self._trials.rehearse()
        read = paths_read(conf, with_nets=not build)
        add_starting_point(read, conf)
        self._folder.check(read)

        identity = {
            "metric": self._metric,
            "goal": goal,
            "algorithm": algorithm,
            "space": {key: asdict(each) for key, each in spread.dimensions.items()},
            "set of settings": settings,
            "solver or net": hashlib.sha256(definitions(conf, with_net=not build)).hexdigest(),
            "seed": seed if grid else None,
        }
        storage, study = self._folder.storage, self._folder.study
        self._open = partial(Ledger, storage, study, identity, pruner, seed, grid)
        self._ledger = self._open()

    def run(self) -> "Search":
        """Runs what is left to run, and writes the results."""
        self._ledger = self._open()
        self._wait_for_slots()
        board = Leaderboard(self._ledger, self._metric, self._search.max_trial_count)
        board.begin(self._task_slots())

        def on_change() -> None:
            board.update()
            self._write_table()

        scheduler = Scheduler(
            self._ledger, self._trials, self._search, self._train, self._task_slots, on_change
        )
        try:
            scheduler.run()
        except KeyboardInterrupt:
            log.info("The finished trials are kept. Run the search again to go on.")
            raise
        finally:
            # As it was last saved, and with no trial still shown as running.
            self._ledger = self._open()
            self._write_results()
        if self.best is None:
            cause = next((row.message for row in reversed(self._ledger.rows()) if row.message), "")
            raise SparkdlError(
                f"no trial was trained in full. See {display(self._folder.table)}. The last: "
                f"{cause}"
            )
        return self

    @property
    def best(self) -> dict[str, Any] | None:
        """The best train trial, as its row of `trials`."""
        header, cells = as_table(self._ledger.ranked("train"), self._metric)
        return dict(zip(header, cells[0], strict=True)) if cells else None

    def trials(self) -> "DataFrame":
        """The rows of trials.csv."""
        return table_frame(self._session, *as_table(self._ledger.rows(), self._metric))

    def plot(self) -> Any:
        """A matplotlib Figure of the metric by trial, and against each parameter."""
        return plot_trials(self._ledger.rows(), self._metric, self._ledger.maximizes)

    def _sizes(self, base: Candidate) -> list[int]:
        """The tasks of a search trial, and of a train trial."""
        sizes = (
            each.settings.get("clusterSize", base.conf.clusterSize)
            for each in (self._search, self._train)
        )
        return [checked("clusterSize", positive, each) for each in sizes]

    def _cores_of_a_task(self, base: Candidate) -> float:
        searching, training = self._sizes(base)
        busy = searching * self._search.max_parallel_trial_count
        if self._train.frequency:
            busy += training * self._train.max_parallel_trial_count
        return usable_cores() / max(1, min(busy, self._task_slots()))

    def _wait_for_slots(self) -> None:
        """Too few for the train trials must not come to light only after the search trials."""
        base, context = self._trials.base, self._session.sparkContext
        most = max(self._sizes(base))
        least = min(most, base.conf.minClusterSize or most)
        wait_for_slots(context, least, least, base.conf.timeout, False, lambda: False)

    def _task_slots(self) -> int:
        context: Any = self._session.sparkContext
        with suppress(SparkdlError, OSError), explained("count its task slots"):
            if context._jsc is not None and not context._jsc.sc().isStopped():
                return task_slots(context)
        raise SparkdlError("Spark has stopped. Run the search again to go on.")

    def _write_table(self) -> None:
        self._folder.write_table(*as_table(self._ledger.rows(), self._metric))

    def _write_results(self) -> None:
        folder = self._folder
        folder.clear_leftovers()
        if folder.storage.exists(folder.study):
            self._write_table()
        if self._ledger.ranked("search"):
            folder.write_plot(png_bytes(self.plot()))
        for row in self._ledger.ranked("train")[:1]:
            folder.write_best(row.trial, self._trials.candidate(self._ledger.replay(row), "train"))
            score, place = f"{self._metric} {row.value:.4g}", display(folder.best)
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
