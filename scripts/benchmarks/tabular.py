"""A small MLP on 2 million rows, against a plain loop over tensors in memory.

sparkdl fits a TaskEstimator to a DataFrame. A speed leaves out the first of two epochs.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import sparkdl
from benchmarks import measuring, ours
from sparkdl.ml import TaskEstimator

#: The batch.
ROWS = {"mlp": 256}
COUNT = 2_000_000
WIDTH = 32
EPOCHS = 2


class Classifier(sparkdl.Task):
    def model(self) -> nn.Module:
        hidden = [nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(64, 2))

    def loss(self, model: nn.Module, batch: dict) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch["features"]), batch["label"])


def make_rows() -> tuple[np.ndarray, np.ndarray]:
    features = np.random.default_rng(0).standard_normal((COUNT, WIDTH), np.float32)
    return features, (features[:, 0] * features[:, 1] > 0).astype(np.int64)


def write_rows(path: str) -> None:
    features, labels = make_rows()
    lists = pa.FixedSizeListArray.from_arrays(features.ravel(), WIDTH)
    pq.write_table(pa.table({"features": lists, "label": labels}), path, row_group_size=100_000)


def plain_loop(batch: int, fused: bool | None) -> float:
    features, labels = map(torch.from_numpy, make_rows())
    model = Classifier().model()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=fused)
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for rows in torch.randperm(COUNT).split(batch):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features[rows]), labels[rows]).backward()
            optimizer.step()
    return COUNT / (time.perf_counter() - began)


def with_sparkdl(session: object, source: str, batch: int) -> float:
    """The time between the ends of two epochs has all of the second one's work."""
    ends = []
    estimator = TaskEstimator(
        task=Classifier(),
        inputCols=["features", "label"],
        batchSize=batch,
        epochs=EPOCHS,
        clusterSize=1,
        callbacks=[lambda _: ends.append(time.perf_counter())],
    )
    estimator.fit(session.read.parquet(source))
    return COUNT / (ends[-1] - ends[-2])


def run(args: argparse.Namespace) -> None:
    if not args.rows:
        return
    source = str(Path("table.parquet").absolute())
    write_rows(source)
    measuring.comparison_header("rows")
    for name in args.rows:
        batch = ROWS[name]
        loop = partial(ours.in_new_process, plain_loop, batch)
        contenders = {
            "Plain loop": partial(loop, fused=None),
            "With fused AdamW": partial(loop, fused=True),
            "sparkdl": partial(with_sparkdl, args.session(), source, batch),
        }
        results = measuring.alternate(contenders, args.rounds)
        own = results.pop("sparkdl")
        for peer, theirs in results.items():
            measuring.compare(f"MLP ({batch})", peer, theirs, own)
