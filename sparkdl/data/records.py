"""What all sources of records have in common."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from sparkdl.arrays import Array
from sparkdl.data.labels import Classes
from sparkdl.data.order import Blocks

_SAMPLE_RECORDS = 16


class Encoded(NamedTuple):
    """The bytes of an image file."""

    data: bytes


#: One record's part of a column. An array that is an image is channels x height x width.
Value: TypeAlias = Encoded | Array | float | str
#: A whole batch as one array, or else a function from a record's place in the batch to its value.
#: The function may raise BadRecord, and may be called from several threads.
Column: TypeAlias = Array | Callable[[int], Value]


@dataclass(frozen=True)
class Records:
    """A batch of records. `id_of` takes a record's place in the batch."""

    count: int
    id_of: Callable[[int], str]
    #: One for each top of the data layer. A source without labels lacks that one.
    columns: Sequence[Column]

    def value(self, column: int, index: int) -> Value:
        values = self.columns[column]
        return values(index) if callable(values) else values[index]


#: Reads the records at the given indices. Only one thread at a time may call it.
Reader: TypeAlias = Callable[[Sequence[int]], Records]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Describes a source in plain values. With it, any process can read any record."""

    #: What messages call it.
    name: str
    blocks: Blocks
    #: The names of its classes, if it knows them, and whether its labels are these names.
    classes: Classes = ()
    labels_are_names: bool = False
    #: Whether its images are ordinary files, which EXIF may rotate and whose channels may vary.
    photos: bool = False
    #: Where its data, labels and ids were found, in words for the user.
    column_summary: str = ""
    #: The distinct labels in ascending order, if they are numbers and have all been read.
    label_numbers: tuple[float, ...] = field(default=(), repr=False)

    def __len__(self) -> int:
        return self.blocks.count

    def open(self, shuffled: bool = False) -> Reader:
        raise NotImplementedError

    def files(self) -> Sequence[str]:
        """Returns the local files that a host must have in order to read the records."""
        return ()

    def file_of(self, index: int) -> str | None:
        """Returns the path or the URI of a record's image, if that is a file of its own."""
        return None

    def gathered(self, path: str) -> "Dataset":
        """Returns a dataset whose `files()` hold every record. It may write a file at `path`."""
        return self

    def moved(self, places: Mapping[str, str]) -> "Dataset":
        """Returns a dataset that reads each of `files()` from the path that `places` gives it."""
        return self

    def with_blocks(self, blocks: Blocks) -> "Dataset":
        return replace(self, blocks=blocks)

    def sample(self) -> Records:
        """Reads a few records, from which to learn shapes."""
        read = self.open()
        return read(self.sample_indices())

    def sample_indices(self) -> range:
        """Returns a few evenly spaced indices, beginning with the first."""
        return range(0, len(self), math.ceil(len(self) / _SAMPLE_RECORDS))


Block = TypeVar("Block")


class BlockCache(Generic[Block]):
    """Keeps the latest blocks: a whole window of them for a shuffled order, and else only one."""

    def __init__(self, blocks: Blocks, shuffled: bool, load: Callable[[range], Block]) -> None:
        self._blocks = blocks
        self._load = load
        self._capacity = blocks.blocks_per_window if shuffled else 1
        self._held: OrderedDict[int, Block] = OrderedDict()

    def locate(self, index: int) -> tuple[Block, int]:
        """Returns the block that has this record, and the record's place in it."""
        size = self._blocks.records_per_block
        number, offset = divmod(index, size)
        if number in self._held:
            self._held.move_to_end(number)
        else:
            if len(self._held) >= self._capacity:
                self._held.popitem(last=False)
            first = number * size
            self._held[number] = self._load(range(first, min(first + size, self._blocks.count)))
        return self._held[number], offset
