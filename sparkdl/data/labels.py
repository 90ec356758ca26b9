"""Labels as text: numbers, class names, and the file that lists the names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import Storage
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.paths import display
from sparkdl.storage.text import decode_text

#: The names of the classes 0, 1, 2 and so on.
Classes = tuple[str, ...]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text.strip()) else None


def format_label(label: float | str) -> str:
    return label if isinstance(label, str) else f"{label:.15g}"


def class_key(name: str) -> str:
    """Returns the form in which names are compared. macOS stores accents apart from letters."""
    return unicodedata.normalize("NFC", name.strip())


def are_names(labels: Iterable[str], classes: Classes) -> bool:
    """Returns whether the labels are to be looked up as names in the known `classes`.

    Labels that all look like numbers are names only if each of them is among the classes.
    """
    if not classes:
        return False
    distinct = set(labels)
    if any(as_number(label) is None for label in distinct):
        return True
    return set(map(class_key, distinct)).issubset(classes)


def sorted_classes(names: Iterable[str]) -> Classes:
    return tuple(sorted(set(map(class_key, names))))


def classes_beside(model_path: str) -> str:
    return f"{model_path}.classes.txt"


def read_classes(storage: Storage, path: str) -> Classes:
    """Reads a name from each line. Their order counts, so only the last lines may be blank."""
    found = storage.find(path, "list of classes")
    data = storage.read(found)
    refuse_impostor(data, display(found))
    lines = decode_text(data).rstrip().split("\n")
    names = [class_key(_unquoted(line)) for line in lines]
    if "" in names:
        raise SparkdlError(
            f"{display(found)}, line {names.index('') + 1}: it is blank, but each line names one "
            "class, counted from 0. Remove the line, or name its class."
        )
    return tuple(names)


def serialize_classes(classes: Sequence[str]) -> bytes:
    return "".join(" ".join(name.splitlines()) + "\n" for name in classes).encode()


def _unquoted(line: str) -> str:
    """Removes what a spreadsheet adds: quotes, and the separators of empty columns."""
    cell = line.strip().rstrip(",;")
    return re.sub(r'^"(.*)"$', lambda match: match[1].replace('""', '"'), cell)
