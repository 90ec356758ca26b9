"""Training on one GPU through Solver, with no JVM, against a plain loop with many workers.

sparkdl runs with cudaGraph, and from JPEG with bf16. "Resident" is its step on data that is
already on the device.
"""

import argparse
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from workloads import WORKLOADS, Workload

from benchmarks import measuring, ours, plain
from sparkdl.gang.cores import usable_cores

#: The batch and the iterations.
ROWS = {
    "lenet": (64, 4000),
    "cifar10_quick": (100, 2000),
    "caffenet": (256, 120),
    "googlenet": (128, 120),
    "resnet50": (128, 120),
}


def resident_solver(work: Workload, solver: str) -> str:
    """The same job, with constants in place of its data layers."""
    dims = "".join(f"dim: {each} " for each in (work.batch, *work.shape))
    constants = (
        'layer { name: "data" type: "DummyData" top: "data" top: "label" dummy_data_param { '
        f"shape {{ {dims}}} shape {{ dim: {work.batch} }} data_filler {{ value: 1 }} }} }}\n"
    )
    Path("resident.prototxt").write_text(re.sub(r'(.*"Data".*\n)+', constants, work.prototxt()))
    text = Path(solver).read_text().replace(f"{work.name}.prototxt", "resident.prototxt")
    Path("resident_solver.prototxt").write_text(text)
    return "resident_solver.prototxt"


def run(args: argparse.Namespace) -> None:
    measuring.comparison_header()
    for name in args.rows:
        batch, iterations = ROWS[name] if args.device == "cuda" else (2, 8)
        work = replace(WORKLOADS[name], batch=batch)
        # A DataLoader's workers fall idle at the end of an epoch, so no run on photos reaches one.
        work.write_data(Path(), args.fashion_mnist, photos=math.prod(ROWS["caffenet"]))
        solver = ours.write_solver(work, iterations, "GPU")
        loop = (
            plain.train,
            work,
            work.source(),
            iterations,
            args.device,
            max(1, usable_cores() - 2),
        )
        settings = {"accelerator": args.device, "cudaGraph": True}
        settings["precision"] = "bf16" if work.from_jpeg else "fp32"
        contenders = {
            "Plain loop": partial(ours.in_new_process, *loop),
            "With bf16 and channels_last": partial(ours.in_new_process, *loop, tuned=True),
            "Resident": partial(
                ours.in_new_process, ours.alone, resident_solver(work, solver), **settings
            ),
            "sparkdl": partial(ours.in_new_process, ours.alone, solver, **settings),
        }
        results = measuring.alternate(contenders, args.rounds)
        own = results.pop("sparkdl")
        for peer, theirs in results.items():
            measuring.compare(f"{name} ({batch})", peer, theirs, own)
