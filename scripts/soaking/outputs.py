"""A job's files: damaging its newest checkpoint, and listing what it has left."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

_ITERATION = re.compile(r"iter(?:_|ation-)(\d+)")


@dataclass(frozen=True)
class Damage:
    details: str
    #: The name by which a warning must call the checkpoint.
    name: str
    path: Path
    data: bytes

    def remains(self) -> bool:
        """A driver may be killed before it has replaced or deleted the damaged file."""
        return self.path.exists() and self.path.read_bytes() == self.data


def _iteration(path: Path) -> int:
    return int(_ITERATION.findall(str(path))[-1])


def damage_newest(output: Path, chance: random.Random) -> Damage | None:
    """Returns None if there is no checkpoint yet."""
    # These are written last, so only a finished checkpoint has one.
    finished = [*output.glob("snap_*.solverstate*"), *output.glob("*/*/checkpoint.json")]
    if not finished:
        return None
    newest = max(finished, key=_iteration)
    if newest.parent == output:
        files = [newest, newest.with_name(newest.name.replace("solverstate", "caffemodel"))]
    else:
        files = sorted(newest.parent.glob("[!.]*"))
    path = chance.choice(files)
    data = bytearray(path.read_bytes())
    at = chance.choice([place for place, value in enumerate(data) if value])
    how = chance.choice(["zeros in", "a flipped bit in", "the end cut off"])
    if how == "zeros in":
        data[at : at + 256] = bytes(len(data[at : at + 256]))
    elif how == "a flipped bit in":
        data[at] ^= 1 << chance.randrange(8)
    else:
        del data[at:]
    path.write_bytes(data)
    if newest.parent == output:
        return Damage(f"{how} {path.name}", path.name, path, bytes(data))
    folder = newest.parent.name
    return Damage(f"{how} {folder}/{path.name}", folder, path, bytes(data))


def listing(output: Path) -> list[str]:
    """The files and folders, in terms that are the same for all runs of one job.

    A task's checkpoint before the last may be one for recovery, so its iteration is left out.
    """
    names = [str(path.relative_to(output)).removesuffix(".h5") for path in output.rglob("*")]
    return sorted(re.sub(r"iteration-\d+", "iteration-N", name) for name in names)
