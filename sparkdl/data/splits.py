"""Recognizes the names under which data sets keep their training and test parts."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_TRAINING_WORDS = ("train", "training")
#: Where a data set has several of these parts, a job tests on the first.
_TEST_WORDS = ("val", "valid", "validation", "test", "testing", "eval", "dev")
_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(_TRAINING_WORDS + _TEST_WORDS)})(?=set|data|images|[^a-z]|$)"
)


class Split(NamedTuple):
    training: str
    test: str


def is_split_name(name: str) -> bool:
    return name.lower() in _TRAINING_WORDS + _TEST_WORDS


def has_split_word(name: str) -> bool:
    return _WORD.search(name.lower()) is not None


def find_split(names: Iterable[str]) -> Split | None:
    """Finds two names that differ only in the word for their part, like "a_train" and "a_test".

    One such word alone proves nothing: "bullet_train" and "test_tube" are classes.
    """
    # The names by the text before and after their word, and then by the word.
    groups: dict[tuple[str, str], dict[str, str]] = {}
    # Of names that differ only in case, the one in lower case is taken.
    for name in sorted(names, key=lambda name: (name != name.lower(), name)):
        if match := _WORD.search(name.lower()):
            around = (match.string[: match.start()], match.string[match.end() :])
            groups.setdefault(around, {}).setdefault(match[1], name)
    for around in sorted(groups):
        by_word = groups[around]
        training = [by_word[word] for word in _TRAINING_WORDS if word in by_word]
        tests = [by_word[word] for word in _TEST_WORDS if word in by_word]
        if training and tests:
            return Split(training[0], tests[0])
    return None
