"""Runs the tasks' side of sharding, and looks at what Spark has stored."""

import tempfile
from pathlib import Path

from pyspark import TaskContext

from sparkdl.data.shards import Shard
from sparkdl.spark.session import prepare_workers
from sparkdl.spark.sharding import write_shards


def written_shards(partitions):
    """The shards by name and virtual rank, and likewise the task that wrote each."""
    root = Path(tempfile.mkdtemp(dir=Path.cwd()))

    def write(batches):
        write_shards(batches, str(root / str(TaskContext.get().partitionId())))
        return iter(())

    prepare_workers(partitions.sparkSession.sparkContext)
    partitions.mapInArrow(write, "none int").collect()
    shards = {}
    tasks = {}
    for path in root.glob("*/*.arrow"):
        name, rank = path.stem.split("-")
        assert (name, int(rank)) not in shards
        shards[name, int(rank)] = Shard.open(str(path.parent), name, int(rank))
        tasks[name, int(rank)] = int(path.parent.name)
    return shards, tasks


def stored_rdds(spark):
    return set(spark.sparkContext._jsc.getPersistentRDDs())


def lose_blocks(spark, rdd):
    """Does what the loss of executors would: the blocks go, and the scheduler finds that out."""
    spark.sparkContext._jsc.sc().unpersistRDD(rdd, True)
    spark.range(1, numPartitions=1).collect()
