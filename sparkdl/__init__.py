"""Deep learning on Spark. The names in `__all__` are the public API; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparkdl.config import Config
    from sparkdl.data.streams.source import Shards
    from sparkdl.engine.task import Task
    from sparkdl.engine.trainer import Trainer
    from sparkdl.errors import SparkdlError
    from sparkdl.launcher.context import context
    from sparkdl.models.caffe.layers.modules import register_layer
    from sparkdl.models.caffe.net.drawing import show_network
    from sparkdl.models.caffe.net.net import Net
    from sparkdl.models.caffe.solver import Solver
    from sparkdl.search.search import Search
    from sparkdl.search.specs import SearchTrialSpec, TrainTrialSpec
    from sparkdl.spark.captions.conversions import DFConversions
    from sparkdl.spark.captions.display import show_captions
    from sparkdl.spark.captions.vocab import Vocab
    from sparkdl.spark.display import show_df
    from sparkdl.spark.driver import CaffeOnSpark
    from sparkdl.spark.launching import launch
    from sparkdl.spark.sources import DataSource

__version__ = "0.1.0"
__all__ = [
    "CaffeOnSpark",
    "Config",
    "DFConversions",
    "DataSource",
    "Net",
    "Search",
    "SearchTrialSpec",
    "Shards",
    "Solver",
    "SparkdlError",
    "Task",
    "TrainTrialSpec",
    "Trainer",
    "Vocab",
    "context",
    "launch",
    "register_layer",
    "show_captions",
    "show_df",
    "show_network",
]

# Loaded on first use, so that `import sparkdl` imports neither torch nor pyspark.
_HOMES = {
    "CaffeOnSpark": "sparkdl.spark.driver",
    "Config": "sparkdl.config",
    "DFConversions": "sparkdl.spark.captions.conversions",
    "DataSource": "sparkdl.spark.sources",
    "Net": "sparkdl.models.caffe.net.net",
    "Search": "sparkdl.search.search",
    "SearchTrialSpec": "sparkdl.search.specs",
    "TrainTrialSpec": "sparkdl.search.specs",
    "Shards": "sparkdl.data.streams.source",
    "Solver": "sparkdl.models.caffe.solver",
    "SparkdlError": "sparkdl.errors",
    "Task": "sparkdl.engine.task",
    "Trainer": "sparkdl.engine.trainer",
    "Vocab": "sparkdl.spark.captions.vocab",
    "context": "sparkdl.launcher.context",
    "launch": "sparkdl.spark.launching",
    "register_layer": "sparkdl.models.caffe.layers.modules",
    "show_captions": "sparkdl.spark.captions.display",
    "show_df": "sparkdl.spark.display",
    "show_network": "sparkdl.models.caffe.net.drawing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sparkdl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
