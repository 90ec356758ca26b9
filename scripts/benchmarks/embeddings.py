"""MiniLM's embeddings of texts of mixed length, as a whole job from parquet to parquet.

All contenders have one worker on each core, and batches of 32.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from debian_packages import read_packages
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame
from pyspark.sql.functions import pandas_udf
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import measuring, ray_peer
from benchmarks.features import speed
from sparkdl.gang.cores import usable_cores
from sparkdl.ml import TextFeaturizer

#: The number of texts.
ROWS = {"minilm": 1536}
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32
PRECISIONS = ("fp32", "bf16")
#: The texts of an untimed job, whose embeddings are compared.
FIRST_JOB = 64
#: The model's own limit, which sentence-transformers and sparkdl read from its files.
MAX_LENGTH = 256
EMBEDDING = ArrayType(FloatType())


def with_transformers() -> Callable[[np.ndarray], np.ndarray]:
    """The mean of the tokens, normalized, as the model's card advises."""
    from transformers import AutoModel, AutoTokenizer

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def predict(texts: np.ndarray) -> np.ndarray:
        inputs = tokenizer(
            list(texts), padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"
        )
        mask = inputs["attention_mask"][:, :, None]
        means = (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        return torch.nn.functional.normalize(means, dim=1).numpy()

    return predict


@cache
def sentence_encoder() -> Callable[[list[str]], np.ndarray]:
    """It sorts the texts of each call by their length."""
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)
    return partial(SentenceTransformer(MODEL, device="cpu").encode, batch_size=BATCH)


def with_sentence_transformers(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
    for texts in batches:
        yield pd.Series(list(sentence_encoder()(texts.tolist())))


def for_ray() -> ray_peer.Model:
    encode = sentence_encoder()
    encode(["The first call is slower, and Spark's workers have had theirs."])
    return lambda batch: {"id": batch["id"], "features": encode(batch["text"].tolist())}


def run(args: argparse.Namespace) -> None:
    for name in args.rows:
        compare_with_peers(args, ROWS[name])


def write_texts(session: object, texts: list[str], name: str) -> str:
    """One file for each core."""
    path = str(Path(name).absolute())
    rows = session.createDataFrame(enumerate(texts), "id long, text string")
    rows.repartition(usable_cores()).write.parquet(path)
    return path


def with_udf(udf: Callable, peer: str, frame: DataFrame) -> DataFrame:
    with measuring.own_workers(frame.sparkSession, peer):
        return frame.select("id", udf("text").alias("features"))


def with_sparkdl(stage: TextFeaturizer, frame: DataFrame) -> DataFrame:
    return stage.transform(frame).select("id", "features")


def compare_with_peers(args: argparse.Namespace, count: int) -> None:
    session = args.session()
    texts = [text for text, _ in read_packages(whole=True)[0][:count]]
    source = write_texts(session, texts, "texts")
    batch_udf = predict_batch_udf(with_transformers, return_type=EMBEDDING, batch_size=BATCH)
    sorting_udf = pandas_udf(with_sentence_transformers, EMBEDDING)
    on_spark = {
        "`predict_batch_udf`": partial(with_udf, batch_udf, "predict_batch_udf"),
        "pandas UDF": partial(with_udf, sorting_udf, "pandas_udf"),
    }
    peers = [*on_spark, "Ray Data"]
    for precision in PRECISIONS:
        stage = TextFeaturizer(
            model=f"hf:{MODEL}", outputType="array", batchSize=BATCH, precision=precision
        )
        on_spark[precision] = partial(with_sparkdl, stage)
    few = session.read.parquet(write_texts(session, texts[:FIRST_JOB], "few_texts"))
    frame = session.read.parquet(source)
    embeddings = {}

    def embed_few(name: str) -> None:
        embeddings[name] = [row.features for row in sorted(on_spark[name](few).collect())]

    def timed_job(name: str) -> float:
        # Spark ends workers that are idle for a minute, so an untimed job loads the model first.
        embed_few(name)
        return speed(partial(on_spark[name], frame), count)

    contenders = {name: partial(timed_job, name) for name in on_spark}
    # sentence-transformers can then sort an actor's whole share.
    contenders["Ray Data"] = partial(ray_peer.speed, for_ray, source, count, batch=None)
    if not measuring.has_bfloat16():
        print("This processor has no bfloat16 instructions, so bf16 is not timed.\n")
        del contenders["bf16"]
        embed_few("bf16")
    results = measuring.without_untimed_work(measuring.alternate(contenders, args.rounds), count)
    measuring.comparison_header("texts")
    for precision in [each for each in PRECISIONS if each in results]:
        for peer in peers:
            measuring.compare(
                f"MiniLM, sparkdl in {precision} ({BATCH})", peer, results[peer], results[precision]
            )
    print()
    expected = np.array(embeddings["pandas UDF"])
    for precision in PRECISIONS:
        found = np.array(embeddings[precision])
        difference = np.abs(found - expected).max()
        # The embeddings are normalized.
        cosine = (found * expected).sum(1).min()
        print(
            f"{precision} against sentence-transformers: the largest difference is "
            f"{difference:.1e}, and the least cosine {cosine:.5f}."
        )
