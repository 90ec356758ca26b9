"""`sparkdl.launch`: runs anyone's training script on Spark's executors."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession

from sparkdl.data.shards import shard_sizes
from sparkdl.errors import SettingError
from sparkdl.gang.footprint import Footprint, Sizes
from sparkdl.gang.packages import Packages
from sparkdl.launcher.launching import Launch, Results
from sparkdl.launcher.script import Launchable
from sparkdl.launcher.settings import LaunchSettings
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.gang import GangJob
from sparkdl.spark.plain_columns import plain_columns
from sparkdl.spark.session import is_connect, session_of


def launch(
    spark: object,
    program: Launchable,
    args: Iterable[object] = (),
    *,
    data: DataFrame | None = None,
    **settings: object,
) -> Results:
    """Runs `devices` processes of a program in each of `clusterSize` Spark tasks.

    `program` is a script's path, a command as a list, or a function. `data` is shared out among
    the ranks, which read it with `sparkdl.context().rows()`.

    The settings are `distribution` ("PyTorch", "Mpi" or "TensorFlow"), `clusterSize`, `devices`,
    `parameterServers`, `checkpointDir`, `files`, `maxRestarts`, `logDir`, `timeout`, `connection`,
    `networkInterface` and `portRange`.

    Returns a list with each rank's return value. Its `history` has what the ranks have reported.
    """
    if not (is_connect(spark) or isinstance(spark, SparkSession | SparkContext)):
        raise SettingError(
            f"launch takes the SparkSession first, as in launch(spark, train), not {spark!r:.80}."
        )
    session = session_of(spark)
    if data is not None and not isinstance(data, DataFrame):
        raise SettingError(
            f"data must be a Spark DataFrame, not a {type(data).__name__} of "
            f"{type(data).__module__.partition('.')[0]}. Convert it with spark.createDataFrame."
        )
    prepared = Launch(program, args, LaunchSettings(session, settings))
    layout = prepared.layout
    cluster = Cluster.of(session)
    uses_gpus = cluster.settings.executor_gpus > 0
    job = GangJob(_least_footprint(prepared, uses_gpus), uses_gpus=uses_gpus)
    sizes = None
    with ExitStack() as stack:
        if data is not None:
            frame, columns = plain_columns(data)
            rows = stack.enter_context(closing(evaluate_once(frame, columns, None, seed=0)))
            sizes = shard_sizes(rows.train_count, layout.trainers)
            job = replace(
                job,
                rows=lambda tasks: rows.partitions(
                    tasks, layout.devices, layout.trainers, in_row_order=True
                ),
                release_rows=rows.release,
            )
        # A Connect server in local mode may be on another machine.
        is_local = cluster.settings.is_local and not is_connect(session)
        return prepared.run_on(cluster.gang(layout, job), is_local, sizes)


def _least_footprint(prepared: Launch, uses_gpus: bool) -> Footprint:
    """What the script takes is not known. It is at least what torch does with no model."""
    needed = {"psutil"}
    if prepared.script.function is not None:
        needed.add("cloudpickle")
    nothing = Sizes(model=0, job=0, checkpoint=0, computing=0)
    footprint = Footprint.of(nothing, on_gpu=uses_gpus, loading_cores=0)
    return replace(footprint, packages=Packages(frozenset(needed)))
