"""Checks that the trainers' versions of torch go together."""

import re
from collections.abc import Mapping
from importlib.metadata import version

from sparkdl.errors import SparkdlError, format_names
from sparkdl.gang.packages import INSTALL_ADVICE
from sparkdl.logs import warn_once

_OLDEST_TORCH = (2, 9)


def check_torch(versions: Mapping[str, str]) -> None:
    """`versions` is by host. Trainers must agree. The driver only rehearses, so it may differ."""
    series = {_series(each) for each in versions.values()}
    found = format_names(f"{each} on {host}" for host, each in versions.items())
    own = version("torch")
    if len(series) > 1 or min(series, default=_OLDEST_TORCH) < _OLDEST_TORCH:
        raise SparkdlError(
            f"the executors need one version of torch, 2.9 or newer, but have {found}. The driver "
            f"has {own}. {INSTALL_ADVICE}"
        )
    if series - {_series(own)}:
        warn_once(f"the driver has torch {own}, but the executors have {found}.")


def _series(torch_version: str) -> tuple[int, ...]:
    """The major and the minor version."""
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2]))
