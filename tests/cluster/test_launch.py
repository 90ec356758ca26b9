"""Unchanged scripts on two real executors, whose Python has neither sparkdl nor the scripts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cluster import launches
from tests.cluster.conftest import EXECUTOR, ROOT
from tests.launcher.launching import SCRIPTS
from tests.support import running

pytestmark = [pytest.mark.spark, pytest.mark.slow, pytest.mark.timeout(900)]
TENSORFLOW = "tensorflow-cpu==2.22.1"


@pytest.fixture(scope="module")
def tensorflow_python():
    """TensorFlow needs older packages than the pinned ones, so it has an environment of its own."""
    folder = ROOT / "build" / "tensorflow"
    if not (folder / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([folder / "bin/pip", "install", "-q", TENSORFLOW], check=True, env=environment)
    return folder / "bin" / "python"


def assert_learned(shown):
    assert "[rank 0] slope 3.00" in shown
    assert "[rank 1] slope 3.00" in shown


@pytest.mark.parametrize(
    ("script", "distribution", "checkpoint"),
    [
        ("ddp.py", "PyTorch", None),
        ("with_mpi4py.py", "Mpi", None),
        (
            "with_lightning.py",
            "PyTorch",
            "lightning_logs/version_0/checkpoints/epoch=39-step=40.ckpt",
        ),
        ("with_transformers.py", "PyTorch", "checkpoint-40/trainer_state.json"),
    ],
)
def test_a_script_trains(cluster, script, distribution, checkpoint):
    settings = {"distribution": distribution, "checkpointDir": "runs"}
    assert_learned(cluster.submit(launches.launch, SCRIPTS / script, **settings).result())
    assert not checkpoint or Path("runs", checkpoint).exists()


def test_lightning_keeps_its_best_and_its_last_checkpoint_through_a_restart(cluster):
    script = SCRIPTS / "resuming_lightning.py"
    shown = cluster.submit(launches.launch, script, checkpointDir="kept").result()
    assert "Restarting from 2 files" in shown
    assert sorted(os.listdir("kept")) == ["epoch=0-step=1.ckpt", "last.ckpt"]
    assert torch.load("kept/last.ckpt")["global_step"] == 6


def test_tensorflow_trains_in_another_python(cluster, tensorflow_python):
    # This cluster's Python has its packages on PYTHONPATH, which -E ignores.
    command = [tensorflow_python, "-E", "with_tensorflow.py"]
    files = [SCRIPTS / "with_tensorflow.py", SCRIPTS / "line_data.py"]
    job = cluster.submit(launches.launch, command, files=files, distribution="TensorFlow")
    assert_learned(job.result())


def test_tensorflows_parameter_server_holds_a_variable(cluster, tensorflow_python):
    Path("servers.py").write_text(
        "import tensorflow.compat.v1 as tf\n"
        "tf.disable_eager_execution()\n"
        "found = tf.distribute.cluster_resolver.TFConfigClusterResolver()\n"
        "server = tf.train.Server(found.cluster_spec(), found.task_type, found.task_id)\n"
        "if found.task_type == 'ps':\n"
        "    server.join()\n"
        "with tf.device('/job:ps/task:0'):\n"
        "    count = tf.Variable(41 + found.task_id, name=f'count{found.task_id}')\n"
        "options = tf.ConfigProto(device_filters=['/job:ps'])\n"
        "with tf.Session(server.target, config=options) as session:\n"
        "    session.run(count.initializer)\n"
        "    print('count', session.run(count.assign_add(1)))\n"
    )
    command = [tensorflow_python, "-E", "servers.py"]
    job = cluster.submit(launches.launch, command, distribution="tensorflow", parameterServers=1)
    assert "[rank 0] count 42" in job.result()
    assert "[rank 1] count 43" in job.result()


def test_ranks_have_their_rows_and_the_gpus_that_spark_has_granted(cluster):
    assert cluster.submit(launches.sum_ids).result() == ([4950, 4950], [4950])
    # Each executor has been granted the first of its worker's two.
    assert cluster.submit(launches.granted_gpus).result() == ["4", "4"]


def kill_executor(process):
    ((executor, _),) = running(EXECUTOR, process.parents())
    executor.kill()


@pytest.mark.parametrize("kill", [lambda process: process.kill(), kill_executor])
def test_a_killed_rank_or_executor_resumes_from_the_checkpoint(cluster, kill):
    launches.assert_resumes(cluster, kill)


def test_spark_submit_fails_with_the_scripts_status(cluster):
    cluster.end_driver()
    Path("sent.txt").write_text("3")
    Path("code").mkdir()
    Path("code/fails.py").write_text("raise SystemExit(int(open('sent.txt').read()))")
    command = ["spark-submit", "--master", cluster.url, "--executor-memory", "600m"]
    command += ["--files", "sent.txt", ROOT / "sparkdl_main.py"]
    command += ["launch", "-clusterSize", "2", "code/fails.py"]
    environment = os.environ | {
        "PYSPARK_PYTHON": str(cluster.python),
        "PYSPARK_DRIVER_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "exited with status 3" in ended.stdout
    assert ended.returncode == 3
