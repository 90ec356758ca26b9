"""Fine-tuning MiniLM as a text classifier on two trainers, against Hugging Face's Trainer.

Trainer runs under TorchDistributor at its defaults, but for one epoch. sparkdl has the same batch,
peak rate and clipping, and its own schedule. A speed is a whole job's, from parquet to a model.
"""

import argparse
import atexit
import logging
import os
import statistics
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import torch
import transformers
from debian_packages import read_packages
from pyspark.ml.torch.distributor import TorchDistributor

from benchmarks import measuring
from benchmarks.embeddings import MAX_LENGTH, MODEL
from sparkdl.gang.cores import usable_cores
from sparkdl.ml import TextClassifier, TextClassifierModel

#: The training rows and the test rows.
ROWS = {"text_classifier": (1200, 1000)}
TRAINERS = 2
#: These are Trainer's defaults.
BATCH = 8
RATE = 5e-5
MAX_NORM = 1.0


def one_rank(source: str, target: str, seed: int) -> None:
    torch.set_num_threads(max(1, usable_cores() // TRAINERS))
    transformers.set_seed(seed)
    rows = pq.read_table(source).to_pydict()
    names = sorted(set(rows["label"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = [
        {**tokenizer(text, truncation=True, max_length=MAX_LENGTH), "label": names.index(label)}
        for text, label in zip(rows["text"], rows["label"], strict=True)
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(names))
    )
    # Only with use_cpu does Trainer share the work between processes that have no GPU.
    arguments = transformers.TrainingArguments(
        f"{target}_checkpoints", num_train_epochs=1, seed=seed, use_cpu=True
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples, processing_class=tokenizer
    )
    assert arguments.world_size == TRAINERS
    trainer.train()
    trainer.save_model(target)
    torch.distributed.barrier()
    # Ending gloo's group can hang or abort, so the process ends without that.
    atexit.register(os._exit, 0)


def with_trainer(source: str, target: str, seed: int) -> None:
    distributor = TorchDistributor(num_processes=TRAINERS, local_mode=False, use_gpu=False)
    distributor.logger.setLevel(logging.ERROR)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        distributor.run(one_rank, source, target, seed)


def with_sparkdl(session: object, source: str, target: str, seed: int) -> None:
    classifier = TextClassifier(
        model=f"hf:{MODEL}",
        maxLength=MAX_LENGTH,
        batchSize=BATCH,
        learningRate=RATE,
        clipGradNorm=MAX_NORM,
        clusterSize=TRAINERS,
        seed=seed,
    )
    classifier.fit(session.read.parquet(source)).savePretrained(target)


class Contender:
    """Each job has the next seed, and keeps its model."""

    def __init__(self, name: str, train: Callable[[str, int], None], count: int) -> None:
        self._name = name
        self._train = train
        self._count = count
        self.models = []

    def __call__(self) -> float:
        seed = len(self.models)
        self.models.append(str(Path(f"{self._name}_{seed}").absolute()))
        began = time.perf_counter()
        self._train(self.models[-1], seed)
        return self._count / (time.perf_counter() - began)


def accuracy(folder: str, test: object) -> float:
    guessed = TextClassifierModel(model=f"hf:{folder}", maxLength=MAX_LENGTH).transform(test)
    return statistics.mean(row.label == row.predictedLabel for row in guessed.collect())


def run(args: argparse.Namespace) -> None:
    for name in args.rows:
        compare_with_trainer(args, *ROWS[name])


def compare_with_trainer(args: argparse.Namespace, count: int, test_count: int) -> None:
    session = args.session()
    training, test = read_packages(whole=True)
    schema = "text string, label string"
    source = str(Path("labelled_texts").absolute())
    session.createDataFrame(training[:count], schema).write.parquet(source)
    contenders = {
        "Trainer": Contender("trainer", partial(with_trainer, source), count),
        "sparkdl": Contender("sparkdl", partial(with_sparkdl, session, source), count),
    }
    results = measuring.alternate(contenders, args.rounds).values()
    measuring.comparison_header("texts")
    measuring.compare(f"MiniLM classifier ({TRAINERS} x {BATCH})", "`Trainer`", *results)
    print()
    test_frame = session.createDataFrame(test[:test_count], schema)
    for name, contender in contenders.items():
        scores = [accuracy(folder, test_frame) for folder in contender.models]
        each_seed = ", ".join(f"{score:.3f}" for score in scores)
        print(f"{name}'s accuracy is {statistics.mean(scores):.3f} ({each_seed}).", flush=True)
