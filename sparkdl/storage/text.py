"""Decodes text files, in whichever common encoding they were saved."""

import math

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16, UTF-32 or Latin-1, and ends every line with a line feed."""
    # The library also judges whether a sample reads like prose. Paths and class names do not, and
    # it would then take valid UTF-8 for something else. These arguments turn that test off: the
    # sample is a single byte, and the threshold accepts any text.
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        chunk_size=1,
        threshold=math.inf,
        steps=1,
        preemptive_behaviour=False,
    )
    text = str(matches.best())
    # UTF-16 with no byte-order mark may be decoded as UTF-8, which leaves zeros in the text.
    text = text.replace("\ufeff", "").replace("\0", "")
    return text.replace("\r\n", "\n").replace("\r", "\n")
