"""Reads and decodes the batches of a data layer."""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from sparkdl.data.images.batches import Allocate, DecodePool, empty_bytes
from sparkdl.data.order import Order
from sparkdl.data.records import Dataset, Records
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.inputs.batches import Batch, LabelRanges, assemble
from sparkdl.models.caffe.inputs.specs import DataSpec


@dataclass(frozen=True)
class NetInput:
    """A data layer and its records."""

    spec: DataSpec
    dataset: Dataset
    #: Where `dataset` is only one trainer's shard: the number of records in all shards.
    whole: int | None = None


class RecordSeries(Protocol):
    """The records of endless epochs, by their positions."""

    def read(self, position: int, count: int) -> Records: ...

    def close(self) -> None: ...


@runtime_checkable
class _OrdersItself(Protocol):
    """A dataset that cannot be read by index."""

    def open_stream(self, seed: int | None) -> RecordSeries: ...


class _IndexedSeries:
    def __init__(self, dataset: Dataset, seed: int | None) -> None:
        self._order = Order(dataset.blocks, seed)
        self._read = dataset.open(seed is not None)

    def read(self, position: int, count: int) -> Records:
        return self._read(self._order.indices(position, count).tolist())

    def close(self) -> None:
        """Its files are closed when nothing refers to them."""


def _open_series(dataset: Dataset, seed: int | None) -> RecordSeries:
    if isinstance(dataset, _OrdersItself):
        return dataset.open_stream(seed)
    return _IndexedSeries(dataset, seed)


class BatchSource:
    """Makes the batch at any position of an input's epochs. One thread at a time may use it."""

    def __init__(
        self,
        net_input: NetInput,
        labels: LabelRanges,
        threads: int,
        seed: tuple[int, int] = (0, 0),
        shuffle: bool = False,
        refill: bool = False,
        allocate: Allocate = empty_bytes,
    ) -> None:
        """`seed` is the run's, and a number that sets this input's crops apart from the others'.

        With `refill`, a batch keeps its size when records are skipped. `allocate` gives the memory
        that a batch's images are decoded into.
        """
        self._input = net_input
        self._labels = labels
        self._seed = seed
        self._refill = refill
        self._allocate = allocate
        self._records = _open_series(net_input.dataset, seed[0] if shuffle else None)
        self._decoders = DecodePool(threads)

    def batch(self, positions: range) -> Batch:
        size = len(positions)
        skipped: dict[str, str] = {}
        # A batch with no good record at all takes the next records.
        for start in range(positions.start, positions.start + len(self._input.dataset), size):
            batch = assemble(
                records=self._records.read(start, size),
                spec=self._input.spec,
                labels=self._labels,
                seed=(1, *self._seed, start),
                mapper=self._decoders.map,
                refill=self._refill,
                allocate=self._allocate,
            )
            if not (skipped or batch.skipped):
                return batch
            skipped |= batch.skipped
            if batch.rows or not self._refill:
                return replace(batch, skipped=skipped)
        place, cause = next(iter(skipped.items()))
        raise SparkdlError(f"every record is bad. The first is {place}: {cause}")

    def stop_reading(self) -> None:
        """Any thread may call it, so that a batch which waits for a stream ends at once."""
        self._records.close()

    def close(self) -> None:
        self.stop_reading()
        self._decoders.close()
