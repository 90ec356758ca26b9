"""What Spark's settings say about a cluster. A Connect client knows no more than this."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from sparkdl.spark.session import context_of, is_connect, is_local_master

_DYNAMIC = "spark.dynamicAllocation"
_SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class SparkSettings:
    values: Mapping[str, str]

    @staticmethod
    def of(session: SparkSession) -> "SparkSettings":
        if is_connect(session):
            conf: Any = session.conf
            # The server's own settings do not say that this process is only its client.
            return SparkSettings({"spark.remote": "sc://", **conf.getAll})
        return SparkSettings(dict(context_of(session).getConf().getAll()))

    def get(self, name: str) -> str | None:
        return self.values.get(name)

    def number(self, name: str, default: float = 0) -> float:
        return float(self.values.get(name, default))

    def is_on(self, name: str) -> bool:
        return self.values.get(name, "").strip().lower() == "true"

    @property
    def master(self) -> str:
        return self.values.get("spark.master", "")

    @property
    def is_local(self) -> bool:
        return is_local_master(self.master)

    @property
    def is_standalone(self) -> bool:
        return self.master.startswith(("spark://", "local"))

    @property
    def is_yarn_or_kubernetes(self) -> bool:
        return self.master.startswith(("yarn", "k8s://"))

    @property
    def is_dynamic(self) -> bool:
        """Executors come and go with the tasks that are waiting."""
        return self.is_on(f"{_DYNAMIC}.enabled") and not self.is_local

    @property
    def allocation_ratio(self) -> float:
        """The share of the waiting tasks that dynamic allocation asks executors for."""
        return self.number(f"{_DYNAMIC}.executorAllocationRatio", 1)

    @property
    def idle_timeout_s(self) -> float:
        """After this long with no task, dynamic allocation gives an executor back."""
        text = self.values.get(f"{_DYNAMIC}.executorIdleTimeout", "60")
        match = re.fullmatch(r"(\d+)([a-z]*)", text.strip().lower())
        assert match, "Spark has refused to start with any other value"
        return int(match[1]) * _SECONDS_IN[match[2] or "s"]

    @property
    def task_cpus(self) -> int:
        return max(1, int(self.number("spark.task.cpus", 1)))

    def amounts_for(self, holder: str) -> dict[str, float]:
        """The custom resources of each "task" or each "executor", such as {"gpu": 1}."""
        pattern = rf"spark\.{holder}\.resource\.(.+)\.amount"
        names = (re.fullmatch(pattern, key) for key in self.values)
        return {name[1]: self.number(name[0]) for name in names if name}

    @property
    def executor_gpus(self) -> int:
        return int(self.number("spark.executor.resource.gpu.amount"))

    @property
    def executor_cores(self) -> int | None:
        """None if that is not known, as when each takes all the cores of a standalone worker."""
        if cores := int(self.number("spark.executor.cores")):
            return cores
        if workers := self._local_workers:
            return workers[1]
        return 1 if self.is_yarn_or_kubernetes else None

    @property
    def most_executors(self) -> int | None:
        """The executors that the application may have, where the settings tell."""
        cores = self.executor_cores
        limits = []
        if self.is_dynamic:
            limits.append(int(self.number(f"{_DYNAMIC}.maxExecutors")))
        elif self.is_yarn_or_kubernetes:
            limits.append(int(self.number("spark.executor.instances", 2)))
        if self.is_standalone and cores:
            limits.append(int(self.number("spark.cores.max")) // cores)
        if (workers := self._local_workers) and cores:
            limits.append(workers[0] * (workers[1] // cores))
        return min(filter(None, limits), default=None)

    def executors_started_for(self, tasks: int, slots_per_executor: int) -> int:
        """Under dynamic allocation, how many executors Spark asks for while these tasks wait."""
        asked = math.ceil(tasks * self.allocation_ratio / slots_per_executor)
        return max(asked, int(self.number(f"{_DYNAMIC}.minExecutors")))

    def advice_for(self, tasks: int) -> str:
        """The flags with which Spark would have slots for that many tasks."""
        cpus = self.task_cpus
        if self.is_local:
            return f"--master 'local[{tasks * cpus}]'"
        counts = []
        if self.is_dynamic:
            counts.append(f"{_DYNAMIC}.maxExecutors={tasks}")
        elif not self.is_standalone:
            counts.append(f"spark.executor.instances={tasks}")
        if self.is_standalone:
            counts.append(f"spark.cores.max={tasks * cpus}")
        return " ".join(f"--conf {each}" for each in (*counts, f"spark.executor.cores={cpus}"))

    @property
    def _local_workers(self) -> tuple[int, int] | None:
        """The number of workers of a local-cluster master, and the cores of each."""
        match = re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*", self.master)
        return (int(match[1]), int(match[2])) if match else None
