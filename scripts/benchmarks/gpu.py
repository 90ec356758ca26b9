"""Training on one GPU through Solver, with no JVM, against a plain loop with many workers.

sparkdl runs with cudaGraph, and from JPEG with bf16. Its "step alone" has data that is already on
the device. Speeds are in images/s.
"""

import argparse
import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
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
#: The least multiple of the plain loop's speed that sparkdl should reach.
TARGETS = {"lenet": 7, "caffenet": 4, "resnet50": 2}

PLAIN = "Plain loop"
TUNED = "With bf16 and channels_last"
OURS = "sparkdl"
STEP_ALONE = "sparkdl's step alone"


def resident_solver(work: Workload, solver: str) -> str:
    """The same job, with constants in place of its data layers."""
    dims = "".join(f"dim: {each} " for each in (work.batch, *work.shape))
    constants = (
        'layer { name: "data" type: "DummyData" top: "data" top: "label" dummy_data_param { '
        f"shape {{ {dims}}} shape {{ dim: {work.batch} }} data_filler {{ value: 1 }} }} }}\n"
    )
    net = f"resident_{work.name}.prototxt"
    Path(net).write_text(re.sub(r'(.*"Data".*\n)+', constants, work.prototxt()))
    text = Path(solver).read_text().replace(f"{work.name}.prototxt", net)
    Path(f"resident_{solver}").write_text(text)
    return f"resident_{solver}"


def contenders(name: str, device: str, fashion_mnist: Path) -> dict[str, Callable[[], float]]:
    """Writes a row's files. Each contender then does one job, and returns its speed."""
    batch, iterations = ROWS[name] if device == "cuda" else (2, 8)
    work = replace(WORKLOADS[name], batch=batch)
    # A DataLoader's workers fall idle at the end of an epoch, so no run on photos reaches one.
    photos = math.prod(ROWS["caffenet"]) if device == "cuda" else batch * iterations
    work.write_data(Path(), fashion_mnist, photos=photos)
    solver = ours.write_solver(work, iterations, "GPU")
    workers = max(1, usable_cores() - 2)
    loop = partial(plain.train, work, work.source(), iterations, device, workers)
    precision = "bf16" if work.from_jpeg and device == "cuda" else "fp32"
    train = partial(ours.alone, accelerator=device, cudaGraph=True, precision=precision)
    return {
        PLAIN: partial(ours.in_new_process, loop),
        TUNED: partial(ours.in_new_process, loop, tuned=True),
        OURS: partial(ours.in_new_process, train, solver),
        STEP_ALONE: partial(ours.in_new_process, train, resident_solver(work, solver)),
    }


def ratio(speeds: Mapping[str, Sequence[float]]) -> float:
    return statistics.median(speeds[OURS]) / statistics.median(speeds[PLAIN])


def print_table(rows: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    """`rows` has, for each row and contender, the speed of each round."""
    columns = [
        each for each in (PLAIN, TUNED, OURS, STEP_ALONE) if each in next(iter(rows.values()))
    ]
    measuring.header("Work (batch)", *columns, "Ratio to the plain loop", "Target")
    for name, speeds in rows.items():
        medians = [measuring.figure(statistics.median(speeds[each])) for each in columns]
        target = TARGETS.get(name, "none")
        measuring.row(f"{name} ({ROWS[name][0]})", *medians, f"{ratio(speeds):.2f}", target)
    print("\nOn a GPU, sparkdl has bf16 for the nets that read JPEGs. The plain loop has not.")


def run(args: argparse.Namespace) -> None:
    rows = {}
    for name in args.rows:
        jobs = contenders(name, args.device, args.fashion_mnist)
        results = measuring.alternate(jobs, args.rounds)
        rows[name] = {contender: result.speeds for contender, result in results.items()}
    if rows:
        print_table(rows)
