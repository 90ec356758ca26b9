"""A vocabulary as a Spark text folder, in which line k has the word of the id k."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from sparkdl.data.captions.vocabulary import UNKNOWN_WORD, Vocabulary
from sparkdl.data.captions.words import split_words
from sparkdl.errors import SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.moving import refuse_incomplete
from sparkdl.storage.paths import display
from sparkdl.storage.text import decode_text

#: The second begins the vocabularies of Caffe's own LRCN models.
_FIRST_LINES = (UNKNOWN_WORD, "<unk>")


class _Line(NamedTuple):
    place: str
    word: str


def write_vocabulary(storage: Storage, folder: str, vocabulary: Vocabulary) -> None:
    text = "".join(f"{word}\n" for word in vocabulary.words)
    storage.publish(f"{folder}/part-00000", text.encode())
    storage.publish(f"{folder}/_SUCCESS", b"")


def read_vocabulary(storage: Storage, path: str) -> Vocabulary:
    """Reads a folder of parts, or a single file."""
    lines = [line for part in _parts(storage, path) for line in _read_lines(storage, part)]
    while lines and not lines[-1].word:
        lines.pop()
    if not lines:
        raise SparkdlError(
            f"the vocabulary {display(path)} has no words. Name another, or delete it and make it "
            "again."
        )
    _check_ids(lines)
    _warn_of_unusable(lines[1:])
    return Vocabulary(tuple(line.word for line in lines))


def _parts(storage: Storage, path: str) -> list[str]:
    if not storage.is_folder(path):
        return [path]
    refuse_incomplete(storage, path)
    # As in Spark, these beginnings hide a file.
    names = [name for name in storage.names(path) if not name.startswith((".", "_"))]
    return [f"{path}/{name}" for name in sorted(names)]


def _read_lines(storage: Storage, path: str) -> Iterator[_Line]:
    data = storage.read(path)
    # Spark writes an empty part for an empty partition.
    if not data:
        return
    name = display(path)
    refuse_impostor(data, name)
    for number, line in enumerate(decode_text(data).removesuffix("\n").split("\n"), start=1):
        yield _Line(f"{name}, line {number}", unicodedata.normalize("NFC", line.strip()))


def _check_ids(lines: list[_Line]) -> None:
    """Refuses what suggests that the words have moved from their lines."""
    if lines[0].word not in _FIRST_LINES:
        raise SparkdlError(
            f'{lines[0].place}: it is "{lines[0].word[:40]}", but a vocabulary begins with the '
            f"line {UNKNOWN_WORD}, and has one word on each line. Give what Vocab.save or "
            "-vocabDir has written, with no other files in its folder."
        )
    places: dict[str, str] = {}
    for place, word in lines:
        if not word:
            raise SparkdlError(
                f"{place}: it is blank, but a word's id is the number of its line. Remove the "
                "line, or put back its word."
            )
        if word in places:
            raise SparkdlError(
                f'{place}: "{word}" is also in {places[word]}, but a word has one id. If the file '
                "is a copy, remove it. Otherwise put another word on that line."
            )
        places[word] = place


def _warn_of_unusable(lines: list[_Line]) -> None:
    # Another word follows, since a full stop is a word only within a caption.
    unusable = [line for line in lines if split_words(f"{line.word} a")[:-1] != [line.word]]
    if unusable:
        log.warning(
            'no caption can match %s of the vocabulary, such as "%s" (%s). A line should hold one '
            "word, in lower case.",
            format_count(len(unusable), "line"),
            unusable[0].word[:40],
            unusable[0].place,
        )
