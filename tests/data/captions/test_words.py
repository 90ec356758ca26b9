import pytest

from sparkdl.data.captions.words import split_words


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A man's  HAT. ", ["a", "man", "'", "s", "hat"]),
        ("Mr. X_1 waits...", ["mr", ".", "x_1", "waits", "..."]),
        ('a sign, "stop".', ["a", "sign", ', "', "stop", '".']),
        ("one,\n(two)\r\n", ["one", ", (", "two", ")"]),
        ("Cafe\u0301 Ёлка", ["café", "ёлка"]),
        ("एक बिल्ली", ["एक", "बिल्ली"]),
        ("one,\xa0(two", ["one", ", (", "two"]),
        ("UNK", ["unk"]),
        (" . ", []),
        ("", []),
    ],
)
def test_words(caption, words):
    assert split_words(caption) == words
