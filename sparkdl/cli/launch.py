"""`sparkdl launch`: runs a training script on Spark's executors."""

from collections.abc import Sequence

from sparkdl.cli.options import COMMAND_FLAGS
from sparkdl.config.flags import describe_flags, parse_flags, split_flags
from sparkdl.errors import SettingError
from sparkdl.launcher.settings import LaunchSettings

_HELP = """\
sparkdl launch [FLAG ...] train.py [ARG ...]
sparkdl launch [FLAG ...] COMMAND [ARG ...]

Runs `devices` processes of a script in each of `clusterSize` Spark tasks. All that follows the
script is its own. If a process fails, the command exits with its status. docs/launch.md has more.
"""


def run(args: Sequence[str]) -> None:
    declared = [*LaunchSettings.declared(), *COMMAND_FLAGS]
    flags, words = split_flags(args, declared)
    if not args or {"-h", "-help", "--help"}.intersection(flags):
        print(f"{_HELP}\n{describe_flags(declared)}")
        return
    settings = {setting.name: value for setting, value in parse_flags(flags, declared)}
    master = settings.pop("master", None)
    verbose = settings.pop("verbose", False)
    if not words:
        raise SettingError("there is nothing to launch. Name a script after the flags.")
    # Every flag is checked before Spark's slow start.
    slots = LaunchSettings(None, settings).conf.clusterSize
    program = words[0] if words[0].endswith((".py", ".sh")) else words[:1]
    from sparkdl.spark.launching import launch
    from sparkdl.spark.startup import command_session

    with command_session(str(master) if master else None, slots, bool(verbose)) as session:
        launch(session, program, words[1:], data=None, **settings)
