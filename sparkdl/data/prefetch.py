"""Makes the items of a series ahead of their use, in a thread."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Iterates over `items`, with at most `depth` made ahead.

    An item's error is raised when that item is due. The thread ends on `close`, or when nothing
    refers to the prefetcher any more.
    """

    def __init__(
        self,
        items: Generator[T, None, None],
        depth: int,
        interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        """`close` calls `interrupt` first, which may end the wait for an item."""
        self._interrupt = interrupt
        self._items = items
        self._worker = ThreadPoolExecutor(1, "sparkdl-read")
        self._ahead: deque[Future[T]] = deque()
        for _ in range(depth):
            self._request()

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        # After the last item, this raises the StopIteration that the thread has met.
        item = self._ahead[0].result()
        self._ahead.popleft()
        self._request()
        return item

    def close(self) -> None:
        self._interrupt()
        self._worker.shutdown(cancel_futures=True)
        self._items.close()

    def _request(self) -> None:
        self._ahead.append(self._worker.submit(next, self._items))
