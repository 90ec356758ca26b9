"""The ids of words, and the sentences of ids that an LRCN net reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sparkdl.errors import SparkdlError

UNKNOWN_WORD = "UNK"
UNKNOWN_ID = 1
#: The id that starts and ends a sentence.
BOUNDARY_ID = 0
PADDING = -1
#: The size that keeps every word.
ALL_WORDS = -1


class Sentences(NamedTuple):
    """One caption as three lists of the same length. The fields' names are those of the columns."""

    input_sentence: list[int]
    cont_sentence: list[int]
    target_sentence: list[int]


@dataclass(frozen=True)
class Vocabulary:
    #: The words of the ids 1, 2, 3 and so on. The first stands for any unknown word.
    words: tuple[str, ...]

    @staticmethod
    def of_counts(counts: Mapping[str, int], size: int) -> "Vocabulary":
        """Keeps the `size` most frequent words. Those with equal counts are in sorted order."""
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        kept = ranked if size == ALL_WORDS else ranked[:size]
        return Vocabulary((UNKNOWN_WORD, *kept))

    def ids_of(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN_ID) for word in words]

    def caption_of(self, ids: Iterable[float | None]) -> str:
        """Joins the words of `ids`, which may be whole floats, as a net's features are."""
        return " ".join(self._word_of(each) for each in ids if each not in (BOUNDARY_ID, PADDING))

    def _word_of(self, number: float | None) -> str:
        if number is None or not float(number).is_integer():
            raise SparkdlError(
                f"it holds {'null' if number is None else number}, which is not a word's id. If "
                "these are a net's scores, take their ArgMax first."
            )
        if not 1 <= number <= len(self.words):
            raise SparkdlError(
                f"it holds the id {number:.0f}, but the vocabulary's ids are 1 to "
                f"{len(self.words)}. Load the vocabulary with which these ids were made. A net "
                f"that has more than {len(self.words) + 1} outputs can also predict such an id."
            )
        return self.words[int(number) - 1]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, start=1)}


def to_sentences(ids: Sequence[int], length: int) -> Sentences:
    """The boundary takes one of the `length` places, and words that do not fit are dropped."""
    kept = list(ids[: length - 1])
    padding = [PADDING] * (length - 1 - len(kept))
    return Sentences(
        input_sentence=[BOUNDARY_ID, *kept, *padding],
        cont_sentence=[0, *[1] * len(kept), *padding],
        target_sentence=[*kept, BOUNDARY_ID, *padding],
    )
