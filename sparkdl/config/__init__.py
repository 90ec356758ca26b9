"""Config: every setting of a job, each declared once."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparkdl.config.flags import parse_flags, parse_mapping
from sparkdl.config.settings import (
    Setting,
    accelerator_name,
    boolean,
    byte_size,
    choice,
    given_settings,
    name_or_number,
    names,
    one_of,
    port_range,
    positive,
    seconds,
    text,
    whole,
)
from sparkdl.errors import SettingError, UnknownSettingError, suggest
from sparkdl.logs import log

if TYPE_CHECKING:
    from sparkdl.models.caffe.formats import caffe_pb2 as pb

__all__ = [
    "CLUSTER_SETTINGS",
    "CONNECTION_NONE",
    "CONNECTION_RDMA",
    "CONNECTION_SOCKET",
    "SETTINGS",
    "SYNC_SETTINGS",
    "Config",
    "given_settings",
    "solver_cache",
    "spark_of",
]

CONNECTION_NONE = 0
CONNECTION_RDMA = 1
CONNECTION_SOCKET = 2
_CONNECTIONS = {"none": 0, "infiniband": 1, "rdma": 1, "ethernet": 2, "socket": 2}
#: Turning on one of these settings turns off the other.
_EXCLUDES = {"isTest": "isFeature", "isFeature": "isTest"}


class _AddedLabel(str):
    """The name of the label blob, marked as added to `features` by us and not by the user."""


def _without_added_label(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        value = [name for name in value if not isinstance(name, _AddedLabel)]
    return names(value)


class _Features(Setting[list[str]]):
    """The list of features, which ends with the label blob.

    Each read returns the same list, so that edits of it take effect.
    """

    def value_in(self, instance: "Config") -> list[str]:
        blobs: list[str] = vars(instance).setdefault(self.name, [])
        blobs[:] = [name for name in blobs if not isinstance(name, _AddedLabel)]
        if blobs and instance.label and instance.label not in blobs:
            blobs.append(_AddedLabel(instance.label))
        return blobs


def _executor_instances(conf: "Config") -> int:
    """Returns the number of executors that Spark was asked for, or 1."""
    spark = spark_of(conf)
    if spark is None:
        return 1
    # A session, whether classic or Connect, has `conf`. A SparkContext has `getConf`.
    settings = spark.conf if hasattr(spark, "conf") else spark.getConf()
    return max(1, int(settings.get("spark.executor.instances", "1")))


class Config:
    """The settings of a job.

        Config(sc, ["-conf", "solver.prototxt", "-train"])
        Config(sc, {"conf": "solver.prototxt", "clusterSize": "2"})
        Config(sc, protoFile="solver.prototxt", clusterSize=2)

    `sc` is a SparkContext or a SparkSession, and is left out for a `Solver`.
    """

    # fmt: off
    protoFile = Setting[str | None]("conf", text, None, "The solver prototxt.", "FILE")
    isTraining = Setting("train", boolean, False, "Train.")
    isTest = Setting("test", boolean, False, "Score the model on the test data.")
    isFeature = Setting(None, boolean, False, "Extract features. The flag -features sets it.")
    features = _Features("features", _without_added_label, [], "Extract these blobs.", "A,B")
    label = Setting[str | None]("label", text, None, "The label blob, added to features.", "BLOB")
    modelPath = Setting[str | None](
        "model", text, None,
        "Where training writes the model, and where test and features read it.", "FILE")
    snapshotModelFile = Setting[str | None](
        "weights", text, None, "Starting weights, matched by layer name.", "FILE")
    snapshotStateFile = Setting[str | None](
        "snapshot", text, None, "A solver state to resume from, or `latest`.", "FILE")
    keepSnapshots = Setting[int | None](
        "keepSnapshots", positive, None, "Delete all but this many of the newest snapshots.", "N")
    recoveryInterval = Setting(
        "recoveryInterval", seconds, 300.0, "The longest time between snapshots.", "SECONDS")
    outputPath = Setting(
        "output", text, "output", "The folder for features, or the file for test results.", "PATH")
    outputFormat = Setting(
        "outputFormat", text, "json", "json, parquet or another Spark format.", "FORMAT")
    logDir = Setting[str | None]("logDir", text, None, "Write TensorBoard's events here.", "DIR")
    reportPath = Setting[str | None]("report", text, None, "Write an HTML report here.", "FILE")
    overwrite = Setting("overwrite", boolean, False, "Replace features that exist at -output.")
    clusterSize = Setting(
        "clusterSize", positive, 1, "Executors that train.", "N", default_from=_executor_instances)
    devices = Setting("devices", positive, 1, "GPUs or CPU trainers on each executor.", "N")
    minClusterSize = Setting[int | None](
        "minClusterSize", positive, None, "Go on with this few executors, if need be.", "N")
    maxRestarts = Setting("maxRestarts", whole, 3, "How often to recover from a failure.", "N")
    timeout = Setting(
        "timeout", seconds, 300.0,
        "How long to wait for task slots, or for a trainer that is silent or stuck. An executor "
        "may take ten times as long to fetch its files, and a trainer has at least 60 s to start.",
        "SECONDS")
    networkInterface = Setting[str | None](
        "networkInterface", text, None, "The interface, or the subnet, to talk over.", "NAME")
    portRange = Setting[tuple[int, int] | None](
        "portRange", port_range, None, "Ports for the driver and the rendezvous.", "FIRST-LAST")
    accelerator = Setting(
        "accelerator", accelerator_name, "auto",
        "Overrides the solver's solver_mode. xla is for TPUs.", "auto|cpu|cuda|xla")
    precision = Setting(
        "precision", choice("fp32", "tf32", "bf16"), "fp32",
        "tf32 and bf16 are faster where the hardware has them.", "fp32|tf32|bf16")
    compile = Setting("compile", boolean, False, "Compile the training step with torch.compile.")
    cudaGraph = Setting("cudaGraph", boolean, False, "Replay a solver's steps as CUDA graphs.")
    updateType = Setting(
        "updateType", choice("BSP", "ASP", "SSP", "SBP"), "BSP",
        "In step, asynchronous, boundedly stale, or with backup workers.", "BSP|ASP|SSP|SBP")
    staleness = Setting("staleness", whole, 3, "SSP: the most rounds of lead.", "N")
    numBackupWorkers = Setting("numBackupWorkers", whole, 1, "SBP: trainers not waited for.", "N")
    syncFrequency = Setting(
        "syncFrequency", choice("BATCH", "NBATCHES", "EPOCH"), "BATCH",
        "How often trainers exchange.", "BATCH|NBATCHES|EPOCH")
    nbatches = Setting("nbatches", positive, 8, "NBATCHES: iterations between exchanges.", "N")
    modelAvg = Setting("modelAvg", boolean, False, "Average weights, in place of updates.")
    weighting = Setting("weighting", boolean, False, "Weight trainers by their shards' sizes.")
    compression = Setting(
        "compression", choice("none", "fp16", "bf16", "powersgd"), "none",
        "Fewer bytes in each exchange.", "none|fp16|bf16|powersgd")
    connection = Setting(
        "connection", one_of(_CONNECTIONS), CONNECTION_NONE,
        "How GPUs exchange gradients. By default, the best that is there.", "ethernet|infiniband")
    lmdb_partitions = Setting(
        "lmdb_partitions", positive, 1,
        "Partitions of an LMDB, or of listed files, for test, features and makeRDD.", "N",
        default_from=lambda conf: conf.clusterSize)
    isRddPersistent = Setting(
        "persistent", boolean, False, "Persist the source's RDD, and features, on disk.")
    shuffle = Setting[bool | None](
        "noShuffle", boolean, None, "Train on records in their stored order.", switch_to=False)
    stream = Setting(
        "stream", boolean, False, "Trainers read parquet sources themselves, with no copy first.")
    cacheSize = Setting(
        "cacheSize", byte_size, 4 << 30,
        "With -stream: the disk space in which each trainer shuffles, as in 20g.", "SIZE")
    resize = Setting(
        "resize", boolean, False, "Resize images to the data layer's height and width.")
    imageRoot = Setting[str | None](
        "imageRoot", text, None, "Images to read in place of the data layer's source.", "DIR")
    labelFile = Setting[str | None](
        "labelFile", text, None, "Their label list. Without one, subfolders are classes.", "FILE")
    labelColumn = Setting[str | None](
        "labelColumn", name_or_number, None,
        "The column of labels in a list or a DataFrame: its name, or its number in a list.", "NAME")
    classes = Setting[str | None](
        "classes", text, None, "The names of the classes, one on each line, from class 0.", "FILE")
    onBadRecord = Setting(
        "onBadRecord", choice("fail", "skip"), "fail",
        "What to do with a record that cannot be used.", "fail|skip")
    transform_thread_per_device = Setting[int | None](
        "transform_thread_per_device", positive, None, "Decoding threads for each device.", "N")
    # fmt: on

    _sc: Any
    _solver_cache: dict[str, Any]

    def __init__(
        self,
        sc: Any = None,
        args: Sequence[object] | Mapping[str, object] | None = None,
        **settings: object,
    ) -> None:
        if args is None and isinstance(sc, Sequence | Mapping):
            args = sc
            sc = None
        if isinstance(args, str):
            raise SettingError('give the flags as a list, such as ["-conf", "solver.prototxt"].')
        self._sc = sc
        self._solver_cache = {}
        if args is None and not settings:
            # CaffeOnSpark's Config has this label only when it is made with no arguments.
            self.label = "label"
        if isinstance(args, Mapping):
            flags = parse_mapping(args, SETTINGS.values())
        else:
            flags = parse_flags(args or (), SETTINGS.values())
        for setting, value in flags:
            setattr(self, setting.name, value)
            if setting.name == "features":
                self.isFeature = True
        for name, value in settings.items():
            setattr(self, name, value)

    # These four import Caffe's formats on first use, so that other jobs need not load them.

    @property
    def solverParameter(self) -> "pb.SolverParameter":
        """The parsed solver. Edits take effect, and a file that has changed is read again."""
        from sparkdl.models.caffe.config_files import files_of

        return files_of(self).solver().proto

    @property
    def netParam(self) -> "pb.NetParameter":
        """The parsed net. Edits take effect, and a file that has changed is read again."""
        from sparkdl.models.caffe.config_files import files_of

        return files_of(self).train_net().definition.proto

    @property
    def train_data_layer_id(self) -> int:
        """The index of the training data layer in `netParam.layer`, or -1."""
        from sparkdl.models.caffe.config_files import train_data_layer_id

        return train_data_layer_id(self)

    @property
    def test_data_layer_id(self) -> int:
        """The index of the test data layer in `netParam.layer`, or -1."""
        from sparkdl.models.caffe.config_files import test_data_layer_id

        return test_data_layer_id(self)

    @property
    def log(self) -> logging.Logger:
        return log

    def __str__(self) -> str:
        return "\n".join(f"{name}: {getattr(self, name)}" for name in SETTINGS)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in given_settings(self).items())
        return f"Config({values})"

    def __copy__(self) -> "Config":
        """Returns a Config with the same settings, which reads its files afresh."""
        return Config(self._sc, [], **given_settings(self))

    def __deepcopy__(self, memo: object) -> "Config":
        return self.__copy__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 pickled the settings in a dict of their own, and no cache.
        attributes = {"_solver_cache": {}, **state}
        attributes |= attributes.pop("_values", {})
        vars(self).update(attributes)

    if not TYPE_CHECKING:  # Otherwise mypy would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            raise _unknown(name)

        def __setattr__(self, name: str, value: object) -> None:
            if name in _READ_ONLY:
                raise UnknownSettingError(f"Config's {name} is read-only.")
            if name not in SETTINGS and name not in ("_sc", "_solver_cache"):
                raise _unknown(name)
            super().__setattr__(name, value)
            self._after_setting(name)

    def _after_setting(self, name: str) -> None:
        if name == "protoFile":
            self._solver_cache.clear()
        other = _EXCLUDES.get(name)
        if other and getattr(self, name) and getattr(self, other):
            log.warning("isTest and isFeature exclude each other, so %s is now off.", other)
            setattr(self, other, False)


def spark_of(conf: Config) -> Any:
    """Returns the SparkContext or SparkSession that the Config was given, or None."""
    return conf._sc


def solver_cache(conf: Config) -> dict[str, Any]:
    """Returns the place for what has been read from `protoFile`. Setting that empties it.

    It is part of the Config so that a pickle keeps edits of the solver. A copy starts empty.
    """
    return conf._solver_cache


SETTINGS: dict[str, Setting[Any]] = {
    name: member for name, member in vars(Config).items() if isinstance(member, Setting)
}
#: The settings that say how trainers exchange what they learn.
SYNC_SETTINGS = (
    "updateType",
    "staleness",
    "numBackupWorkers",
    "syncFrequency",
    "nbatches",
    "modelAvg",
    "weighting",
    "compression",
)
#: The settings that say where several trainers run, and what happens when one fails.
CLUSTER_SETTINGS = (
    "clusterSize",
    "devices",
    "minClusterSize",
    "maxRestarts",
    "timeout",
    "connection",
    "networkInterface",
    "portRange",
)
_READ_ONLY = [name for name, member in vars(Config).items() if isinstance(member, property)]


def _unknown(name: str) -> UnknownSettingError:
    # Users often type a flag's name for its attribute's, such as `model` for `modelPath`.
    flagged = [each.name for each in SETTINGS.values() if each.flag == name]
    hint = suggest(name, [*SETTINGS, *_READ_ONLY])
    if flagged:
        hint = f' Did you mean "{flagged[0]}"?'
    return UnknownSettingError(f'Config has no setting "{name}".{hint}')
