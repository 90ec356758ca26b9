"""Jobs on real executor JVMs, which lack sparkdl and see none of the driver's files."""

import socket
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from sparkdl import Net
from tests.cluster import driver, large_models, tasks
from tests.cluster.tasks import wait_until
from tests.models.caffe.inputs.test_sources import IMAGES, LABELS, write_folders
from tests.spark import lacking
from tests.support import (
    DROPOUT_BODY,
    assert_same_weights,
    data_layer,
    refusal,
    trainer_processes,
    write_project,
)

pytestmark = [pytest.mark.spark, pytest.mark.slow]
#: This is another folder in each process.
PRIVATE = "/proc/self/cwd"
AUGMENTED = "scale: 0.01 mean_value: 100 crop_size: 7 mirror: true"


def write_job(**solver):
    write_project(
        data_layer(f"{PRIVATE}/db", transform=AUGMENTED),
        DROPOUT_BODY,
        **({"max_iter": 400, "base_lr": 0.002} | solver),
    )


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    """The model's bytes, and what the driver showed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("unbroken"))
        write_job()
        shown = cluster.submit(driver.train).result()
        return Path("m").read_bytes(), shown


def test_the_lmdb_is_sent_and_resources_are_checked(unbroken):
    assert "so it is sent to each host" in unbroken[1]
    assert "Add --conf spark.executor.memoryOverhead=1280m" in unbroken[1]


@pytest.mark.parametrize("job", [lacking.fit, lacking.transform])
def test_a_survey_names_all_the_packages_that_the_executors_lack(cluster, job):
    message = refusal(cluster.submit(job).result)
    # A slot's own check would begin with "training failed".
    assert message.startswith(f"{sys.executable} on {socket.gethostname()} {lacking.LACKS}")


def test_too_few_slots(cluster, unbroken):
    write_job()
    message = refusal(cluster.submit(driver.train, clusterSize=4, timeout=1).result)
    assert "need 4, have 2" in message
    assert "spark.cores.max=4" in message


def test_a_run_survives_a_killed_executor(cluster, unbroken):
    write_job(snapshot=50)
    job = cluster.submit(driver.train)
    wait_until(Path("snap_iter_50.solverstate").exists, job)
    # Spark has granted each task one of the two GPUs that its worker pretends to have.
    assert trainer_processes()[0].environ()["CUDA_VISIBLE_DEVICES"] in ("4", "5")
    cluster.executors()[0].kill()
    assert "restart 1 of 3" in job.result()
    assert Path("m").read_bytes() == unbroken[0]
    wait_until(lambda: not trainer_processes())


def test_a_task_on_a_shuffled_frame_survives_a_killed_executor(cluster):
    weights, epochs, error = cluster.submit(tasks.fit_and_score).result()
    assert epochs == list(range(1, 9))
    assert error < 0.15
    recovered = cluster.submit(tasks.fit_and_score, cluster.executors()[0].pid).result()
    # The restart has repeated some epochs.
    assert len(recovered[1]) > 8
    assert recovered[0] == weights


def test_features_of_a_private_folder_reach_the_drivers_disk(cluster, unbroken):
    write_job()
    write_folders()
    Path("m").write_bytes(unbroken[0])
    flags = f"-imageRoot {PRIVATE}/photos -output {PRIVATE}/out -outputFormat parquet"
    cluster.submit(
        driver.command, f"-conf solver.prototxt -model m -features ip -lmdb_partitions 2 {flags}"
    ).result()
    rows = pq.read_table("out").sort_by("SampleID")["ip"].to_pylist()
    images = IMAGES[LABELS.argsort(kind="stable"), :, :7, :7]
    expected = Net("net.prototxt", "m")({"data": (images - 100.0) * 0.01}, ["ip"])["ip"]
    np.testing.assert_allclose(rows, expected.detach(), atol=1e-5)


def test_every_path_on_a_hadoop_file_system(cluster, unbroken):
    remote = "viewfs://test/d/project"
    write_job()
    write_project(
        data_layer(f"{remote}/db", transform=AUGMENTED),
        DROPOUT_BODY,
        net=f'"{remote}/net.prototxt"',
        max_iter=400,
        base_lr=0.002,
        snapshot=390,
    )
    cluster.submit(driver.upload, remote).result()
    job = f"-conf {remote}/solver.prototxt -model {remote}/m -clusterSize 2 -train -snapshot latest"
    cluster.submit(driver.command, job).result()
    (cluster.folder / "project/snap_iter_400.solverstate").unlink()
    shown = cluster.submit(
        driver.command, f"{job} -features ip -output {remote}/out -outputFormat parquet"
    ).result()
    assert "10 iterations from iteration 390" in shown
    assert_same_weights(cluster.folder / "project/m", unbroken[0])
    assert pq.read_table(cluster.folder / "project/out").num_rows == 29


def test_fewer_executors_keep_the_global_batch(cluster, unbroken, request):
    # The executor stays withheld for as long as this driver lives.
    request.addfinalizer(cluster.end_driver)
    write_job(snapshot=50)
    assert cluster.submit(driver.withhold_executor).result()
    wait_until(lambda: len(cluster.executors()) == 1)
    shown = cluster.submit(driver.train, minClusterSize=1, timeout=15).result()
    assert "going on with 1 executor in place of 2" in shown
    assert_same_weights("m", unbroken[0], 1e-4)


def test_a_driver_killed_during_a_snapshot_resumes_from_the_one_before(cluster, unbroken):
    write_job(snapshot=100)
    with pytest.raises(BrokenProcessPool):
        cluster.submit(driver.die_while_writing, "snap_iter_200.solverstate").result()
    wait_until(lambda: not trainer_processes())
    assert list(Path().glob(".sparkdl-*"))
    cluster.end_driver()
    shown = cluster.submit(driver.train, snapshotStateFile="latest").result()
    assert "from iteration 100" in shown
    assert Path("m").read_bytes() == unbroken[0]


def test_large_models_are_sharded_and_two_executors_of_a_host_map_one_copy(cluster):
    assert all(cluster.submit(large_models.sources_of, large_models.Large).result())
    (source,) = cluster.submit(large_models.sources_of, large_models.Larger).result()
    assert source
