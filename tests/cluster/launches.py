"""Launches for a driver process to make."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import psutil
import torch

import sparkdl
from tests.cluster.tasks import wait_until
from tests.launcher.launching import SCRIPTS


def launch(session, program, args=(), **settings):
    """A driver process returns what it has shown on stderr, so stdout goes there too."""
    with redirect_stdout(sys.stderr):
        sparkdl.launch(session, program, args, clusterSize=2, **settings)


def sum_ids(session):
    """Returns the sum that each rank has found, and the one that rank 0 has reported."""

    def add_up():
        from mpi4py import MPI

        context = sparkdl.context()
        total = MPI.COMM_WORLD.allreduce(sum(context.rows()["id"].to_pylist()))
        context.report(total=total)
        return total

    ids = session.range(0, 100, 1, 3)
    results = sparkdl.launch(session, add_up, data=ids, distribution="mpi", clusterSize=2)
    return list(results), [row["logged"]["total"] for row in results.history]


def granted_gpus(session):
    return list(sparkdl.launch(session, lambda: os.environ["CUDA_VISIBLE_DEVICES"], clusterSize=2))


def assert_resumes(app, kill):
    """Calls `kill` with a process of a plain DDP script. Returns what the launch has shown."""
    paused = Path("paused").absolute()
    args = ["--output", "kept", "--pause", paused]
    job = app.submit(launch, SCRIPTS / "ddp.py", args, checkpointDir="kept")
    wait_until(lambda: paused.exists() and saved_step() == 20, job)
    process = psutil.Process(int(paused.read_text()))
    kill(process)
    shown = job.result()
    assert shown.count("Restarting from 1 file in checkpointDir") == 1
    for rank in range(2):
        assert f"[rank {rank}] from step 20" in shown
        assert f"[rank {rank}] slope 3.00" in shown
    assert saved_step() == 40
    assert not process.is_running()
    return shown


def saved_step():
    return torch.load("kept/last.pt")[0] if Path("kept/last.pt").exists() else None
