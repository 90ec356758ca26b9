"""What a gang asks for and what it refuses, from Spark's settings alone."""

from types import SimpleNamespace

import pytest

from sparkdl import Config
from sparkdl.gang.footprint import Footprint
from sparkdl.gang.gang import Layout
from sparkdl.spark.capacity import most_slots, wait_for_slots
from sparkdl.spark.gang import GangJob
from sparkdl.spark.gang_resources import GangResources
from sparkdl.spark.resources import TaskResources
from sparkdl.spark.settings import SparkSettings
from tests.support import refusal

DYNAMIC = "dynamicAllocation.enabled=true"
GPUS = "executor.resource.gpu.amount=4"


def settings_of(master, words=""):
    pairs = (word.split("=") for word in words.split())
    return SparkSettings({"spark.master": master} | {f"spark.{key}": each for key, each in pairs})


def cluster_of(master, words="", executors=None):
    """With no `executors`, they cannot be counted, as over Connect or under dynamic allocation."""
    return SimpleNamespace(
        settings=settings_of(master, words),
        allows_profiles=True,
        task_slots=lambda: None,
        executors=lambda: executors,
        age_s=lambda: 1000,
    )


def chosen(cluster, tasks, devices=1, cores=None, **job):
    layout = Layout.of(Config(clusterSize=tasks, devices=devices, timeout=0.01), 1, cores)
    resources = GangResources(cluster, layout, GangJob(Footprint(1, 1, 1), **job))
    resources.choose(tasks, recovering=False, give_up=bool)
    return resources


@pytest.mark.parametrize(
    ("master", "words", "slots"),
    [
        ("yarn", "", 2),
        ("yarn", "executor.instances=3 executor.cores=8 task.cpus=3", 6),
        ("yarn", f"{DYNAMIC} executor.instances=3", None),
        ("k8s://https://host", f"{DYNAMIC} dynamicAllocation.maxExecutors=5 executor.cores=2", 10),
        ("yarn", f"executor.cores=8 {GPUS} task.resource.gpu.amount=2", 4),
        ("spark://host", "", None),
        ("", "executor.cores=4", None),
        ("spark://host", "cores.max=7", 7),
        ("spark://host", "cores.max=7 executor.cores=3", 6),
        ("local-cluster[2, 4, 1024]", "executor.cores=3", 6),
    ],
)
def test_the_most_slots_that_the_settings_allow(master, words, slots):
    assert most_slots(settings_of(master, words)) == slots


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("2min", 120), ("1500ms", 1.5)])
def test_the_idle_timeout_has_sparks_units(text, seconds):
    settings = settings_of("yarn", f"dynamicAllocation.executorIdleTimeout={text}")
    assert settings.idle_timeout_s == seconds


def test_dynamic_allocation_waits_for_no_executor_but_refuses_what_can_never_start(capsys):
    def tasks(words, least=4):
        cluster = cluster_of("yarn", f"{DYNAMIC} {words}")
        return wait_for_slots(cluster, 4, least, 300, recovering=False, give_up=bool)

    assert tasks("") == 4
    capped = "dynamicAllocation.maxExecutors=3"
    assert "--conf spark.dynamicAllocation.maxExecutors=4" in refusal(tasks, capped)
    assert tasks(capped, least=2) == 3
    assert "going on with 3 executors in place of 4" in capsys.readouterr().err
    halved = "dynamicAllocation.executorAllocationRatio=0.5"
    assert "Spark would ask for only 2" in refusal(tasks, halved)
    assert tasks(f"{halved} executor.cores=4") == 4
    assert tasks(f"{halved} dynamicAllocation.minExecutors=4") == 4


@pytest.mark.parametrize(
    ("executors", "tasks", "cores"),
    [([8, 8], 2, 8), ([8, 8], 3, 4), ([8, 2], 2, 4), ([8, 8], 16, 1), ([1, 1], 2, 1)],
)
def test_tasks_ask_for_the_most_cores_that_all_can_have(executors, tasks, cores, capsys):
    resources = chosen(cluster_of("spark://host", executors=executors), tasks)
    assert resources.profile == (TaskResources(cores, 0) if cores > 1 else None)
    assert resources.threads == cores
    assert "spark.task.cpus" not in capsys.readouterr().err


def test_the_users_own_task_cpus_stand_with_a_warning(capsys):
    resources = chosen(cluster_of("spark://host", "task.cpus=2", [8, 8]), 2)
    assert (resources.profile, resources.threads) == (None, 2)
    assert "could use 8. Add --conf spark.task.cpus=8." in capsys.readouterr().err


def test_gpus_are_asked_for_only_if_they_are_used_and_there_are_enough():
    cluster = cluster_of("yarn", f"executor.cores=8 {GPUS} task.resource.gpu.amount=0.5", [8, 8])
    assert chosen(cluster, 4, devices=2, uses_gpus=True).profile == TaskResources(4, 2)
    assert chosen(cluster, 4, devices=2).profile == TaskResources(4, 0.5)
    assert chosen(cluster, 8, devices=2, uses_gpus=True).profile == TaskResources(2, 0.5)


def test_under_dynamic_allocation_each_task_asks_for_an_executor():
    assert chosen(cluster_of("yarn", f"{DYNAMIC} executor.cores=4"), 3).profile.cores == 4
    capped = cluster_of("yarn", f"{DYNAMIC} executor.cores=4 dynamicAllocation.maxExecutors=2")
    assert chosen(capped, 3).profile.cores == 2


def test_callbacks_and_other_trials_are_left_room():
    cluster = cluster_of("spark://host", executors=[8, 8])
    with_callbacks = chosen(cluster, 2, has_callbacks=True)
    assert (with_callbacks.profile.cores, with_callbacks.threads) == (7, 8)
    assert chosen(cluster, 1, has_callbacks=True).profile.cores == 8
    assert chosen(cluster, 2, cores=2).profile is None


def test_a_restart_on_fewer_executors_has_fewer_cores_and_as_many_threads():
    executors = [8, 8]
    resources = chosen(cluster_of("spark://host", executors=executors), 2)
    resources.keep_threads()
    executors.pop()
    resources.choose(2, recovering=True, give_up=bool)
    assert (resources.profile.cores, resources.threads) == (4, 8)
