"""Ray Data as a peer: a job from parquet to parquet, with one actor on each core."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq
from huggingface_hub.constants import HF_HOME

from benchmarks import ours
from sparkdl.gang.cores import usable_cores

#: The rest of what Ray needs is among the tests' packages.
PACKAGES = ("ray==2.61.0", "msgpack==1.2.4")
FOLDER = Path(__file__).resolve().parents[2] / "build" / "ray"

#: Takes a batch as NumPy columns, and gives the output's columns.
Model = Callable[[dict], dict]


def speed(make_model: Callable[[], Model], source: str, count: int, batch: int | None) -> float:
    """The rows a second of one job. `make_model` runs in each actor, and must be importable.

    With no `batch`, each actor gets its whole share of the rows in one call.

    Ray starts its actors anew for each job, while Spark's workers keep their models. So the time
    begins only when an actor gets the first batch.
    """
    _install()
    return count / ours.in_new_process(_job_seconds, make_model, source, batch)


@cache
def _install() -> None:
    if not (FOLDER / "ray").exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(FOLDER)]
        subprocess.run([sys.executable, "-m", *install, *PACKAGES], check=True)


class _Actor:
    def __init__(self, make_model: Callable[[], Model], starts_folder: str) -> None:
        self._model = make_model()
        self._start_file = Path(starts_folder, str(os.getpid()))

    def __call__(self, batch: dict) -> dict:
        if not self._start_file.exists():
            self._start_file.write_text(str(time.time()))
        return self._model(batch)


def _job_seconds(make_model: Callable[[], Model], source: str, batch: int | None) -> float:
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as starts:
        _keep_on_this_machine(home)
        sys.path.append(str(FOLDER))
        os.environ["PYTHONPATH"] += f"{os.pathsep}{FOLDER}"
        import ray

        cores = usable_cores()
        target = Path("ray_output").absolute()
        shutil.rmtree(target, ignore_errors=True)
        # The actors hold their CPUs, so the tasks that read and write need further ones.
        ray.init(
            address="local",
            num_cpus=2 * cores,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            # Otherwise the first actor to be ready may take all the work.
            ray.data.DataContext.get_current().wait_for_min_actors_s = 600
            rows = ray.data.read_parquet(source, file_extensions=["parquet"])
            # Ray reads small files as one block, which only one actor could take.
            outputs = rows.repartition(cores).map_batches(
                _Actor,
                fn_constructor_args=(make_model, starts),
                compute=ray.data.ActorPoolStrategy(size=cores, max_tasks_in_flight_per_actor=1),
                batch_size=batch,
                num_cpus=1,
            )
            outputs.write_parquet(str(target))
            ended = time.time()
        finally:
            ray.shutdown()
        assert pq.read_table(target).num_rows == pq.read_table(source).num_rows
        began = [float(path.read_text()) for path in Path(starts).iterdir()]
        assert len(began) == cores, "one of Ray's actors had no work"
        return ended - min(began)


def _keep_on_this_machine(home: str) -> None:
    """Ray listens only on the loopback, reports no usage, and asks no cloud where it runs."""
    # Without this file, Ray asks the clouds' metadata servers even when it reports nothing.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = home
    os.environ["HF_HOME"] = HF_HOME
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
