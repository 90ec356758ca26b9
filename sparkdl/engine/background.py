"""Runs pieces of work in a thread, one after the other."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """A later call raises a piece's error. At most `depth` pieces wait, which bounds the memory."""

    def __init__(self, name: str, depth: int) -> None:
        self._worker = ThreadPoolExecutor(1, f"sparkdl-{name}")
        self._depth = depth
        self._pending: deque[Future[object]] = deque()

    def submit(self, work: Callable[[], object]) -> None:
        self.wait(leaving=self._depth - 1)
        self._pending.append(self._worker.submit(work))

    @property
    def is_idle(self) -> bool:
        self.check()
        return not self._pending

    def check(self) -> None:
        """Raise the error of a piece that has failed, without waiting."""
        self.wait(leaving=self._depth)

    def wait(self, leaving: int = 0) -> None:
        """Wait until at most `leaving` pieces are unfinished."""
        while self._pending and (len(self._pending) > leaving or self._pending[0].done()):
            # It stays in the queue during the wait, which an interrupt may end.
            self._pending[0].exception()
            self._pending.popleft().result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._worker.shutdown()
