"""`sparkdl search`: runs a search from a TOML spec."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparkdl.cli.options import read_options
from sparkdl.config import SETTINGS, Config, given_settings
from sparkdl.config.flags import describe_flags
from sparkdl.config.settings import Setting, positive, text
from sparkdl.config.storage import storage_of_config
from sparkdl.errors import SettingError
from sparkdl.search.specs import checked, parse_spec, require_packages
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

_HELP = """\
sparkdl search -conf solver.prototxt -spec search.toml -output DIR [FLAG ...]

Runs short trials over a space of solver and layer fields, and trains the best in full. The same
command resumes a search. A training job's flags apply to every trial. docs/search.md has the spec.
"""


class Flags:
    spec = Setting("spec", text, "", "What to search, as TOML.", "FILE")

    @classmethod
    def help(cls) -> str:
        return f"{_HELP}\n{describe_flags([Config.protoFile, cls.spec])}"


def run(args: Sequence[str]) -> None:
    options = read_options(args, [*SETTINGS.values(), Flags.spec])
    spec_flags = [flag for flag in options.rest if flag.startswith("-spec=")]
    conf = Config(None, [flag for flag in options.rest if flag not in spec_flags])
    if not (spec_flags and conf.protoFile and "outputPath" in given_settings(conf)):
        raise SettingError("a search needs -conf, -spec and -output.")
    spec_path = spec_flags[-1].removeprefix("-spec=")
    require_packages()
    slots = 1
    local_storage = Storage()
    # A mistake in a local spec is reported before Spark's slow start.
    if local_storage.can_reach(spec_path) and local_storage.exists(spec_path):
        slots = _slots(_read_spec(local_storage, spec_path), conf)
    from sparkdl.search.search import Search
    from sparkdl.spark.startup import command_session

    with command_session(options.master, slots, options.verbose) as session:
        conf = Config(session, [], **given_settings(conf))
        spec = _read_spec(storage_of_config(conf), spec_path)
        Search(session, conf, conf.outputPath, **spec).run()


def _read_spec(storage: Storage, path: str) -> dict[str, Any]:
    found = storage.find(path, "spec")
    return parse_spec(storage.read(found), display(found))


def _slots(spec: Mapping[str, Any], conf: Config) -> int:
    """Returns the task slots that local Spark needs to run as many trials as the spec allows."""
    from sparkdl.search.space import Space

    drawn = Space(spec.get("space", {})).dimensions.get("clusterSize")
    total = 0
    for stage in (spec["search"], spec["train"]):
        sizes = drawn.values if drawn else [stage.settings.get("clusterSize", conf.clusterSize)]
        widest = max(checked("clusterSize", positive, each) for each in sizes)
        total += stage.max_parallel_trial_count * widest
    return total
