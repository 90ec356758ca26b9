"""Fits over a Connect server, which is a process of its own with real executors."""

import os
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from sparkdl.spark.compat import IS_SPARK_3
from tests.cluster import driver, large_models, launches, over_connect, tasks
from tests.cluster.conftest import Driver, end_all
from tests.cluster.tasks import wait_until
from tests.models.text.tiny import write_bert, write_gpt
from tests.support import running, trainer_processes, write_project

pytestmark = [
    pytest.mark.spark,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(IS_SPARK_3, reason="fitting over Connect needs Spark 4.0"),
]


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    """Its URL. Neither its Python nor the executors' has sparkdl."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder = tmp_path_factory.mktemp("server")
    settings = driver.usual_settings(folder) | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.cores.max": 2,
    }
    command = ["spark-submit", "--master", cluster.url]
    command += [word for name, value in settings.items() for word in ("--conf", f"{name}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PYSPARK_PYTHON": str(cluster.python), "SPARK_LOCAL_IP": "127.0.0.1"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, "spark-internal"], cwd=folder, env=environment, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: process.poll() is not None or accepts(port))
        yield f"sc://127.0.0.1:{port}"
    finally:
        end_all([process])


@pytest.fixture(scope="module")
def client(server):
    with closing(Driver(driver.connect, server)) as made:
        yield made


@pytest.fixture(scope="module")
def expected(_shared_session):
    return tasks.fit(_shared_session)


def relays():
    below = psutil.Process().children(recursive=True)
    return [process for process, _ in running("sparkdl.gang.relay", below)]


@pytest.fixture(autouse=True)
def _nothing_is_left():
    yield
    wait_until(lambda: not trainer_processes() and not relays())


def test_a_fit_that_takes_every_slot_reports_to_a_client_that_listens_on_no_port(client, expected):
    job = client.submit(driver.with_output, over_connect.fit_and_look_around)
    (weights, epochs, ports), shown = job.result()
    assert weights == expected
    assert epochs == list(range(1, 9))
    assert not ports
    assert "loss" in shown


@pytest.mark.parametrize(
    "function",
    [
        over_connect.fit_torch_estimator,
        over_connect.fit_image_classifier,
        over_connect.fit_on_shards,
        over_connect.fit_text_classifier,
        over_connect.fit_text_generator,
        over_connect.cross_validate,
        over_connect.search,
    ],
)
def test_the_result_is_that_of_a_classic_session(client, cluster, spark, monkeypatch, function):
    write_bert("bert")
    write_gpt("gpt")
    # The executors' trainers have one thread each.
    monkeypatch.setattr("sparkdl.spark.classic_cluster.usable_cores", lambda: 1)
    assert client.submit(function).result() == function(spark)


@pytest.mark.parametrize("victim", ["trainer", "executor", "relay"])
def test_a_fit_recovers(client, cluster, expected, victim):
    job = client.submit(driver.with_output, tasks.fit_with_pause, recoveryInterval=0.01)
    wait_until(Path("paused").exists, job)
    processes = {"trainer": trainer_processes, "executor": cluster.executors, "relay": relays}
    processes[victim]()[0].kill()
    Path("go on").touch()
    weights, shown = job.result()
    assert weights == expected
    assert shown.count("Restarting from iteration") == 1
    assert "from iteration 0" not in shown


def test_a_launch_has_its_rows_and_outlives_an_executor(client, cluster):
    assert client.submit(launches.sum_ids).result() == ([4950, 4950], [4950])
    launches.assert_resumes(client, lambda _: cluster.executors()[0].kill())


def test_an_interrupted_fit_goes_on_from_the_clients_checkpoint(client, expected):
    assert "Fit again to go on" in client.submit(over_connect.fit_until_interrupted).result()
    job = client.submit(driver.with_output, tasks.fit, checkpointDir="checkpoints")
    weights, shown = job.result()
    assert weights == expected
    assert "Resuming from the checkpoint" in shown


def test_a_fit_that_is_cancelled_by_its_tag_is_not_tried_again(client):
    message, shown = client.submit(driver.with_output, over_connect.fit_until_cancelled).result()
    assert "cancel" in message.lower()
    assert "Restarting" not in shown


def test_a_pipeline_that_is_saved_on_two_disks_is_announced(client, tmp_path):
    assert not client.submit(over_connect.save_pipeline, str(tmp_path / "shared")).result()
    # A relative path is in another folder on the server.
    shown = client.submit(over_connect.save_pipeline, "apart").result()
    assert "Spark has saved the rest of apart on the Connect server" in shown


def test_what_cannot_work_is_refused_in_our_words(client):
    write_project()
    rdd, caffe, checkpoints, pipeline, slots = client.submit(over_connect.refusals).result()
    assert rdd.startswith("makeRDD needs a SparkContext")
    assert caffe.startswith("CaffeOnSpark needs a SparkContext")
    assert checkpoints.startswith("cannot list or write viewfs://test/d/checkpoints")
    assert pipeline.startswith("cannot save viewfs://test/d/pipeline, since")
    assert "has left that folder incomplete" in pipeline
    assert "need 3, have 2" in slots


def test_the_trainers_end_with_a_client_that_is_killed(server, client):
    with closing(Driver(driver.connect, server)) as doomed:
        job = doomed.submit(tasks.fit_with_pause, timeout=30)
        wait_until(Path("paused").exists, job)
    assert trainer_processes()
    shown = client.submit(driver.with_output, tasks.fit).result()[1]
    assert "a killed one keeps them until its timeout has passed" in shown
    wait_until(lambda: not trainer_processes())


def test_streaming_takes_the_endpoint_and_says_that_it_lacks_the_keys(client):
    access, shown = client.submit(driver.with_output, over_connect.access_to_a_bucket).result()
    assert (access.endpoint, access.access_key) == ("http://127.0.0.1:1", None)
    assert "their own AWS credentials" in shown


def test_a_large_model_is_sharded_and_its_workers_map_one_copy(client):
    (source,) = client.submit(large_models.sources_of, large_models.Large).result()
    assert source
