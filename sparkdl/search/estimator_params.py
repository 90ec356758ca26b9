"""An estimator's Params, as a search sets and compares them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkdl.engine.fingerprint import fingerprint
from sparkdl.errors import SettingError
from sparkdl.ml.params import Training

#: These do not change what a fit learns, so a search may resume with other values.
_INCIDENTAL = (
    "callbacks",
    "checkpointDir",
    "logDir",
    "reportPath",
    "recoveryInterval",
    "maxRestarts",
    "minClusterSize",
    "timeout",
    "connection",
    "networkInterface",
    "portRange",
    "transform_thread_per_device",
)


@dataclass(frozen=True)
class EstimatorCandidate:
    """What a trial fits: an estimator whose Params can be set by key."""

    estimator: Training

    def copy(self) -> "EstimatorCandidate":
        return EstimatorCandidate(self.estimator.copy())

    def update(self, values: Mapping[str, Any]) -> None:
        if "validationIndicatorCol" in values:
            raise SettingError(
                "all trials must be scored on the same rows. Set validationIndicatorCol on the "
                "estimator alone."
            )
        self.estimator.setParams(**values)

    def changed(self, values: Mapping[str, Any]) -> "EstimatorCandidate":
        copied = self.copy()
        copied.update(values)
        return copied

    def takes_integers(self, key: str) -> bool:
        return self._takes(key, 2) and not self._takes(key, 2.5)

    def identity(self) -> dict[str, Any]:
        """Returns its class and its Params as JSON values. Code and modules become hashes."""
        estimator = self.estimator
        identity = {"estimator": type(estimator).__name__}
        for each in estimator.params:
            if each.name not in _INCIDENTAL:
                identity[f"Param {each.name}"] = _comparable(estimator._get(each.name))
        return identity

    def _takes(self, key: str, value: float) -> bool:
        try:
            self.changed({key: value})
        except SettingError:
            return False
        return True


def _comparable(value: object) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return fingerprint(value)
    return value
