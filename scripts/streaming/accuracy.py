"""LeNet on Fashion-MNIST in ten files, with a cache of a tenth of the data."""

import statistics
import sys
from pathlib import Path

import fashion_mnist
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from benchmarks import measuring

from sparkdl import Shards
from sparkdl.ml import TaskEstimator
from streaming.bucket import Bucket
from streaming.tasks import LeNet

_EPOCHS = 3
_FILES = 10


def run(bucket: Bucket, source: Path, rounds: int) -> None:
    print(f"\n{__doc__}\n")
    images, labels = fashion_mnist.load(source, "train")
    orders = {
        "sorted": np.argsort(labels, kind="stable"),
        "shuffled": np.random.default_rng(0).permutation(len(labels)),
    }
    for name, order in orders.items():
        for number, rows in enumerate(np.split(order, _FILES)):
            _upload(bucket, f"{name}/{number}.parquet", images[rows], labels[rows])
    _upload(bucket, "test.parquet", *fashion_mnist.load(source, "test"))
    scores: dict[str, list[float]] = {name: [] for name in orders}
    for seed in range(rounds):
        for name in orders:
            scores[name].append(_accuracy(bucket, name, images.nbytes // 10, seed))
            print(f"Seed {seed}, {name}: {scores[name][-1]:.4f}", file=sys.stderr)
    measuring.header("Files", *(f"Seed {seed}" for seed in range(rounds)), "Mean")
    for name, values in scores.items():
        measuring.row(name, *(f"{each:.4f}" for each in (*values, statistics.mean(values))))


def _upload(bucket: Bucket, name: str, images: np.ndarray, labels: np.ndarray) -> None:
    table = pa.table({"data": [each.tobytes() for each in images], "label": labels.astype(int)})
    pq.write_table(table, "part")
    bucket.upload(Path("part"), name)


def _accuracy(bucket: Bucket, name: str, cache_bytes: int, seed: int) -> float:
    shards = Shards(bucket.uri(name), validation=bucket.uri("test.parquet"), cacheSize=cache_bytes)
    estimator = TaskEstimator(
        task=LeNet(), inputCols=["data", "label"], epochs=_EPOCHS, batchSize=64, seed=seed
    )
    (accuracy,) = estimator.fit(shards).history[-1]["validation"]["accuracy"]
    return accuracy
