"""Sync strategies: LeNet on Fashion-MNIST, on three executors in network namespaces, as root.

Times are of training alone, without the start and the validations. Traffic is the last
trainer's, computed from the sizes of the tensors that it sends.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import namespaces
from workloads import LENET

from benchmarks import measuring, ours, sync_costs
from sparkdl import CaffeOnSpark, Config, DataSource
from sparkdl.spark.startup import command_session

ROWS = ("accuracy", "link", "straggler")
TRAINERS, ITERATIONS, MBIT = 3, 1200, 100
WORK = replace(
    LENET, batch=32, recipe='base_lr: 0.02 weight_decay: 0.0005 lr_policy: "poly" power: 1'
)
LOCAL_SGD = "-syncFrequency NBATCHES -nbatches 16 -modelAvg"
STRATEGIES = (
    "-updateType BSP",
    "-updateType ASP",
    "-updateType SSP",
    "-updateType SBP",
    LOCAL_SGD,
    "-updateType ASP -syncFrequency NBATCHES",
    "-syncFrequency EPOCH -modelAvg",
    "-compression fp16",
    "-compression bf16",
    "-compression powersgd",
)
#: It passes the labels on, and on the last rank sleeps four times as long as a batch has taken.
BRAKE = """
import time
import caffe

class Brake(caffe.Layer):
    def setup(self, bottom, top):
        self.last = None

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data
        if self.last and caffe.solver_rank() == caffe.solver_count() - 1:
            time.sleep(4 * (time.thread_time() - self.last))
        self.last = time.thread_time()
"""
BRAKE_LAYER = """layer { name: "brake" type: "Python" bottom: "label" top: "late" loss_weight: 1e-9
  python_param { module: "brake" layer: "Brake" } }"""


@dataclass(frozen=True)
class Run:
    #: The seconds of training so far, and the accuracy, at each validation.
    curve: list[tuple[float, float]]
    speed: float
    trainers: list[dict]

    @property
    def step_ms(self) -> float:
        return 1000 * TRAINERS * WORK.batch / self.speed

    def seconds_to(self, accuracy: float) -> float | None:
        return next((seconds for seconds, reached in self.curve if reached >= accuracy), None)


def train(session: object, flags: str, iterations: int, checks: int, braked: bool = False) -> Run:
    every = iterations // max(4, checks)
    settings = f"max_iter: {iterations} display: {every} random_seed: 1 snapshot_after_train: false"
    if checks:
        settings += (
            f" test_iter: 100 test_interval: {iterations // checks} test_initialization: false"
        )
    solver = WORK.write_solver(Path(), settings)
    if braked:
        Path("brake.py").write_text(BRAKE)
        Path(f"{WORK.name}.prototxt").write_text(WORK.prototxt() + BRAKE_LAYER)
    conf = Config(session, f"-conf {solver} -model m -clusterSize {TRAINERS} {flags}".split())
    driver, sources = CaffeOnSpark(session), DataSource(session)
    if checks:
        driver.trainWithValidation(sources.getSource(conf, True), sources.getSource(conf, False))
    else:
        driver.train(sources.getSource(conf, True))
    curve, seconds, done = [], 0.0, 0
    for row in driver.history:
        seconds += (row["iteration"] - done) * TRAINERS * WORK.batch / row["imagesPerSecond"]
        done = row["iteration"]
        curve += [(seconds, row["validation"]["accuracy"][0])] if row["validation"] else []
    return Run(curve, ours.steady_speed(driver.history), driver.history.trainers)


def accuracy(session: object, hosts: list[namespaces.Host]) -> None:
    measuring.header("Flags", "Accuracy", "Computed traffic, MB")
    for flags in STRATEGIES:
        run = train(session, flags, ITERATIONS, 1)
        sent = f"{run.trainers[-1]['bytesSent'] / 1e6:,.0f}"
        measuring.row(f"`{flags}`", f"{run.curve[-1][1]:.4f}", sent)


def link(session: object, hosts: list[namespaces.Host]) -> None:
    compute_ms = train(session, LOCAL_SGD, 320, 0).step_ms
    for host in hosts:
        host.limit_rate(MBIT)
    runs = {each: train(session, each, ITERATIONS, 12) for each in (STRATEGIES[0], LOCAL_SGD)}
    goal = runs[STRATEGIES[0]].curve[-1][1] - 0.01
    measuring.header(f"At {MBIT} Mbit/s", "Final accuracy", f"Seconds to {goal:.4f}")
    for flags, run in runs.items():
        seconds = run.seconds_to(goal)
        measuring.row(
            f"`{flags}`", f"{run.curve[-1][1]:.4f}", f"{seconds:.0f}" if seconds else "never"
        )
    runs |= {each: train(session, each, 80, 0) for each in ("-compression fp16", "-updateType ASP")}
    for host in hosts:
        host.limit_rate(None)
    print(f"\nWith {compute_ms:.1f} ms of computing for each iteration:\n")
    measuring.header(f"At {MBIT} Mbit/s", "Measured ms an iteration", "The model's")
    for (flags, run), strategy in zip(runs.items(), sync_costs.STRATEGIES.values(), strict=True):
        modelled = strategy.step_ms(TRAINERS, sync_costs.LENET_BYTES, compute_ms, MBIT / 1000)
        measuring.row(f"`{flags}`", f"{run.step_ms:.0f}", f"{modelled:.0f}")
    print()
    sync_costs.print_projection()


def straggler(session: object, hosts: list[namespaces.Host]) -> None:
    measuring.header("With one slow trainer", "Images/s", "Ratio to BSP", "Each trainer's batches")
    runs = {flags: train(session, flags, 300, 0, braked=True) for flags in STRATEGIES[:4]}
    for flags, run in runs.items():
        ratio = f"{run.speed / runs[STRATEGIES[0]].speed:.2f}"
        batches = ", ".join(str(each["batches"]) for each in run.trainers)
        measuring.row(f"`{flags}`", measuring.figure(run.speed), ratio, batches)


def run(args: argparse.Namespace) -> None:
    WORK.write_data(Path(), args.fashion_mnist)
    node = Path(__file__).resolve().parents[2] / "docker" / "node"
    with namespaces.hosts(TRAINERS + 1) as (first, *others):
        url, quiet = f"spark://{first.address}:7077", subprocess.DEVNULL

        def start(host: namespaces.Host, *words: object, **options: object) -> subprocess.Popen:
            own = {"SPARK_LOCAL_IP": host.address, "SPARK_WORKER_DIR": f"{Path.cwd()}/work"}
            own |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_DIRS": str(Path.cwd())}
            return subprocess.Popen(host.command(*words), env=os.environ | own, **options)

        start(first, node, "master", first.address, stdout=quiet, stderr=quiet)
        for host in others:
            start(host, node, "worker", url, "--cores", 1, stdout=quiet, stderr=quiet)
        hosts = json.dumps(list(map(astuple, others)))
        if start(first, sys.executable, "-m", __name__, url, hosts, *args.rows).wait():
            sys.exit(1)


if __name__ == "__main__":
    logging.getLogger("sparkdl").setLevel(logging.ERROR)
    with command_session(sys.argv[1], TRAINERS, False) as spark:
        for name in sys.argv[3:]:
            globals()[name](spark, [namespaces.Host(*each) for each in json.loads(sys.argv[2])])
            print(flush=True)
