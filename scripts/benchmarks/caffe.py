"""Training on one trainer, against real Caffe, from the same prototxt and LMDB.

Caffe runs with one BLAS thread and with all cores, and its better median counts.
"""

import argparse
import os
import re
import statistics
import subprocess
from functools import partial
from pathlib import Path

from workloads import WORKLOADS

from benchmarks import measuring, ours
from sparkdl.gang.cores import usable_cores

ROWS = {"lenet": 600, "cifar10_quick": 80, "caffenet": 12, "googlenet": 12}


def caffe_speed(caffe: Path, solver: str, batch: int, threads: int) -> float:
    environment = os.environ | dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)
    )
    command = [caffe / "bin" / "caffe", "train", "-solver", solver]
    log = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stderr
    # "Iteration 200 (41.3 iter/s, 2.42s/100 iters)". The first two cover the warm-up.
    rates = re.findall(r"Iteration \d+ \(([\d.e+-]+) iter/s", log)[2:]
    return statistics.harmonic_mean(map(float, rates)) * batch


def run(args: argparse.Namespace) -> None:
    measuring.comparison_header()
    for name in args.rows:
        (work := WORKLOADS[name]).write_data(Path(), args.fashion_mnist)
        solver = ours.write_solver(work, ROWS[name])
        contenders = {
            f"{threads} threads": partial(caffe_speed, args.caffe, solver, work.batch, threads)
            for threads in (1, usable_cores())
        }
        contenders["sparkdl"] = partial(ours.on_spark, args.session(), solver)
        *theirs, own = measuring.alternate(contenders, args.rounds).values()
        best = max(theirs, key=lambda result: result.speed)
        measuring.compare(f"{name} ({work.batch})", "Caffe", best, own)
