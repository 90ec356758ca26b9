"""What Search hands to the thing that it tunes, and what it needs in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sparkdl.config import Config
from sparkdl.config.settings import positive
from sparkdl.errors import SparkdlError
from sparkdl.search.folder import SearchFolder
from sparkdl.search.limits import Limits
from sparkdl.search.scheduling import Trials
from sparkdl.search.space import Space
from sparkdl.search.specs import SearchTrialSpec, TrainTrialSpec, checked
from sparkdl.spark.capacity import most_slots
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.failures import explained


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """The arguments of Search, each of which has been checked by itself."""

    session: Any
    folder: SearchFolder
    search: SearchTrialSpec
    train: TrainTrialSpec
    space: Space
    build: Callable[[Any], object] | None
    #: These two are None unless the user has given them.
    metric: str | None
    goal: str | None
    prunes: bool
    limits: Limits

    @property
    def settings(self) -> dict[str, Mapping[str, Any]]:
        """The fixed settings of each stage."""
        return {"search": self.search.settings, "train": self.train.settings}

    def cluster_sizes(self, conf: Config) -> list[int]:
        """Returns the number of tasks of a search trial, and that of a train trial."""
        sizes = (fixed.get("clusterSize", conf.clusterSize) for fixed in self.settings.values())
        return [checked("clusterSize", positive, each) for each in sizes]

    def cores_of_a_task(self, conf: Config) -> float:
        """Shares this machine's cores among the tasks that may run at once, for local mode."""
        searching, training = self.cluster_sizes(conf)
        busy = searching * self.search.max_parallel_trial_count
        if self.train.frequency:
            busy += training * self.train.max_parallel_trial_count
        return self.cluster.driver_cores() / max(1, min(busy, self.task_slots() or busy))

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster.of(self.session)

    def task_slots(self) -> int | None:
        """Returns the slots that trials can count on, or None if nothing is known to limit them."""
        with suppress(SparkdlError, OSError), explained("count its task slots"):
            if self.cluster.is_running():
                slots = self.cluster.task_slots()
                return most_slots(self.cluster.settings) if slots is None else slots
        raise SparkdlError("Spark has stopped. Run the search again to go on.")


class Subject(ABC):
    """A Caffe solver or an estimator. Making one checks all that can be checked before a trial."""

    #: The format version of its journal.
    version: int
    metric: str
    goal: str
    #: The settings that a trial has unless its stage or the space gives others.
    conf: Config
    trials: Trials
    #: What must be the same when the search resumes, under names that an error can show.
    identity: Mapping[str, Any]

    @abstractmethod
    def write_best(self, trial: Any) -> None:
        """Fills the folder best/ from the train trial that has this Optuna trial's parameters."""

    @abstractmethod
    def load_model(self, number: int) -> Any:
        """Returns the fitted model of a train trial."""

    @abstractmethod
    def close(self) -> None:
        """Frees what only trials need."""


def trial_config(session: Any, settings: Mapping[str, Any]) -> Config:
    """By default a job takes all executors, which would leave none for other trials."""
    return Config(session, [], **{"clusterSize": 1, **settings})
