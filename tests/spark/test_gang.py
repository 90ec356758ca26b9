"""What only Spark's gang does. The rest is tested on the local one, in tests/gang."""

import os
import signal
import threading
from contextlib import closing
from pathlib import Path

import pytest
from py4j.protocol import Py4JJavaError

from sparkdl import Config
from sparkdl.data.shards import Shard
from sparkdl.errors import DiskFull, SparkdlError
from sparkdl.gang.failures import RetryableError
from sparkdl.gang.footprint import Footprint
from sparkdl.gang.gang import Layout
from sparkdl.report.events import Note
from sparkdl.spark.cluster import Cluster
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.failures import explain, explain_gang_failure
from sparkdl.spark.gang import GangJob
from sparkdl.spark.session import scratch_folder
from tests.gang.programs import Recorder, hang, wait_until
from tests.support import refusal, trainer_processes


def make_gang(spark, rows=None):
    layout = Layout.of(Config(clusterSize=2), 1 << 20)
    return Cluster.of(spark).gang(layout, GangJob(Footprint(1, 1, 1), rows))


def test_a_killed_task_is_tried_again_and_leaves_no_shard_and_no_broadcast(spark, capsys):
    def program(worker, attempt):
        worker.send(Note(worker.shards))
        if attempt == 1:
            if worker.rank == 1:
                threading.Timer(0.2, os.kill, [os.getppid(), signal.SIGKILL]).start()
            hang()
        shard = Shard.open(worker.shards, "train", worker.rank)
        worker.meet({"rows": len(shard)})

    rows = evaluate_once(spark.range(11), {"id": "id"}, None, 1)
    files = set(Path(scratch_folder(spark.sparkContext)).iterdir())
    client = Recorder(program)
    with closing(rows):
        assert make_gang(spark, lambda tasks: rows.partitions(tasks, 1, 2)).run(client)
    assert client.meetings == [[{"rows": 6}, {"rows": 5}]]
    assert "Restarting from the last mark (restart 1 of 3)" in capsys.readouterr().err
    assert len(client.notes) >= 3
    wait_until(lambda: not any(map(os.path.exists, client.notes)))
    assert set(Path(scratch_folder(spark.sparkContext)).iterdir()) <= files


def test_a_job_that_the_user_cancels_is_not_tried_again(spark):
    def program(worker, attempt):
        worker.meet({})
        hang()

    client = Recorder(program)
    client.meet = lambda facts: spark.sparkContext.cancelAllJobs() or {}
    assert "cancelled" in refusal(make_gang(spark).run, client)
    assert client.rewinds == 0
    wait_until(lambda: not trainer_processes())


@pytest.mark.parametrize(
    ("java_class", "message", "anywhere", "in_a_gang"),
    [
        ("java.io.IOException", "No space left on device", DiskFull, DiskFull),
        ("org.apache.hadoop.hdfs.protocol.DSQuotaExceededException", "full", DiskFull, DiskFull),
        ("java.io.EOFException", "cut short", RetryableError, RetryableError),
        ("java.lang.IllegalStateException", "unforeseen", SparkdlError, RetryableError),
    ],
)
def test_the_type_of_a_java_failure(spark, java_class, message, anywhere, in_a_gang):
    jvm = spark.sparkContext._jvm
    cause = getattr(jvm, java_class)(message)
    error = Py4JJavaError("failed", jvm.org.apache.spark.SparkException("Job aborted", cause))
    assert type(explain(error, "read")) is anywhere
    assert type(explain_gang_failure(error)) is in_a_gang


def test_a_failure_that_never_reached_the_jvm_is_not_tried_again():
    assert type(explain_gang_failure(TypeError("cannot pickle it"))) is SparkdlError
