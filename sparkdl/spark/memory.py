"""Whether Spark reserves the memory that a job needs. It uses no JVM, so it serves Connect too."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from sparkdl.errors import SettingError, format_count
from sparkdl.gang.footprint import Footprint
from sparkdl.logs import warn_once

#: Gives the value of one of Spark's settings, or None if it is not set.
Setting = Callable[[str], str | None]

#: What the JVMs take outside their heaps, and what Spark needs of a heap for itself.
_EXECUTOR_JVM_MB = 300
_DRIVER_JVM_MB = 400
_SPARK_HEAP_MB = 400
#: The daemon that starts Spark's Python workers, and those of them that are idle.
_DAEMON_MB = 90
#: What a trainer maps and never touches, with the build of torch for CUDA.
_UNUSED_ADDRESSES_MB = 4800
_MOST_COLLATE_WORKERS = 8
_UNITS = "bkmgtp"


class Advice(NamedTuple):
    """In megabytes."""

    #: Outside the heap of the executor that has rank 0, and outside the driver's.
    executor: int
    driver: int


def advise(setting: Setting, footprint: Footprint, trainers_per_executor: int) -> Advice:
    per_trainer = footprint.megabytes + _megabytes_of_forks(setting, footprint)
    executor = _EXECUTOR_JVM_MB + _DAEMON_MB + trainers_per_executor * per_trainer
    return Advice(
        executor=_rounded(executor + footprint.saving_megabytes),
        driver=_rounded(_DRIVER_JVM_MB + footprint.driver_megabytes),
    )


def check_memory(setting: Setting, footprint: Footprint, trainers_per_executor: int) -> None:
    """Warns of each setting that gives the job less memory than it may need."""
    advice = advise(setting, footprint, trainers_per_executor)
    check_address_space(setting, footprint.megabytes + footprint.saving_megabytes)
    for_python_mb = _megabytes(setting, "spark.executor.pyspark.memory", 0)
    reserved_mb = _overhead_mb(setting, "executor") + for_python_mb
    if reserved_mb < advice.executor:
        trainers = format_count(trainers_per_executor, "trainer")
        warn_once(
            f"an executor with {trainers} may need {advice.executor:,} MB outside its heap, and "
            f"Spark reserves {reserved_mb:,} MB. YARN and Kubernetes kill it for that. Add "
            f"--conf spark.executor.memoryOverhead={advice.executor}m."
        )
    # A Connect client coordinates the job on its own machine, and sends it without a broadcast.
    if setting("spark.remote"):
        return
    reserved_mb = _overhead_mb(setting, "driver")
    if _driver_is_in_container(setting) and reserved_mb < advice.driver:
        warn_once(
            f"the driver may need {advice.driver:,} MB outside its heap, and Spark reserves "
            f"{reserved_mb:,} MB. YARN and Kubernetes kill a driver for that. Add "
            f"--conf spark.driver.memoryOverhead={advice.driver}m."
        )
    _check_heaps(setting, footprint.program_megabytes)


def check_address_space(setting: Setting, needed_mb: float) -> None:
    """Warns if Spark limits its Python workers to less than a process of that size may map."""
    for_python_mb = _megabytes(setting, "spark.executor.pyspark.memory", 0)
    # Spark divides the amount among an executor's cores or, in newer releases, its task slots.
    limit_mb = for_python_mb // int(setting("spark.executor.cores") or 1)
    if for_python_mb and limit_mb < needed_mb + _UNUSED_ADDRESSES_MB:
        warn_once(
            "spark.executor.pyspark.memory limits the address space of Python's processes, and "
            f"torch maps several gigabytes more than it uses. At {for_python_mb:,} MB for an "
            "executor, the job may fail. Unset it, and add its amount to "
            "spark.executor.memoryOverhead."
        )


def _check_heaps(setting: Setting, program_mb: float) -> None:
    """The driver's JVM cuts a broadcast into blocks in its heap, and holds them all at once."""
    needed_mb = _SPARK_HEAP_MB + program_mb
    options = [
        f"--{role}-memory {_rounded(needed_mb)}m"
        for role in ("driver", "executor")
        if _heap_mb(setting, role) < needed_mb
    ]
    if options:
        warn_once(
            f"a restart broadcasts the job and its checkpoint, which are {program_mb:,.0f} MB, and "
            f"Spark may run out of heap for that. Add {' '.join(options)}."
        )


def _megabytes_of_forks(setting: Setting, footprint: Footprint) -> float:
    """YARN counts the memory that processes share once for each of them, and Linux only once."""
    forks = footprint.forks
    if setting("spark.master") != "yarn":
        return forks.loaders * forks.megabytes
    cores = max(1, int(float(setting("spark.task.cpus") or 1)))
    workers = forks.workers or min(cores, _MOST_COLLATE_WORKERS)
    return forks.loaders * workers * forks.megabytes


def _driver_is_in_container(setting: Setting) -> bool:
    """A driver's pod submits the job again, in client mode."""
    is_in_pod = (setting("spark.kubernetes.submitInDriver") or "").lower() == "true"
    return is_in_pod or setting("spark.submit.deployMode") == "cluster"


def _heap_mb(setting: Setting, role: str) -> int:
    return _megabytes(setting, f"spark.{role}.memory", 1024)


def _overhead_mb(setting: Setting, role: str) -> int:
    """What Spark reserves beside the heap of the "driver" or of an "executor"."""
    factor = setting(f"spark.{role}.memoryOverheadFactor")
    if (setting("spark.master") or "").startswith("k8s"):
        # For a Python job in cluster mode, spark-submit sets this to 0.4.
        factor = factor or setting("spark.kubernetes.memoryOverheadFactor")
    least_mb = _megabytes(setting, f"spark.{role}.minMemoryOverhead", 384)
    default_mb = max(least_mb, int(float(factor or 0.1) * _heap_mb(setting, role)))
    return _megabytes(setting, f"spark.{role}.memoryOverhead", default_mb)


def _megabytes(setting: Setting, name: str, default: int) -> int:
    """Reads an amount as Spark does. A number with no unit is in megabytes."""
    amount = setting(name)
    if amount is None:
        return default
    match = re.fullmatch(r"(\d+)(b|[kmgtp]b?)?", amount.strip().lower())
    if not match:
        raise SettingError(f"{name} is {amount!r}. Give a whole number and a unit, such as 512m.")
    unit = (match[2] or "m")[0]
    return (int(match[1]) << 10 * _UNITS.index(unit)) >> 20


def _rounded(megabytes: float) -> int:
    return math.ceil(megabytes / 256) * 256
