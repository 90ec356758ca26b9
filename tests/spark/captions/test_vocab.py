from pathlib import Path

import pytest

from sparkdl import Vocab
from tests.support import refusal


@pytest.fixture
def captions(spark):
    texts = ["The dog, the UNK.", None, "the cat", "", "Dog"]
    return spark.createDataFrame([(each,) for each in texts], "text string").repartition(7)


def test_it_is_saved_as_a_text_folder_and_loaded(spark, captions):
    vocab = Vocab(spark)
    vocab.genFromData(captions, "text", -1)
    vocab.save("viewfs://test/d/vocabulary")
    lines = spark.sparkContext.textFile("viewfs://test/d/vocabulary", 1).collect()
    assert lines == ["UNK", "the", "dog", ",", "cat", "unk"]
    vocab.genFromData(captions, "text", 2)
    vocab.save(vocabFilePath=Path("new/short"))
    assert Path("new/short/part-00000").read_text() == "UNK\nthe\ndog\n"
    vocab.load("viewfs://test/d/vocabulary")
    assert "exists already" in refusal(vocab.save, "new/short")
    vocab.save("copy")
    assert Path("copy/part-00000").read_text().splitlines() == lines


def test_mistakes(spark, captions):
    vocab = Vocab(spark)
    lists = captions.selectExpr("array(text) AS text")
    assert "has no words yet" in refusal(vocab.save, "vocab")
    assert 'vocabulary "gone" does not exist' in refusal(vocab.load, "gone")
    assert "or -1 for all" in refusal(vocab.genFromData, captions, "text", 0)
    assert "explode" in refusal(vocab.genFromData, lists, "text", -1)
    assert "has no words" in refusal(vocab.genFromData, captions.limit(0), "text", -1)
