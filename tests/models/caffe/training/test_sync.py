import random
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sparkdl import Config
from sparkdl.engine.accelerator import CPU
from sparkdl.engine.strategies.server import Push, Server
from sparkdl.engine.strategies.sync import Sync
from sparkdl.engine.world import World
from sparkdl.models.caffe.job_inputs import Inputs
from sparkdl.models.caffe.planning import plan_training
from sparkdl.models.caffe.training.program import SolverRun
from sparkdl.models.caffe.training.state import assemble
from sparkdl.models.caffe.training.step import ServerUpdater
from tests.models.caffe.training.ranks import train
from tests.parity.solver_cases import NORMALIZED, RULES, TIED, UNUSED, rule
from tests.support import BODY, assert_same_weights, data_layer, make_solver, refusal, write_project


def one_trainer(job, emit=bool):
    world = World(CPU)
    return SolverRun({0: job}, assemble(job, world.device), world, emit, time.monotonic()).loop


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("settings", [{}, {"updateType": "sbp", "numBackupWorkers": 0}], ids=str)
def test_bsp_and_sbp_without_backups_equal_one_large_batch(ranks, name, settings):
    write_project(data_layer(batch=6), **rule(name))
    (alone := make_solver()).solve()
    write_project(data_layer(batch=2), **rule(name))
    assert_same_weights(train(ranks, **settings).model, alone.net, 2e-5)


@pytest.mark.parametrize("settings", [{}, {"updateType": "SBP", "numBackupWorkers": 0}], ids=str)
def test_averaging_models_on_every_batch_equals_bsp_for_sgd(ranks, settings):
    write_project(body=NORMALIZED)
    assert_same_weights(train(ranks, modelAvg=True, **settings).model, train(ranks).model, 1e-4)


@pytest.mark.parametrize(
    "body",
    [
        BODY + UNUSED,
        TIED.replace('name: "conv"', 'name: "conv" param {} param { lr_mult: 2 }'),
        NORMALIZED,
    ],
)
def test_buckets_that_overlap_the_backward_pass_change_nothing(ranks, body):
    write_project(body=body, iter_size=2)
    assert_same_weights(train(ranks, bucket_bytes=40).model, train(ranks).model, 1e-5)


STRATEGIES = [
    {"syncFrequency": "nbatches", "nbatches": 4, "modelAvg": True},
    {"syncFrequency": "EPOCH", "compression": "powersgd"},
    *({"compression": each} for each in ("fp16", "bf16", "powersgd")),
    *({"updateType": each} for each in ("ASP", "SSP", "SBP")),
    {"updateType": "ASP", "modelAvg": True, "compression": "bf16"},
    {"updateType": "SSP", "staleness": 0, "syncFrequency": "EPOCH"},
    {"updateType": "SBP", "syncFrequency": "NBATCHES", "nbatches": 3, "compression": "fp16"},
]


@pytest.mark.parametrize("settings", STRATEGIES, ids=str)
def test_each_strategy_learns_validates_and_resumes(ranks, settings):
    write_project(
        body=NORMALIZED, max_iter=60, base_lr=0.02, test_interval=25, test_iter=7, snapshot=40
    )
    run = train(ranks, **settings)
    assert [each.iteration for each in run.validations] == [0, 25, 50]
    assert run.validations[-1].scores["accuracy"] > [0.9]
    assert [each.iteration for each in run.saved] == [40, 60, 60]
    for other in run.weights[1:]:
        np.testing.assert_equal(other, run.weights[0])
    Path("snap_iter_40.caffemodel").write_bytes(run.saved[0].model)
    Path("state").write_bytes(run.saved[0].state)
    assert train(ranks, snapshotStateFile="state", **settings).validations[-1].scores[
        "accuracy"
    ] > [0.9]


@pytest.mark.parametrize("kind", ["ASP", "SBP"])
def test_fast_trainers_do_a_stragglers_work_and_the_total_stays(ranks, kind):
    write_project(max_iter=100)
    trainers = train(ranks, slow_s=0.4, updateType=kind).trainers
    assert [each["straggler"] for each in trainers] == [False, False, True]
    assert trainers[2]["batches"] < 50
    assert sum(each["batches"] - each["droppedPushes"] for each in trainers) == 300
    assert kind == "ASP" or trainers[2]["droppedPushes"] > trainers[2]["batches"] / 2


