"""Jobs on real executors that Spark starts when tasks wait, and takes back when they are idle."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.cluster import driver, launches, tasks
from tests.cluster.tasks import wait_until
from tests.support import assert_same_weights, refusal, running, trainer_processes, write_project

pytestmark = [pytest.mark.spark, pytest.mark.slow, pytest.mark.timeout(900)]
DYNAMIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.executorIdleTimeout": "5s",
    "spark.executor.cores": "1",
}


@pytest.fixture(scope="module")
def expected(_shared_session):
    """The weights of the same fit in local mode."""
    return tasks.fit(_shared_session)


def test_from_no_executor_and_back_to_none(cluster, expected, spark):
    with closing(
        cluster.new_driver(DYNAMIC | {"spark.dynamicAllocation.maxExecutors": "2"})
    ) as app:
        app.submit(str).result()
        assert not cluster.executors()
        assert app.submit(tasks.fit).result() == expected
        wait_until(lambda: not cluster.executors())

        # The executors do see this file, but those that Spark may start later might not.
        write_project()
        assert "so it is sent to each host" in app.submit(driver.train).result()
        driver.train(spark, modelPath="local")
        assert_same_weights("m", "local")
        message = refusal(app.submit(tasks.fit, clusterSize=3).result)
        assert "need 3, have 2" in message
        assert "spark.dynamicAllocation.maxExecutors=3" in message


def test_a_launch_gets_executors_and_leaves_one_that_is_decommissioned(cluster):
    with closing(cluster.new_driver(DYNAMIC | {"spark.decommission.enabled": "true"})) as app:
        assert app.submit(launches.sum_ids).result() == ([4950, 4950], [4950])
        shown = launches.assert_resumes(
            app, lambda _: cluster.executors()[0].send_signal(signal.SIGPWR)
        )
        assert "is being decommissioned" in shown
        wait_until(lambda: not cluster.executors())


def test_fits_take_turns_and_leave_a_decommissioned_executor(cluster, expected):
    with closing(cluster.new_driver(DYNAMIC | {"spark.decommission.enabled": "true"})) as app:
        job = app.submit(driver.with_output, tasks.fit_twice_at_once, pause_s=50, timeout=40)
        both, shown = job.result()
        assert both == [expected, expected]
        assert "Restarting" not in shown

        job = app.submit(driver.with_output, tasks.fit_with_pause)
        wait_until(Path("paused").exists, job)
        leaving = cluster.executors()[0]
        leaving.send_signal(signal.SIGPWR)
        time.sleep(3)
        Path("go on").touch()
        weights, shown = job.result()
        assert weights == expected
        assert "is being decommissioned.\nRestarting from iteration" in shown
        assert "from iteration 0" not in shown
        assert shown.count("Restarting") == 1


def test_half_a_gang_is_given_back(cluster, expected):
    with (
        closing(cluster.new_driver({"spark.cores.max": "1"})) as other,
        closing(cluster.new_driver(DYNAMIC)) as app,
    ):
        other.submit(str).result()
        wait_until(cluster.executors)
        (others_executor,) = cluster.executors()
        job = app.submit(driver.with_output, tasks.fit, timeout=30)
        wait_until(lambda: len(cluster.executors()) == 2, job)
        wait_until(lambda: cluster.executors() == [others_executor], job)
        assert not trainer_processes()
        other.close()
        weights, shown = job.result()
    assert weights == expected
    assert "1 task of 2 did not start within 30 s" in shown
    assert "Leaving the task slots to other jobs" in shown


def test_speculation_starts_no_second_trainer(cluster):
    speculating = {
        "spark.speculation": "true",
        "spark.speculation.task.duration.threshold": "5s",
        "spark.dynamicAllocation.minExecutors": "2",
    }
    with closing(cluster.new_driver(DYNAMIC | speculating)) as app:
        job = app.submit(driver.with_output, tasks.fit_until_speculated)
        wait_until(Path("paused").exists, job)
        below = psutil.Process().children(recursive=True)
        # A trainer's forks are in its process group.
        trainers = {os.getpgid(each.pid) for each, _ in running("sparkdl.gang.worker", below)}
        Path("go on").touch()
        shown = job.result()[1]
    assert len(trainers) == 1
    assert "Restarting" not in shown
