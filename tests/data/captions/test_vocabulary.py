from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl.data.captions.vocabulary import Vocabulary, to_sentences
from sparkdl.data.captions.vocabulary_files import read_vocabulary, write_vocabulary
from sparkdl.data.captions.words import split_words
from sparkdl.storage.files import Storage
from tests.support import refusal

VOCABULARY = Vocabulary(("UNK", "a", "café", ".", "unk"))


def read_parts(parts):
    for name, data in parts.items():
        Storage().publish(f"vocab/{name}", data)
    return read_vocabulary(Storage(), "vocab")


def test_words_are_ranked_by_count_and_then_by_spelling():
    counts = {"dog": 2, "zebra": 5, "cat": 2, "ant": 1}
    assert Vocabulary.of_counts(counts, -1).words == ("UNK", "zebra", "cat", "dog", "ant")
    assert Vocabulary.of_counts(counts, 2).words == ("UNK", "zebra", "cat")


def test_ids_count_from_one():
    assert VOCABULARY.ids_of(["a", "yak", "unk"]) == [2, 1, 5]
    assert VOCABULARY.caption_of([0, 2.0, 1, 5, 0.0, -1.0]) == "a UNK unk"


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (6.0, "the id 6, but the vocabulary's ids are 1 to 5"),
        (-2, "the id -2"),
        (2.5, "ArgMax"),
        (float("nan"), "nan, which is not"),
        (None, "null, which is not"),
    ],
)
def test_a_number_that_is_no_id(number, message):
    assert message in refusal(VOCABULARY.caption_of, [2, number])


def test_sentences_are_padded_or_cut():
    assert to_sentences([7, 8], 4) == ([0, 7, 8, -1], [0, 1, 1, -1], [7, 8, 0, -1])
    assert to_sentences([7, 8, 9], 3) == ([0, 7, 8], [0, 1, 1], [7, 8, 0])
    assert to_sentences([], 2) == ([0, -1], [0, -1], [0, -1])


@given(st.text())
def test_the_words_of_any_caption_keep_their_ids_in_a_file(caption):
    vocabulary = Vocabulary.of_counts(Counter(split_words(caption)), -1)
    write_vocabulary(Storage(), "vocab", vocabulary)
    assert read_vocabulary(Storage(), "vocab") == vocabulary


def test_parts_are_read_in_order(capsys):
    parts = {
        "part-00002": b".\nunk\n\n",
        "part-00001": b"",
        "part-00000": "UNK\na\ncafé".encode(),
        ".part-00000.crc": b"crc",
        "_SUCCESS": b"{}",
    }
    assert read_parts(parts) == VOCABULARY
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_one_file_from_windows(encoding):
    Path("vocab.txt").write_bytes("UNK\r\na \r\ncafé\r\n.\r\nunk\r\n".encode(encoding))
    assert read_vocabulary(Storage(), "vocab.txt") == VOCABULARY


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"part-0": b"a\ncat\n"}, 'part-0, line 1: it is "a", but a vocabulary begins with'),
        ({"part-0": b"UNK\n\ncat\n"}, "part-0, line 2: it is blank"),
        ({"part-0": b"UNK\n", "part-0.bak": b"UNK\n"}, '"UNK" is also in vocab/part-0, line 1'),
        ({"part-0.gz": b"\x1f\x8b\x08"}, "gzip"),
        ({"_SUCCESS": b""}, "has no words"),
    ],
)
def test_files_whose_ids_are_in_doubt(parts, message):
    assert message in refusal(read_parts, parts)


def test_lines_that_no_caption_can_match(capsys):
    read_parts({"part-0": b"<unk>\na\nDog\ncat 12\n"})
    assert (
        '2 lines of the vocabulary, such as "Dog" (vocab/part-0, line 3)' in capsys.readouterr().err
    )