@pytest.mark.parametrize("kind", ["ASP", "SSP"])
def test_a_period_that_does_not_divide_the_run_adds_no_work(ranks, kind):
    write_project(max_iter=25, snapshot=12)
    trainers = train(ranks, updateType=kind, syncFrequency="NBATCHES").trainers
    assert sum(each["batches"] for each in trainers) == 75
    assert [each["droppedPushes"] for each in trainers] == [0, 0, 0]


def test_a_recovery_snapshot_never_takes_a_lasting_ones_place(ranks):
    write_project(max_iter=30, snapshot=3)
    saved = train(ranks, slow_s=0.01, updateType="ASP", recoveryInterval=1e-6).saved
    temporary = {each.iteration for each in saved if each.temporary}
    assert temporary
    assert temporary.isdisjoint(range(0, 31, 3))


def test_a_diverging_trainer_names_the_iteration_that_it_was_on():
    write_project(data_layer(transform="scale: inf"))
    job = plan_training(Inputs(Config(protoFile="solver.prototxt", updateType="ASP")), None)
    assert "at iteration 1," in refusal(one_trainer(job).run_until, 1)


def test_epochs_are_of_a_trainers_own_shard():
    write_project(records=16)
    job, events = plan_training(Inputs(Config(protoFile="solver.prototxt")), None), []
    shard = replace(job.train, inputs=(replace(job.train.inputs[0], whole=100),))
    one_trainer(replace(job, train=shard), events.append).run_until(8)
    assert events[-1].epochs == 2


def test_fewer_exchanges_and_compression_send_fewer_bytes(ranks):
    write_project(body=BODY.replace("num_output: 3 ", "num_output: 300 "), max_iter=40)
    cases = [
        {},
        {"compression": "fp16"},
        {"syncFrequency": "NBATCHES"},
        {"compression": "powersgd"},
    ]
    whole, half, local, low_rank = (train(ranks, **each).trainers[1]["bytesSent"] for each in cases)
    assert (half / whole, local / whole) == pytest.approx((1 / 2, 1 / 8), abs=0.01)
    assert low_rank < whole / 4


def test_stale_gradients_do_not_make_momentum_diverge():
    """Three trainers take turns on a parabola whose curvature BSP has no trouble with."""
    write_project(base_lr=0.3, momentum=0.9, weight_decay=0)
    parts, nothing = make_solver()._state, torch.zeros(0)
    server = Server(
        Sync("ASP"), ServerUpdater(parts.updater, parts.schedule), torch.zeros(0), 0, 3, 3
    )
    held = [parts.updater.weights.clone() for _ in range(3)]
    for rank in [0, 1, 2] * 99:
        server.exchange(Push(rank, 0, 1, 1, 200, held[rank].clone(), nothing), held[rank], nothing)
    assert held[0].norm() < 0.1 * parts.updater.weights.norm()


@pytest.mark.parametrize("staleness", [0, 2])
def test_ssp_never_exceeds_its_bound(staleness):
    write_project()
    parts = make_solver()._state
    server = Server(
        Sync("SSP", staleness),
        ServerUpdater(parts.updater, parts.schedule),
        torch.zeros(0),
        0,
        3,
        3,
    )
    finished, leads = [0] * 3, []

    def work(rank):
        weights, nothing, iteration = torch.zeros_like(parts.updater.weights), torch.zeros(0), 0
        while iteration < 30:
            leads.append(finished[rank] - min(finished))
            time.sleep(random.Random(len(leads)).random() * 0.01 * (rank == 2))
            finished[rank] += 1
            iteration = server.exchange(
                Push(rank, 0, 1, 1, 30, weights * 0, nothing), weights, nothing
            ).iteration

    threads = [threading.Thread(target=work, args=(rank,), daemon=True) for rank in range(3)]
    for each in threads:
        each.start()
    for each in threads:
        each.join(30)
    assert not any(each.is_alive() for each in threads)
    assert max(leads) == staleness


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"staleness": 2}, "staleness means nothing under updateType BSP"),
        ({"updateType": "ASP", "numBackupWorkers": 1}, "Set updateType to SBP"),
        ({"nbatches": 4}, "Set syncFrequency to NBATCHES"),
        ({"modelAvg": True}, "snapshot_diff saves the one update"),
        ({"updateType": "SBP"}, "Make it fewer than the trainers"),
        ({"updateType": "ASP", "compression": "powersgd"}, "needs all trainers in each exchange"),
    ],
)
def test_combinations_that_make_no_sense(settings, expected):
    write_project(snapshot_diff="true")
    assert expected in refusal(
        plan_training, Inputs(Config(protoFile="solver.prototxt", **settings)), None
    )
