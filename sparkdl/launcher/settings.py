"""The settings of a launch, for `sparkdl.launch` and its command alike."""

from typing import Any

from sparkdl.config import SETTINGS, Config
from sparkdl.config.settings import Setting, choice, column_names, text, whole
from sparkdl.errors import SettingError, suggest_or_list
from sparkdl.launcher.spec import MPI, PYTORCH, TENSORFLOW

#: Those that a launch has in common with other jobs.
_SHARED = (
    "clusterSize",
    "devices",
    "maxRestarts",
    "timeout",
    "connection",
    "networkInterface",
    "portRange",
    "logDir",
)


def _paths(value: object) -> list[str]:
    """Takes a list of paths, one path, or one string with commas between paths."""
    return [text(value)] if hasattr(value, "__fspath__") else column_names(value)


class LaunchSettings:
    # fmt: off
    distribution = Setting(
        "distribution", choice(PYTORCH, MPI, TENSORFLOW), PYTORCH,
        "How the processes find each other. The default is pytorch.", "pytorch|mpi|tensorflow")
    parameterServers = Setting("parameterServers", whole, 0, "TensorFlow's ps tasks.", "N")
    checkpointDir = Setting[str | None](
        "checkpointDir", text, None, "Keep the script's checkpoints here, and start from them.",
        "DIR")
    files = Setting[list[str]](
        "files", _paths, [], "More files and folders for the script's working directory.", "A,B")
    # fmt: on

    def __init__(self, spark: object, given: dict[str, object]) -> None:
        known = [each.name for each in self.declared()]
        for name in given:
            if name not in known:
                raise SettingError(
                    f'launch has no setting "{name}".{suggest_or_list(name, known)} A '
                    "function's own keywords go in functools.partial."
                )
        self.names_distribution = "distribution" in given
        self.conf = Config(spark, [], **{name: given[name] for name in given if name in _SHARED})
        for name in given.keys() - _SHARED:
            setattr(self, name, given[name])
        if self.parameterServers and self.distribution != TENSORFLOW:
            raise SettingError(
                f"parameterServers is for the distribution TensorFlow, not {self.distribution}. "
                "Leave it out."
            )

    @classmethod
    def declared(cls) -> list[Setting[Any]]:
        own = [each for each in vars(cls).values() if isinstance(each, Setting)]
        return own + [SETTINGS[name] for name in _SHARED]

    def values(self) -> dict[str, object]:
        """Each setting, whether it was given or not."""
        names = [each.name for each in self.declared()]
        return {name: getattr(self.conf if name in _SHARED else self, name) for name in names}
