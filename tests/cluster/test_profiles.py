"""Resource profiles, on workers that have two cores and two GPUs each."""

from contextlib import closing
from pathlib import Path

import pytest

from sparkdl.spark.compat import IS_SPARK_3
from tests.cluster import driver, tasks
from tests.cluster.tasks import wait_until
from tests.cluster.test_dynamic_allocation import DYNAMIC
from tests.support import trainer_processes, write_project

pytestmark = [pytest.mark.spark, pytest.mark.slow, pytest.mark.timeout(900)]
WORKER_CORES = 2
NO_GPUS = {"spark.executor.resource.gpu.amount": None, "spark.task.resource.gpu.amount": None}
TWO_CORES = NO_GPUS | {"spark.executor.cores": "2"}


@pytest.mark.parametrize(
    ("amount", "granted"),
    # Spark 3.5 counts a profile's GPUs in shares, and grants both shares of the first GPU.
    [("1", ["4", "5"]), ("0.5", ["4"] if IS_SPARK_3 else ["4", "5"])],
)
def test_tasks_get_their_executors_cores_and_a_gpu_for_each_trainer(cluster, amount, granted):
    settings = {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": amount}
    with closing(cluster.new_driver(settings)) as app:
        job = app.submit(tasks.fit_with_pause, clusterSize=1, devices=2)
        wait_until(Path("paused").exists, job)
        visible = trainer_processes()[0].environ()["CUDA_VISIBLE_DEVICES"]
        Path("go on").touch()
        assert sorted(visible.split(",")) == granted
        job.result()

        write_project(max_iter=2)
        shown = app.submit(driver.train).result()
        assert "2 CPU trainers, 2 threads each" in shown
        assert "spark.task.cpus" not in shown


def test_under_dynamic_allocation_each_task_gets_an_executor_of_its_own(cluster):
    gpus = {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": "1"}
    with closing(cluster.new_driver(DYNAMIC | TWO_CORES | gpus)) as app:
        write_project(max_iter=2)
        for _ in range(2):
            assert "2 CPU trainers, 2 threads each" in app.submit(driver.train).result()
        # The second job has reused the profile, and so its executors.
        assert app.submit(driver.executor_gpus_by_profile).result() == [2, 2]


def test_a_profile_that_finds_no_room_is_given_up(cluster):
    """The executors that Spark keeps take all the workers, and a profile needs new ones."""
    kept = {"spark.dynamicAllocation.minExecutors": "2"}
    with closing(cluster.new_driver(DYNAMIC | TWO_CORES | kept)) as app:
        shown = app.submit(driver.with_output, tasks.fit, epochs=1, timeout=20).result()[1]
    assert "Spark found no room within 20 s for tasks with 2 cores each" in shown
    assert "2 CPU trainers, 1 thread each" in shown
    assert "Restarting" not in shown
