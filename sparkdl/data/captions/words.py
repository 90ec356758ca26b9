"""Splits a caption into words."""

import re
import sys
import unicodedata
from functools import cache

#: These become blanks, so that every word can be a line of a text file.
_INVISIBLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ufeff]")


def split_words(caption: str) -> list[str]:
    """Returns the lower-cased runs of word characters and of others, without a final full stop."""
    text = unicodedata.normalize("NFC", _INVISIBLE.sub(" ", caption).lower())
    runs = map(str.strip, _run_pattern().findall(text))
    words = [run for run in runs if run]
    return words[:-1] if words[-1:] == ["."] else words


@cache
def _run_pattern() -> re.Pattern[str]:
    # Python's \w leaves out combining marks, so it would split Hindi or Thai at each vowel.
    characters = map(chr, range(sys.maxunicode + 1))
    marks = "".join(each for each in characters if unicodedata.category(each).startswith("M"))
    # The check for ASCII spares most words a search through the marks.
    return re.compile(rf"\w+(?:(?![ -~])[{marks}]\w*)*|\W+")
