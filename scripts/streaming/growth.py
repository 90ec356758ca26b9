"""One epoch on one trainer, with a cache of a tenth of the data, and then ten times both."""

import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from benchmarks import measuring
from benchmarks.scaling import NET

from sparkdl import CaffeOnSpark, Config, DataSource, Shards
from sparkdl.data.sources.tar_writer import serialize_index, write_tars
from sparkdl.data.streams.tar_counts import INDEX_NAME
from sparkdl.ml import TaskEstimator
from streaming.bucket import Bucket
from streaming.tasks import Reading
from streaming.watching import Observed, observe

SOURCES = ("parquet", "small-groups", "webdataset", "caffe")
_ROW_BYTES = 3 * 64 * 64
_BATCH = 100
#: `sparkdl convert` writes row groups and tar files of these sizes.
_GROUP_ROWS = (32 << 20) // _ROW_BYTES
_TAR_BYTES = 256 << 20
_SMALL_GROUP_ROWS = _GROUP_ROWS // 8
_FILE_ROWS = 4 * _GROUP_ROWS


@dataclass(frozen=True)
class _Data:
    source: str
    rows: int

    @property
    def name(self) -> str:
        return f"{self.source}-{self.rows}"

    @property
    def nbytes(self) -> int:
        return self.rows * _ROW_BYTES


def run(bucket: Bucket, sources: Sequence[str], megabytes: int, rounds: int) -> None:
    print(f"\n{__doc__}\n")
    measuring.header(
        *("Source", "Data, MB", "First step, s", "Trainer, MB", "Driver, MB", "Cache, MB"),
        *("Rows, MB/s", "Sent, MB", "Load average"),
    )
    rows = megabytes * 10**6 // _ROW_BYTES // _BATCH * _BATCH
    for source in sources:
        sizes = [_Data(source, rows), _Data(source, 10 * rows)]
        for data in sizes:
            write = _write_tars if source == "webdataset" else _write_parquet
            write(bucket, data)
        # Or the disk would still be writing them during the first round.
        os.sync()
        one_epoch = _train_net if source == "caffe" else _fit_task
        # A session's first job also starts its workers.
        one_epoch(bucket, sizes[0])
        runs: dict[_Data, list[Observed]] = {data: [] for data in sizes}
        for _ in range(rounds):
            for data in sizes:
                runs[data].append(one_epoch(bucket, data))
        for data in sizes:
            _report(data, runs[data])
            bucket.delete(data.name)


def _report(data: _Data, runs: Sequence[Observed]) -> None:
    megabytes = data.nbytes / 1e6
    measuring.row(
        data.source,
        measuring.figure(megabytes),
        _with_range([run.first_step_s for run in runs]),
        _with_range([run.trainer_mb for run in runs]),
        _with_range([run.driver_mb for run in runs]),
        measuring.figure(max(run.cache_mb for run in runs)),
        _with_range([megabytes / run.training_s for run in runs]),
        measuring.figure(statistics.median(run.sent_mb for run in runs)),
        f"{os.getloadavg()[0]:.1f}",
    )


def _with_range(values: Sequence[float]) -> str:
    figures = (statistics.median(values), min(values), max(values))
    return "{} ({} to {})".format(*map(measuring.figure, figures))


def _fit_task(bucket: Bucket, data: _Data) -> Observed:
    mark = Path("stepped").absolute()
    mark.unlink(missing_ok=True)
    task = Reading("data", "cls", mark)
    estimator = TaskEstimator(task=task, inputCols=task.columns, epochs=1, batchSize=_BATCH)
    format = "webdataset" if data.source == "webdataset" else "parquet"
    shards = Shards(bucket.uri(data.name), format, cacheSize=data.nbytes // 10)
    return observe(bucket, lambda: estimator.fit(shards), mark.exists)


def _train_net(bucket: Bucket, data: _Data) -> Observed:
    Path("net.prototxt").write_text(
        NET.format(reader="ImageDataFrame", source=bucket.uri(data.name))
    )
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 0.001 lr_policy: "fixed" solver_mode: CPU display: 1 '
        f"max_iter: {data.rows // _BATCH} snapshot_after_train: false"
    )
    conf = Config(
        bucket.session,
        protoFile="solver.prototxt",
        modelPath="model",
        labelColumn="cls",
        stream=True,
        cacheSize=data.nbytes // 10,
    )
    driver = CaffeOnSpark(bucket.session)
    return observe(
        bucket,
        lambda: driver.train(DataSource(bucket.session).getSource(conf, True)),
        lambda: len(driver.history) > 0,
    )


def _random_rows(count: int, seed: int) -> Iterator[bytes]:
    """Random bytes do not compress, and neither do image files."""
    random = np.random.default_rng(seed)
    return (random.bytes(_ROW_BYTES) for _ in range(count))


def _write_parquet(bucket: Bucket, data: _Data) -> None:
    local = Path("part")
    group_rows = _SMALL_GROUP_ROWS if data.source == "small-groups" else _GROUP_ROWS
    for first in range(0, data.rows, _FILE_ROWS):
        count = min(_FILE_ROWS, data.rows - first)
        table = pa.table({"data": list(_random_rows(count, first)), "cls": np.arange(count) % 10})
        # Spark's writer keeps pages near 1 MB. pyarrow looks at their size only after each batch.
        pq.write_table(table, local, row_group_size=group_rows, write_batch_size=100)
        bucket.upload(local, f"{data.name}/{first:09d}.parquet")


def _write_tars(bucket: Bucket, data: _Data) -> None:
    numbered = enumerate(_random_rows(data.rows, 0))
    samples = ({"data": row, "cls": b"%d" % (number % 10)} for number, row in numbered)
    shards = []
    for shard in write_tars(samples, ".", _TAR_BYTES):
        bucket.upload(Path(shard.name), f"{data.name}/{shard.name}")
        shards.append(shard)
    Path(INDEX_NAME).write_bytes(serialize_index(shards))
    bucket.upload(Path(INDEX_NAME), f"{data.name}/{INDEX_NAME}")
