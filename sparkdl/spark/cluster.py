"""What a job needs of a Spark cluster, whichever kind of session leads to it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from pyspark.resource import ResourceProfile
from pyspark.sql import DataFrame, SparkSession

from sparkdl.engine.devices import DeviceRequest
from sparkdl.gang.addresses import Network
from sparkdl.gang.channel import SlotListener
from sparkdl.gang.gang import Gang, Layout
from sparkdl.gang.packages import Packages
from sparkdl.spark.gang import GangJob, SparkGang
from sparkdl.spark.resources import TaskResources, build_profile
from sparkdl.spark.session import is_connect
from sparkdl.spark.settings import SparkSettings
from sparkdl.spark.task import SlotTask
from sparkdl.spark.turns import Turns

#: The sessions whose clusters have found no room for a resource profile.
_without_profiles: WeakSet[SparkSession] = WeakSet()
_profiles: WeakKeyDictionary[SparkSession, dict[TaskResources, ResourceProfile]] = (
    WeakKeyDictionary()
)
_making_profile = threading.Lock()


class Cluster(ABC):
    def __init__(self, session: SparkSession) -> None:
        self.session = session
        self.settings = SparkSettings.of(session)
        self.turns = Turns.of(session)

    @staticmethod
    def of(session: SparkSession) -> "Cluster":
        # These modules subclass this one.
        from sparkdl.spark.classic_cluster import ClassicCluster
        from sparkdl.spark.connect_cluster import ConnectCluster

        return ConnectCluster(session) if is_connect(session) else ClassicCluster(session)

    def gang(self, layout: Layout, job: GangJob) -> Gang:
        """A gang whose slots are Spark tasks."""
        return SparkGang(self, layout, job)

    def will_use_gpus(self, request: DeviceRequest) -> bool:
        """As far as can be told before the trainers have started."""
        has_gpus = self.settings.executor_gpus > 0
        return request.accelerator == "cuda" or (request.wants_gpu and has_gpus)

    @property
    def allows_profiles(self) -> bool:
        """Whether a stage's tasks can ask for their own cores and GPUs."""
        settings = self.settings
        if self.session in _without_profiles:
            return False
        if settings.is_dynamic:
            # With a lower ratio, Spark would not ask for an executor for each task.
            return settings.allocation_ratio == 1
        if settings.is_yarn_or_kubernetes:
            return not self.session.version.startswith("3.5.0")
        return settings.is_standalone

    def forgo_profiles(self) -> None:
        """Spares the session's later fits the same wait."""
        _without_profiles.add(self.session)

    @property
    @abstractmethod
    def allows_barrier(self) -> bool:
        """Whether a gang's tasks can be started all at once."""

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def task_slots(self) -> int | None:
        """How many tasks can run at once, now. None if only starting them would tell."""

    @abstractmethod
    def driver_cores(self) -> int:
        """The cores of the host of Spark's driver, which in local mode runs the tasks too."""

    def executors(self) -> list[int] | None:
        """The cores of each executor that there is now. None if only starting tasks would tell."""
        return None

    def age_s(self) -> float:
        """The time since the application started, where `executors` can be counted."""
        return 0

    def decommissioned(self, executor_ids: Iterable[str]) -> list[str]:
        """Those of the executors that are known to be on their way out, but are still there."""
        return []

    @abstractmethod
    def prepare_executors(self, packages: Packages, timeout_s: float) -> None:
        """Gives them sparkdl. Raises if they are known to lack a package."""

    @abstractmethod
    def listen(self, network: Network) -> SlotListener:
        """Listens on the host of Spark's driver, which every executor can reach."""

    @abstractmethod
    def sending(
        self, program: bytes, listener: SlotListener
    ) -> AbstractContextManager[Callable[[], bytes]]:
        """Gives what reads the program in a task, until the block ends."""

    @abstractmethod
    def run_tasks(
        self, task: SlotTask, rows: DataFrame | None, resources: TaskResources | None
    ) -> None:
        """Runs `task.spec.tasks` tasks, each with its partition of `rows` if there are any."""

    def _addresses(self) -> tuple[str, str]:
        """The address to listen on, and the host by which executors reach it."""
        if self.settings.is_local:
            return "127.0.0.1", "127.0.0.1"
        host = self.settings.get("spark.driver.host") or ""
        return self.settings.get("spark.driver.bindAddress") or host, host

    def _profile(self, resources: TaskResources) -> ResourceProfile:
        """Dynamic allocation keeps executors for each profile, so a session makes each once."""
        with _making_profile:
            made = _profiles.setdefault(self.session, {})
            if resources not in made:
                made[resources] = build_profile(self.settings, resources)
            return made[resources]

    def _map_rows(
        self,
        task: Callable[[Any], Iterator[Any]],
        rows: DataFrame,
        profile: ResourceProfile | None,
        barrier: bool = False,
    ) -> DataFrame:
        # Spark 3.5 has no such argument.
        options = {"profile": profile} if profile else {}
        return rows.mapInArrow(lambda batches: task(batches), "none int", barrier, **options)
