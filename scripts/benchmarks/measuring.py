"""Runs contenders in turn, times them, and watches their memory."""

import re
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import psutil


class Watch:
    """`peak_mb` is the most private memory that this process's working descendants had together.

    That leaves out mapped files, which the kernel can drop, and the JVM, whose heap has a set size.
    """

    def __enter__(self) -> "Watch":
        self._idle = {pid: seconds for pid, (seconds, _) in _descendants().items()}
        self.peak_mb, self._done, self._began = 0.0, threading.Event(), time.perf_counter()
        self._thread = threading.Thread(target=self._follow)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._began
        self._done.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._done.wait(0.5):
            found = _descendants().items()
            working = [mb for pid, (seconds, mb) in found if seconds > self._idle.get(pid, 0)]
            self.peak_mb = max(self.peak_mb, sum(working))


def _descendants() -> dict[int, tuple[float, float]]:
    """The processor time and the private megabytes of each."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError, TypeError, psutil.Error):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if not status.startswith("Name:\tjava"):
                private = int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024
                found[process.pid] = process.cpu_times().user, private
    return found


@dataclass(frozen=True)
class Result:
    speeds: Sequence[float]
    seconds: float
    peak_mb: float

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    def __str__(self) -> str:
        middle, low, high = map(figure, (self.speed, min(self.speeds), max(self.speeds)))
        return f"{middle} ({low} to {high})"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Result]:
    """Each contender does one job, and returns its steady speed. The results are medians."""
    taken = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            with Watch() as watch:
                speed = contender()
            taken[name].append((speed, watch.seconds, watch.peak_mb))
    results = {}
    for name, runs in taken.items():
        speeds, *others = zip(*runs, strict=True)
        results[name] = Result(speeds, *map(statistics.median, others))
    return results


def without_untimed_work(results: Mapping[str, Result], count: int) -> dict[str, Result]:
    """The same results, with the seconds that `count` rows take at each one's speed."""
    return {name: replace(each, seconds=count / each.speed) for name, each in results.items()}


def own_workers(session: object, peer: str) -> AbstractContextManager[object]:
    """A UDF that is first used inside gets Python workers of its own, by its environment.

    A peer must not inherit sparkdl's settings of a worker's allocator, nor count its memory.
    """
    return mock.patch.dict(session.sparkContext.environment, BENCHMARK_PEER=peer)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))


def has_bfloat16() -> bool:
    """Whether the processor has instructions for it. Without them it is slower than float32."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def comparison_header(unit: str = "images") -> None:
    header("Work (batch)", "Peer", f"Peer's {unit}/s", "sparkdl's", "Ratio", "Job, s", "Memory, MB")


def compare(work: str, peer: str, theirs: Result, ours: Result) -> None:
    """The last two cells have the peer's figure, and then sparkdl's."""
    seconds = f"{theirs.seconds:.1f}, {ours.seconds:.1f}"
    memory = f"{theirs.peak_mb:.0f}, {ours.peak_mb:.0f}"
    row(work, peer, theirs, ours, f"{ours.speed / theirs.speed:.2f}", seconds, memory)
