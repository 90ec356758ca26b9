"""Caffe's nets on XLA's CPU device."""

import runpy
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from sparkdl import CaffeOnSpark, Config, DataSource
from tests.models.caffe.training.ranks import train
from tests.parity import test_parity
from tests.parity.layer_cases import LAYER_CASES
from tests.parity.solver_cases import NORMALIZED, SOLVER_CASES
from tests.ranks import Ranks
from tests.support import (
    DROPOUT_BODY,
    assert_same_weights,
    data_layer,
    make_solver,
    write_lmdb,
    write_project,
)
from tests.xla.compilations import compilations, needs_xla, operations_on_the_host

pytestmark = needs_xla

FALLING_RATE = {"base_lr": 0.01, "lr_policy": '"inv"', "gamma": 0.1, "power": 0.75}


def write_lenet(**solver):
    nets = runpy.run_path(str(Path(__file__).parents[2] / "scripts/architectures.py"))
    body, top = nets["as_prototxt"](nets["lenet"](), "data")
    body += f'layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "{top}" bottom: "label" '
    body += 'top: "loss" }'
    write_lmdb("digits", count=50, shape=(1, 28, 28))
    data = data_layer("digits", batch=8, transform="scale: 0.004")
    write_project(data, body, records=0, **FALLING_RATE, **solver)


def test_lenet_on_two_trainers_has_the_cpus_weights_and_features(spark, capsys):
    write_lenet(max_iter=12, test_iter=2, test_interval=6)
    features = {}
    for accelerator in ("cpu", "xla"):
        conf = Config(
            spark,
            protoFile="solver.prototxt",
            modelPath=f"{accelerator}.caffemodel",
            clusterSize=2,
            accelerator=accelerator,
            features="ip2",
        )
        driver = CaffeOnSpark(spark)
        driver.train(DataSource(spark).getSource(conf, True))
        rows = driver.features(DataSource(spark).getSource(conf, False)).collect()
        features[accelerator] = np.array([row.ip2 for row in rows])
    assert_same_weights("xla.caffemodel", "cpu.caffemodel", 1e-5)
    assert features["xla"].shape == (50, 10)
    np.testing.assert_allclose(features["xla"], features["cpu"], atol=1e-4)
    shown = capsys.readouterr().err
    assert "2 XLA trainers" in shown
    assert "topology:     XLA's CPU device, exchanging through gloo" in shown


@pytest.mark.parametrize("rule", ["SGD", "AdamW"])
def test_lenet_compiles_nothing_after_its_first_steps(rule):
    write_lenet(type=f'"{rule}"', display=7, max_iter=100)
    solver = make_solver(accelerator="xla")
    at_start = compilations()
    solver.step(3)
    compiled = compilations()
    on_the_host = operations_on_the_host()
    solver.step(40)
    assert compilations() == compiled > at_start
    assert operations_on_the_host() == on_the_host


@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_agrees_with_caffe(name):
    test_parity.test_layer_agrees_with_caffe(name, "xla")


@pytest.mark.parametrize("name", SOLVER_CASES)
def test_training_agrees_with_caffe(name):
    test_parity.test_training_agrees_with_caffe(name, "xla")


def test_a_resumed_run_repeats_its_draws():
    write_project(body=DROPOUT_BODY, snapshot=4)
    whole = make_solver(accelerator="xla")
    whole.step(8)
    resumed = make_solver(accelerator="xla", snapshotStateFile="snap_iter_4.solverstate")
    resumed.step(4)
    assert_same_weights(resumed.net, whole.net, 1e-6)


def test_bf16_learns_as_fp32_does():
    write_project(body=NORMALIZED, display=1, base_lr=0.01)
    losses = {}
    for precision in ("fp32", "bf16"):
        solver = make_solver(accelerator="xla", precision=precision)
        solver.step(8)
        losses[precision] = [row["loss"] for row in solver.history]
    assert losses["bf16"] != losses["fp32"]
    np.testing.assert_allclose(losses["bf16"], losses["fp32"], atol=0.05)


def test_local_steps_and_statistics_are_exchanged_as_on_the_cpu(tmp_path):
    write_project(body=NORMALIZED)
    choices = [{}, {"syncFrequency": "NBATCHES", "nbatches": 3}]
    models = {}
    for device in ("cpu", "xla"):
        with closing(Ranks(tmp_path, device)) as ranks:
            models[device] = [train(ranks, **settings).model for settings in choices]
    for found, expected in zip(models["xla"], models["cpu"], strict=True):
        assert_same_weights(found, expected, 1e-4)
