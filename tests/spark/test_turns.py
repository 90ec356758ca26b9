"""Fits that wait: for their turn, for tasks that do not come, and for their rows."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from pyspark.sql import functions as F

from sparkdl import Config
from sparkdl.gang.failures import NoSlots, PartialGang
from sparkdl.gang.footprint import Footprint
from sparkdl.gang.gang import Layout
from sparkdl.report import waiting
from sparkdl.spark import gang_tasks
from sparkdl.spark.classic_cluster import ClassicCluster
from sparkdl.spark.evaluated import evaluate_once
from sparkdl.spark.gang import GangJob
from sparkdl.spark.gang_tasks import GangTasks, ProfileUnmet, SlotsTaken, StartLimits
from sparkdl.spark.jobs import TaskCounts
from sparkdl.spark.turns import Turns
from tests.gang.programs import Clock, Recorder, wait_until


@contextmanager
def another_fit(turns, when=lambda: True):
    entered = threading.Event()
    leave = threading.Event()

    def fit():
        with turns.busy(), turns.busy(when):
            # So it is when a fit reads its rows again for a restart.
            with turns.busy():
                pass
            entered.set()
            leave.wait()

    thread = threading.Thread(target=fit)
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        leave.set()
        thread.join()


def test_only_another_threads_fit_that_is_not_waiting_counts_as_busy():
    turns = Turns()
    with turns.busy():
        assert not turns.busy_others()
        with another_fit(turns):
            assert turns.busy_others()
        with another_fit(turns, when=lambda: False):
            assert not turns.busy_others()


def test_gangs_gather_one_at_a_time_unless_one_gives_up():
    turns = Turns()

    def gather(give_up=bool):
        with turns.gathering(give_up):
            return True

    with ThreadPoolExecutor() as pool:
        with turns.gathering(bool):
            second = pool.submit(gather)
            assert pool.submit(gather, lambda: True).result()
            time.sleep(0.2)
            assert not second.done()
        assert second.result()


class Gathering:
    """Three tasks with a timeout of 100 s, of which Spark runs as many as a test says."""

    def __init__(self, barrier=False, profile_s=None):
        self.turns = Turns()
        self._clock = Clock()
        self._running = 0
        jobs = SimpleNamespace(
            counts=lambda: TaskCounts(3, 0, self._running),
            running_tasks=lambda: self._running,
            lacks_executors=bool,
            may_have_other_clients=bool,
            others_are_running=bool,
        )
        stage = SimpleNamespace(ended=socket.socket, jobs=jobs, is_crowded_out=lambda: True)
        cluster = SimpleNamespace(allows_barrier=barrier, turns=self.turns)
        limits = StartLimits(tasks=3, timeout_s=100, profile_s=profile_s, recovering=False)
        self._tasks = GangTasks(cluster, stage, limits, bool, self._clock)

    def wait(self, seconds, joined, running):
        self._running = running
        for _ in range(seconds):
            self._clock.now += 1
            self._tasks.check_start(joined, "some ranks")


def test_a_gang_that_holds_no_slot_waits_for_its_rows_and_its_turn_without_a_limit(capsys):
    gang = Gathering(barrier=True)
    gang.wait(2000, joined=0, running=1)
    assert (
        "to send the rows to the trainers: 0 of 3 tasks done, 1 running." in capsys.readouterr().err
    )
    with another_fit(gang.turns):
        gang.wait(2000, joined=0, running=0)
    assert "another fit of this session has the task slots" in capsys.readouterr().err
    gang.wait(100, joined=0, running=0)
    with pytest.raises(NoSlots, match="3 tasks of 3 did not start within 100 s"):
        gang.wait(10, joined=0, running=0)


def test_half_a_gang_is_held_for_one_timeout_after_its_last_task_came():
    gang = Gathering()
    gang.wait(100, joined=1, running=1)
    gang.wait(100, joined=2, running=2)
    with pytest.raises(PartialGang) as raised:
        gang.wait(10, joined=2, running=2)
    assert raised.value.started == 2


def test_half_a_gang_steps_back_for_another_fit():
    gang = Gathering()
    with another_fit(gang.turns), pytest.raises(SlotsTaken):
        gang.wait(110, joined=1, running=1)


def test_tasks_that_spark_has_started_may_take_ten_timeouts():
    gang = Gathering(profile_s=20)
    gang.wait(1000, joined=1, running=3)
    with pytest.raises(NoSlots, match="within 1000 s"):
        gang.wait(10, joined=1, running=3)


def test_a_profile_is_given_up_sooner():
    with pytest.raises(ProfileUnmet):
        Gathering(profile_s=20).wait(30, joined=0, running=0)


@pytest.mark.parametrize("barrier", [True, False])
def test_gangs_that_outlast_the_timeout_take_turns(spark, monkeypatch, barrier):
    monkeypatch.setattr(ClassicCluster, "allows_barrier", barrier)
    monkeypatch.setattr(gang_tasks, "CAUSE_WAIT_S", 0)
    layout = Layout.of(Config(clusterSize=3, timeout=2, maxRestarts=0), 1 << 20)
    order = []

    class Slow(Recorder):
        def meet(self, facts):
            order.append(self)
            if len(order) == 1:
                time.sleep(4.5)
            return {}

    def run(client):
        return ClassicCluster(spark).gang(layout, GangJob(Footprint(1, 1, 1))).run(client)

    clients = [Slow(lambda worker, attempt: worker.meet({})) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run, clients[0])
        wait_until(lambda: order or first.done())
        second = pool.submit(run, clients[1])
        assert first.result()
        assert second.result()
    assert order == clients


def test_the_driver_says_how_far_spark_has_read_the_frame(spark, monkeypatch, capsys):
    monkeypatch.setattr(waiting, "FIRST_REMINDER_S", 0.25)
    monkeypatch.setattr(waiting, "_LONGEST_SILENCE_S", 0.25)
    pause = F.expr("java_method('java.lang.Thread', 'sleep', 2500 + id * 2500)")
    frame = spark.range(0, 2, 1, 2).select(pause.alias("x"))
    with closing(evaluate_once(frame, {"x": "x"}, None, 0)):
        shown = capsys.readouterr().err
    assert "Waiting for Spark to read the DataFrame: 0 of 2 tasks done, 2 running." in shown
    assert "Waiting for Spark to read the DataFrame: 1 of 2 tasks done, 1 running." in shown
