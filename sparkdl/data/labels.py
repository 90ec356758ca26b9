"""Labels as text: numbers, class names, and the file that lists the names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import Storage, display
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.text import decode_text

#: The names of the classes 0, 1, 2 and so on.
Classes = tuple[str, ...]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text.strip()) else None


def format_label(label: float | str) -> str:
    return label if isinstance(label, str) else f"{label:.15g}"


def class_key(name: str) -> str:
    """macOS stores the accents of a folder's name apart from their letters."""
    return unicodedata.normalize("NFC", name.strip())


def are_names(labels: Iterable[str], classes: Classes) -> bool:
    """Whether these are names, given that the model has `classes`.

    A name may look like a number.
    """
    distinct = set(labels)
    numeric = all(as_number(label) is not None for label in distinct)
    return bool(classes) and (not numeric or set(map(class_key, distinct)).issubset(classes))


def sorted_classes(names: Iterable[str]) -> Classes:
    return tuple(sorted(set(map(class_key, names))))


def classes_beside(model_path: str) -> str:
    return f"{model_path}.classes.txt"


def read_classes(storage: Storage, path: str) -> Classes:
    """One name on each line. A line's place is its class, so only the last ones may be blank."""
    found = storage.find(path, "list of classes")
    refuse_impostor(data := storage.read(found), display(found))
    names = [class_key(_unquoted(line)) for line in decode_text(data).rstrip().split("\n")]
    if "" in names:
        raise SparkdlError(
            f"{display(found)}, line {names.index('') + 1}: it is blank, but each line names one "
            "class, counted from 0. Remove the line, or name its class."
        )
    return tuple(names)


def serialize_classes(classes: Sequence[str]) -> bytes:
    return "".join(" ".join(name.splitlines()) + "\n" for name in classes).encode()


def _unquoted(line: str) -> str:
    """A spreadsheet saves a column with quotes, and with the separators of empty columns."""
    return re.sub(r'^"(.*)"$', lambda match: match[1].replace('""', '"'), line.strip().rstrip(",;"))
