"""What the tests have a driver process do."""

import io
import os
import signal
from contextlib import redirect_stderr

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkdl import CaffeOnSpark, Config, DataSource
from sparkdl.cli.job import run_job
from sparkdl.config.storage import storage_of_config


def usual_settings(folder):
    return {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.executor.memory": "600m",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
        "spark.sql.shuffle.partitions": "2",
        "spark.hadoop.fs.viewfs.mounttable.test.link./d": f"file://{folder}",
    }


def start(url, python, folder, settings):
    """A setting of None takes the usual one away."""
    os.environ.update(PYSPARK_PYTHON=python, SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_DIRS=folder)
    os.chdir(folder)
    settings = {name: each for name, each in (usual_settings(folder) | settings).items() if each}
    SparkSession.builder.master(url).config(map=settings).getOrCreate()


def connect(url):
    SparkSession.builder.remote(url).getOrCreate()


def call(folder, function, args, options):
    os.chdir(folder)
    try:
        with redirect_stderr(shown := io.StringIO()):
            result = function(SparkSession.active(), *args, **options)
    except PySparkException as error:
        # These cannot be unpickled, which would end this process.
        raise AssertionError(str(error)) from error
    return shown.getvalue() if result is None else result


def with_output(session, function, *args, **options):
    """Returns both what the function returns and what it shows."""
    with redirect_stderr(shown := io.StringIO()):
        return function(session, *args, **options), shown.getvalue()


def train(session, **settings):
    conf = Config(
        session, **({"protoFile": "solver.prototxt", "modelPath": "m", "clusterSize": 2} | settings)
    )
    CaffeOnSpark(session).train(DataSource(session).getSource(conf, True))


def command(session, line):
    run_job(session, Config(session, line.split()))


def die_while_writing(session, name, **settings):
    """As if the power failed between writing that file and renaming it."""
    rename = os.replace

    def replace(draft, target):
        if os.fspath(target).endswith(name):
            os.kill(session.sparkContext._gateway.proc.pid, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        rename(draft, target)

    os.replace = replace
    train(session, **settings)


def withhold_executor(session):
    """Has the master give this application one executor, and replace no other."""
    scala = session.sparkContext._jsc.sc()
    return scala.killExecutor(scala.getExecutorIds().head())


def executor_gpus_by_profile(session):
    profiles = session.sparkContext._jsc.sc().statusStore().resourceProfileInfo()
    resources = [profiles.apply(each).executorResources() for each in range(profiles.size())]
    return [each.apply("gpu").amount() for each in resources]


def upload(session, folder):
    storage_of_config(Config(session)).upload(os.getcwd(), folder)
