"""What all sources of records have in common."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from sparkdl.arrays import Array
from sparkdl.data.labels import Classes
from sparkdl.data.order import Blocks


class Encoded(NamedTuple):
    """An image file."""

    data: bytes


#: One record's part of a column. An array that is an image is channels x height x width.
Value: TypeAlias = Encoded | Array | float | str
#: A whole batch as one array, or else a function from a record's place in the batch to its value.
#: That may raise BadRecord, and may be called from several threads.
Column: TypeAlias = Array | Callable[[int], Value]


@dataclass(frozen=True)
class Records:
    count: int
    id_of: Callable[[int], str]
    #: One for each top of the data layer. A source without labels lacks that one.
    columns: Sequence[Column]

    def value(self, column: int, index: int) -> Value:
        values = self.columns[column]
        return values(index) if callable(values) else values[index]


#: Takes the indices of some records. One thread at a time may call it.
Reader: TypeAlias = Callable[[Sequence[int]], Records]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Plain values, made on the driver, from which any process can read any record."""

    #: What messages call it.
    name: str
    blocks: Blocks
    #: The names of its classes, if it knows them, and whether its labels are these names.
    classes: Classes = ()
    labels_are_names: bool = False
    #: Its images are as users keep them: turned by EXIF, and some perhaps grey or with alpha.
    photos: bool = False
    #: Where its data, labels and ids were found, in words for the user.
    column_summary: str = ""
    #: The different labels in rising order, where they are numbers and are all at hand.
    label_numbers: tuple[float, ...] = field(default=(), repr=False)

    def __len__(self) -> int:
        return self.blocks.count

    def open(self, shuffled: bool = False) -> Reader:
        raise NotImplementedError

    def files(self) -> Sequence[str]:
        """A host that has these local files can read it."""
        return ()

    def gathered(self, path: str) -> "Dataset":
        """The same records, all in `files()`. It may write a file at `path` for that."""
        return self

    def moved(self, places: Mapping[str, str]) -> "Dataset":
        """The same records, where each of `files()` is at another path."""
        return self

    def with_blocks(self, blocks: Blocks) -> "Dataset":
        return replace(self, blocks=blocks)

    def sample(self) -> Records:
        """A few records, the first among them, from which to learn shapes."""
        return self.open()(range(0, len(self), -(-len(self) // 16)))


Block = TypeVar("Block")


class BlockCache(Generic[Block]):
    """Holds a shuffle's window of blocks or, in stored order, only the last one."""

    def __init__(self, blocks: Blocks, shuffled: bool, load: Callable[[range], Block]) -> None:
        self._blocks, self._load = blocks, load
        self._capacity = blocks.blocks_per_window if shuffled else 1
        self._held: OrderedDict[int, Block] = OrderedDict()

    def locate(self, index: int) -> tuple[Block, int]:
        """The block that has this record, and the record's place in it."""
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
