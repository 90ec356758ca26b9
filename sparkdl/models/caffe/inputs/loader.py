"""Reads and decodes batches ahead of the net, in threads."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

from sparkdl.arrays import Array
from sparkdl.data.order import Order
from sparkdl.data.records import Dataset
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


class BatchSource:
    """Makes the batch at any position of a feed's stream. One thread at a time may use it."""

    def __init__(
        self,
        feed: NetInput,
        labels: LabelRanges,
        threads: int,
        seed: tuple[int, int] = (0, 0),
        shuffle: bool = False,
        refill: bool = False,
    ) -> None:
        """`seed` is the run's, and a number that sets this feed's crops apart from the others'.

        With `refill`, a batch keeps its size when records are skipped.
        """
        self._feed, self._labels, self._threads, self._seed = feed, labels, threads, seed
        self._refill = refill
        self._order = Order(feed.dataset.blocks, seed[0] if shuffle else None)
        self._read = feed.dataset.open(shuffle)
        self._decoders = ThreadPoolExecutor(threads, "sparkdl-decode")

    def batch(self, positions: range) -> Batch:
        spec, size, skipped = self._feed.spec, len(positions), dict[str, str]()
        # A batch with no good record at all takes the next records.
        for start in range(positions.start, positions.start + len(self._feed.dataset), size):
            records = self._read(self._order.indices(start, size).tolist())
            seed = (1, *self._seed, start)
            batch = assemble(records, spec, self._labels, seed, self._map, self._refill)
            skipped |= batch.skipped
            if batch.rows or not self._refill:
                return replace(batch, skipped=skipped)
        place, cause = next(iter(skipped.items()))
        raise SparkdlError(f"every record is bad. The first is {place}: {cause}")

    def close(self) -> None:
        self._decoders.shutdown()

    def _map(self, decode: Callable[[int], Array | None], indices: range) -> Iterable[Array | None]:
        if self._threads == 1:
            return map(decode, indices)
        size = -(-len(indices) // (2 * self._threads))
        chunks = [indices[at : at + size] for at in range(0, len(indices), size)]
        decoded = self._decoders.map(lambda chunk: [decode(index) for index in chunk], chunks)
        return [image for chunk in decoded for image in chunk]


class Batches(Protocol):
    def batch(self, positions: range) -> Batch: ...

    def close(self) -> None: ...


class Prefetcher:
    """Iterates over the batches at `positions`, with at most `depth` made ahead.

    A batch's error is raised when that batch is due. The threads end on `close`, or when nothing
    refers to the prefetcher any more.
    """

    def __init__(self, source: Batches, positions: Iterable[range], depth: int) -> None:
        self._source, self._positions = source, iter(positions)
        self._worker = ThreadPoolExecutor(1, "sparkdl-read")
        self._ahead: deque[Future[Batch]] = deque()
        for _ in range(depth):
            self._request()

    def __iter__(self) -> "Prefetcher":
        return self

    def __next__(self) -> Batch:
        if not self._ahead:
            raise StopIteration
        batch = self._ahead[0].result()
        self._ahead.popleft()
        self._request()
        return batch

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._source.close()

    def _request(self) -> None:
        if (positions := next(self._positions, None)) is not None:
            self._ahead.append(self._worker.submit(self._source.batch, positions))
