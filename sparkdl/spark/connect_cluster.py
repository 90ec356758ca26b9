"""A cluster that is reached through Spark Connect. Its executors need not reach the client."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from pyspark.resource import ResourceProfile
from pyspark.sql import DataFrame, SparkSession

from sparkdl.gang.addresses import Network
from sparkdl.gang.channel import SlotListener
from sparkdl.gang.cores import usable_cores
from sparkdl.gang.packages import Packages
from sparkdl.gang.relay import RelaySpec
from sparkdl.gang.tunnel import Tunnel
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.connect import require_connect_fit, send_package
from sparkdl.spark.resources import TaskResources
from sparkdl.spark.server_calls import call_on_server
from sparkdl.spark.task import SlotTask


class ConnectCluster(Cluster):
    def __init__(self, session: SparkSession) -> None:
        require_connect_fit(session)
        super().__init__(session)
        send_package(session)
        self._driver_cores = 0

    @property
    def allows_barrier(self) -> bool:
        # The slots cannot be counted, and a barrier stage that lacks some cannot be cancelled.
        return False

    def is_running(self) -> bool:
        session: Any = self.session
        return not session.is_stopped

    def task_slots(self) -> int | None:
        if not self.settings.is_local:
            return None
        given = re.search(r"\d+|\*", self.settings.master)
        threads = given[0] if given else "1"
        cores = self.driver_cores() if threads == "*" else int(threads)
        return cores // self.settings.task_cpus

    def driver_cores(self) -> int:
        if not self._driver_cores:
            self._driver_cores = call_on_server(self.session, usable_cores)
        return self._driver_cores

    def prepare_executors(self, packages: Packages, timeout_s: float) -> None:
        """They have been sent sparkdl already, since the relay needs it too."""

    def listen(self, network: Network) -> SlotListener:
        return Tunnel(partial(call_on_server, self.session), RelaySpec(network, *self._addresses()))

    def sending(
        self, program: bytes, listener: SlotListener
    ) -> AbstractContextManager[Callable[[], bytes]]:
        # An artifact would stay on the server and the executors for as long as the session.
        assert isinstance(listener, Tunnel)
        listener.upload_program(program)
        return nullcontext(listener.invitation.download_program)

    def run_tasks(
        self, task: SlotTask, rows: DataFrame | None, resources: TaskResources | None
    ) -> None:
        profile: ResourceProfile | None = None
        if resources:
            # pyspark makes a profile in the active session of the thread, which is the stage's own.
            session: Any = self.session
            session._active_session.session = session
            profile = self._profile(resources)
        if rows is None:
            placeholders = self.session.range(task.spec.tasks, numPartitions=task.spec.tasks)
            self._map_rows(lambda _: task(None), placeholders, profile).collect()
        else:
            self._map_rows(task, rows, profile).collect()
