"""What a job needs of a Spark cluster, whichever kind of session leads to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from pyspark.sql import DataFrame, SparkSession

from sparkdl.engine.devices import DeviceRequest
from sparkdl.launch.footprint import Footprint
from sparkdl.launch.gang import Gang, Layout
from sparkdl.spark.gang import SparkGang
from sparkdl.spark.session import context_of


class Cluster(ABC):
    @staticmethod
    def of(session: SparkSession) -> "Cluster":
        return ClassicCluster(session)

    @abstractmethod
    def will_use_gpus(self, request: DeviceRequest) -> bool:
        """As far as can be told before the trainers have started."""

    @abstractmethod
    def gang(
        self, layout: Layout, footprint: Footprint, rows: Callable[[int], DataFrame] | None
    ) -> Gang:
        """A gang whose slots are Spark tasks.

        `rows(tasks)` has one partition for each task, which `sharding.write_shards` writes there.
        It is called for each attempt, since a later one may have fewer tasks.
        """


class ClassicCluster(Cluster):
    """A cluster that is reached through a SparkContext."""

    def __init__(self, session: SparkSession) -> None:
        self._context = context_of(session)

    def will_use_gpus(self, request: DeviceRequest) -> bool:
        has_gpus = self._context.getConf().contains("spark.executor.resource.gpu.amount")
        return request.accelerator == "cuda" or (request.wants_gpu and has_gpus)

    def gang(
        self, layout: Layout, footprint: Footprint, rows: Callable[[int], DataFrame] | None
    ) -> Gang:
        return SparkGang(self._context, layout, footprint, rows)
