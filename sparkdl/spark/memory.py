"""Whether Spark reserves the memory that a job needs. It uses no JVM, so it serves Connect too."""

import math
import re
from collections.abc import Callable

from sparkdl.errors import SettingError
from sparkdl.launch.footprint import Footprint
from sparkdl.logs import warn_once

#: Gives the value of one of Spark's settings, or None if it is not set.
Setting = Callable[[str], str | None]

_UNITS = "bkmgtp"


def check_memory(setting: Setting, footprint: Footprint, trainers_per_executor: int) -> None:
    """Warns if the executors have less memory than the trainers need."""
    needed_mb = math.ceil(footprint.megabytes * trainers_per_executor / 256) * 256
    reserved_mb = _megabytes_outside_jvm(setting)
    if reserved_mb < needed_mb:
        warn_once(
            f"an executor's trainers need about {needed_mb:,} MB outside the JVM, and Spark "
            f"reserves {reserved_mb:,} MB. YARN and Kubernetes kill an executor for that. Add "
            f"--conf spark.executor.memoryOverhead={needed_mb}m."
        )


def _megabytes_outside_jvm(setting: Setting) -> int:
    """What Spark reserves for the other processes of one executor."""
    heap_mb = _megabytes(setting, "spark.executor.memory", 1024)
    default_factor = 0.4 if (setting("spark.master") or "").startswith("k8s") else 0.1
    factor = float(setting("spark.executor.memoryOverheadFactor") or default_factor)
    default_mb = max(384, int(factor * heap_mb))
    overhead_mb = _megabytes(setting, "spark.executor.memoryOverhead", default_mb)
    return overhead_mb + _megabytes(setting, "spark.executor.pyspark.memory", 0)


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
