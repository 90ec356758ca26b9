"""`Vocab`: counts the words of a DataFrame's captions, and saves and loads them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession

from sparkdl.config.settings import text
from sparkdl.data.captions.settings import vocabulary_size
from sparkdl.data.captions.vocabulary import Vocabulary
from sparkdl.data.captions.vocabulary_files import read_vocabulary, write_vocabulary
from sparkdl.data.captions.words import split_words
from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.spark.captions.arguments import (
    check_frame,
    checked,
    classic_session,
    find_input,
    text_column,
)
from sparkdl.spark.failures import explained
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.paths import display


class Vocab:
    """Gives each word an id. UNK has the id 1, and the most frequent word has the id 2."""

    def __init__(self, sc: SparkContext | SparkSession) -> None:
        self._storage = HadoopStorage(classic_session(sc, "Vocab"))
        self._vocabulary: Vocabulary | None = None

    def genFromData(self, dataset: DataFrame, columnName: str, vocabSize: int) -> None:
        """Takes the column's `vocabSize` most frequent words, beside UNK. -1 takes all."""
        check_frame("dataset", dataset)
        size = checked("vocabSize", vocabSize, vocabulary_size)
        self._vocabulary = count_vocabulary(dataset, checked("columnName", columnName, text), size)

    def save(self, vocabFilePath: str | os.PathLike[str]) -> None:
        """Writes a Spark text folder, at a path that must be free."""
        vocabulary = vocabulary_of(self)
        path = self._storage.spark_path(checked("vocabFilePath", vocabFilePath, text))
        clear_drafts(self._storage, path)
        if self._storage.exists(path):
            raise SparkdlError(
                f"{display(path)} exists already, and a model may depend on its ids. Delete it, or "
                "save the vocabulary under another path."
            )
        self._storage.check_writable(path)
        with drafting(self._storage, path) as draft:
            write_vocabulary(self._storage, draft, vocabulary)

    def load(self, vocabFilePath: str | os.PathLike[str]) -> None:
        """Reads a text folder or one file, in which line k, counted from 1, has the id k."""
        path = find_input(self._storage, "vocabFilePath", vocabFilePath, "vocabulary")
        self._vocabulary = read_vocabulary(self._storage, path)


def vocabulary_of(vocab: object) -> Vocabulary:
    if not isinstance(vocab, Vocab):
        raise SparkdlError(f"vocab must be a sparkdl.Vocab, not a {type(vocab)}.")
    if vocab._vocabulary is None:
        raise SparkdlError("this Vocab has no words yet. Call its genFromData or its load first.")
    return vocab._vocabulary


def count_vocabulary(frame: DataFrame, column_name: str, size: int) -> Vocabulary:
    captions = text_column(frame, column_name)
    with explained("count the words"):
        partial_counts = frame.select(captions.values).rdd.mapPartitions(_count_words)
        counts = partial_counts.fold(Counter(), Counter.__iadd__)
    if not counts:
        raise SparkdlError(f'the column "{captions.name}" has no words. Give rows with captions.')
    vocabulary = Vocabulary.of_counts(counts, size)
    last_id = len(vocabulary.words)
    log.info(
        "The vocabulary has UNK and %s of the %s words. Its last id is %d, so a net needs an "
        "input_dim and a num_output of %d or more.",
        f"{last_id - 1:,}",
        f"{len(counts):,}",
        last_id,
        last_id + 1,
    )
    return vocabulary


def _count_words(rows: Iterable[Any]) -> Iterator[Counter[str]]:
    yield Counter(word for (caption,) in rows for word in split_words(caption or ""))
