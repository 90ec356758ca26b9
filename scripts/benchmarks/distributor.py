"""Training on two trainers, against TorchDistributor with DDP and a DataLoader.

The DataLoader runs with no worker and with one for each trainer, and its better median counts.
"""

import argparse
import logging
import os
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from pyspark.ml.torch.distributor import TorchDistributor
from workloads import WORKLOADS

from benchmarks import measuring, ours, plain
from sparkdl.gang.cores import usable_cores

ROWS = {"lenet": 400, "cifar10_quick": 60}
TRAINERS = 2


def one_rank(name: str, path: str, workers: int) -> float:
    torch.set_num_threads(max(1, usable_cores() // TRAINERS))
    torch.distributed.init_process_group("gloo")
    try:
        return plain.train(WORKLOADS[name], path, ROWS[name], "cpu", workers)
    finally:
        torch.distributed.destroy_process_group()


def distributor_speed(name: str, workers: int) -> float:
    distributor = TorchDistributor(num_processes=TRAINERS, local_mode=False, use_gpu=False)
    distributor.logger.setLevel(logging.ERROR)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        return distributor.run(one_rank, name, os.path.abspath(WORKLOADS[name].source()), workers)


def run(args: argparse.Namespace) -> None:
    measuring.comparison_header()
    for name in args.rows:
        (work := WORKLOADS[name]).write_data(Path(), args.fashion_mnist)
        solver = ours.write_solver(work, ROWS[name])
        contenders = {f"{each} workers": partial(distributor_speed, name, each) for each in (0, 1)}
        contenders["sparkdl"] = partial(ours.on_spark, args.session(), solver, TRAINERS)
        *theirs, own = measuring.alternate(contenders, args.rounds).values()
        best = max(theirs, key=lambda result: result.speed)
        measuring.compare(f"{name} (2 x {work.batch})", "TorchDistributor", best, own)
