"""The advice on memory, which needs no JVM."""

import pyarrow as pa
import pytest
from torch import nn

from sparkdl import Config
from sparkdl.config.training import TrainingOptions
from sparkdl.engine.footprint import measure_activations
from sparkdl.engine.planning import rehearse
from sparkdl.engine.row_facts import RowFacts
from sparkdl.engine.task import BuiltInTask, Task
from sparkdl.gang.footprint import MEGABYTE, Footprint, Forks, Sizes
from sparkdl.spark.memory import advise, check_address_space, check_memory
from tests.support import refusal

#: An executor with one such trainer needs 1,792 MB, and the driver 1,280 MB.
JOB = Footprint(1000, 1, 1, saving_megabytes=300, driver_megabytes=800)
ROOMY = {"spark.executor.memoryOverhead": "64g"}


@pytest.fixture
def warnings(capsys):
    def shown(settings, footprint=JOB, trainers=1):
        check_memory(settings.get, footprint, trainers)
        return capsys.readouterr().err

    return shown


@pytest.mark.parametrize(
    ("settings", "reserved"),
    [
        ({}, "384"),
        ({"spark.executor.memory": "10G"}, "1,024"),
        ({"spark.executor.memory": "4g", "spark.executor.memoryOverheadFactor": "0.25"}, "1,024"),
        ({"spark.executor.minMemoryOverhead": "500"}, "500"),
        ({"spark.executor.memoryOverhead": "716800kb"}, "700"),
        ({"spark.executor.pyspark.memory": "1g"}, "1,408"),
        ({"spark.master": "k8s://x", "spark.kubernetes.memoryOverheadFactor": "0.4"}, "409"),
    ],
)
def test_what_spark_reserves_for_an_executor(warnings, settings, reserved):
    shown = warnings(settings)
    assert f"Spark reserves {reserved} MB" in shown
    assert "--conf spark.executor.memoryOverhead=1792m" in shown


def test_following_the_advice_ends_the_warning(warnings):
    assert not warnings({"spark.executor.memoryOverhead": "1792m"})


def test_only_one_of_an_executors_trainers_saves(warnings):
    assert "memoryOverhead=3840m" in warnings({}, trainers=3)


def test_an_amount_that_cannot_be_read(warnings):
    assert "spark.executor.memory is '1.5g'" in refusal(warnings, {"spark.executor.memory": "1.5g"})


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"spark.submit.deployMode": "client"}, False),
        ({"spark.submit.deployMode": "cluster"}, True),
        ({"spark.submit.deployMode": "client", "spark.kubernetes.submitInDriver": "true"}, True),
        ({"spark.submit.deployMode": "cluster", "spark.driver.memoryOverhead": "1280m"}, False),
        ({"spark.submit.deployMode": "cluster", "spark.remote": "sc://server"}, False),
    ],
)
def test_the_driver_counts_where_it_runs_in_a_container(warnings, settings, warns):
    assert ("spark.driver.memoryOverhead=1280m" in warnings(ROOMY | settings)) == warns


def test_a_large_broadcast_needs_larger_heaps_except_over_connect(warnings):
    large = Footprint(1, 1, 1, program_megabytes=900)
    assert "Add --driver-memory 1536m --executor-memory 1536m." in warnings(ROOMY, large)
    assert "Add --driver-memory 1536m." in warnings(ROOMY | {"spark.executor.memory": "2g"}, large)
    assert not warnings(ROOMY | {"spark.remote": "sc://server", "spark.driver.memory": "1g"}, large)


def test_yarn_counts_each_forked_process_in_full():
    forking = Footprint(122, 1, 1, forks=Forks(loaders=2, workers=None, megabytes=512))
    cores = {"spark.task.cpus": "4"}
    assert advise(cores.get, forking, 1).executor == 512 + 2 * 512
    assert advise((cores | {"spark.master": "yarn"}).get, forking, 1).executor == 512 + 8 * 512


def test_a_forked_process_shares_the_checkpoint_that_its_trainer_restarted_from():
    def megabytes(checkpoint):
        sizes = Sizes(model=0, job=0, checkpoint=checkpoint * MEGABYTE, computing=0)
        return Forks.of(sizes, on_gpu=False, loaders=1, workers=1).megabytes

    assert megabytes(192) - megabytes(0) == 2 * 192


@pytest.mark.parametrize(("cores", "warns"), [("1", False), ("2", True)])
def test_an_executors_cores_share_the_address_space_that_spark_allows(capsys, cores, warns):
    settings = {"spark.executor.pyspark.memory": "8g", "spark.executor.cores": cores}
    check_address_space(settings.get, needed_mb=1000)
    assert ("limits the address space" in capsys.readouterr().err) == warns


class Layers(BuiltInTask):
    def model(self):
        return nn.Sequential(nn.Linear(100, 200), nn.ReLU(), nn.Linear(200, 300))

    def loss(self, model, batch):
        return model(batch["x"].float()[:, None].repeat(1, 100)).sum()


class Own(Task):
    def model(self):
        return nn.Linear(1024, 1024)

    def loss(self, model, batch):
        raise AssertionError("the driver must not run a user's loss")


def rehearsal_of(task, **options):
    rows = pa.record_batch({"x": range(8)})
    facts = RowFacts(8, 0, rows.schema, lambda count: rows, None)
    return rehearse(task, TrainingOptions.of(options), Config(None, []), facts), facts


def test_activations_are_counted_once_each_and_without_the_weights():
    rehearsal, facts = rehearsal_of(Layers())
    assert measure_activations(rehearsal.job, facts.sample(8)) == 8 * (100 + 200) * 4
    assert rehearsal.footprint(False, facts).megabytes > rehearsal.footprint(False).megabytes


def test_the_trial_does_not_change_what_the_trainers_get():
    calls = []
    task = Layers()
    task.loss = lambda model, batch: calls.append(1) or Layers().loss(model, batch)
    rehearsal, facts = rehearsal_of(task)
    rehearsal.footprint(False, facts)
    assert calls
    assert rehearsal.packed_job[0].unpack(None).task.loss.__closure__[0].cell_contents == []


def test_frozen_weights_need_no_optimizer_and_a_users_loss_is_not_run():
    def program_megabytes(**options):
        rehearsal, facts = rehearsal_of(Own(), **options)
        return round(rehearsal.footprint(False, facts).program_megabytes)

    assert program_megabytes() == 12
    assert program_megabytes(frozenLayers=["weight"]) == 4


@pytest.mark.parametrize(
    ("megabytes", "executor", "driver"),
    [
        # From docs/memory.md. The sizes are of the job, a checkpoint, a step and the libraries.
        pytest.param((0, 192, 336, 0), 2574, 1570, id="task-48-restart"),
        pytest.param((150, 450, 1050, 0), 5724, 2376, id="embedding-150-restart"),
        pytest.param((76, 153, 307, 0), 2717, 1535, id="caffe-dense-restart"),
        pytest.param((43, 128, 1145, 200), 3127, 1456, id="resnet18"),
        pytest.param((2, 3, 16, 0), 926, 904, id="caffe-lenet"),
    ],
)
def test_the_advice_is_somewhat_above_what_was_measured(megabytes, executor, driver):
    job, checkpoint, computing, libraries = (each * MEGABYTE for each in megabytes)
    sizes = Sizes(model=0, job=job, checkpoint=checkpoint, computing=computing, libraries=libraries)
    advice = advise({}.get, Footprint.of(sizes, on_gpu=False, loading_cores=1), 1)
    assert executor <= advice.executor <= 1.7 * executor
    assert driver <= advice.driver <= 1.7 * driver
