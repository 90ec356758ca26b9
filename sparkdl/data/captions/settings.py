"""The converters of the caption tools' numbers, for both their flags and their arguments."""

from sparkdl.data.captions.vocabulary import ALL_WORDS
from sparkdl.errors import SettingError


def caption_length(value: object) -> int:
    digits = str(value).strip()
    if not (digits.isdecimal() and int(digits) >= 2):
        raise SettingError(
            f"must be a whole number, 2 or more, not {value!r}. It counts the words and the 0 that "
            "starts or ends them."
        )
    return int(digits)


def vocabulary_size(value: object) -> int:
    digits = str(value).strip()
    if not (digits == str(ALL_WORDS) or (digits.isdecimal() and int(digits) > 0)):
        raise SettingError(
            f"must be a whole number, 1 or more, or -1 for all words, not {value!r}."
        )
    return int(digits)
