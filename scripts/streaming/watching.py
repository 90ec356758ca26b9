"""Watches one job from outside: when its first step ends, and what it takes meanwhile."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from streaming.bucket import Bucket

_INTERVAL_S = 0.02
#: Looking at processes and files costs more, so it is done only at each of this many looks.
_LOOKS_PER_SURVEY = 10


@dataclass
class Observed:
    first_step_s: float = 0
    #: From the first step to the end of the job.
    training_s: float = 0
    #: The peaks of private memory and of the cache.
    trainer_mb: float = 0
    driver_mb: float = 0
    cache_mb: float = 0
    sent_mb: float = 0


def observe(bucket: Bucket, job: Callable[[], object], has_stepped: Callable[[], bool]) -> Observed:
    seen = Observed()
    done = threading.Event()
    sent_before = bucket.bytes_sent()
    began = time.perf_counter()

    def follow() -> None:
        looks = 0
        while not done.wait(_INTERVAL_S):
            if not seen.first_step_s and has_stepped():
                seen.first_step_s = time.perf_counter() - began
            looks += 1
            if looks % _LOOKS_PER_SURVEY == 0:
                seen.trainer_mb = max(seen.trainer_mb, _trainer_mb())
                seen.driver_mb = max(seen.driver_mb, _private_mb(os.getpid()))
                seen.cache_mb = max(seen.cache_mb, _cache_mb(bucket.scratch))

    thread = threading.Thread(target=follow)
    thread.start()
    try:
        job()
        seen.training_s = time.perf_counter() - began - seen.first_step_s
    finally:
        done.set()
        thread.join()
    assert seen.first_step_s, "no step has been seen"
    seen.sent_mb = (bucket.bytes_sent() - sent_before) / 1e6
    return seen


def _trainer_mb() -> float:
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError, psutil.Error):
            if "sparkdl.gang.worker" in process.cmdline():
                total += _private_mb(process.pid)
    return total


def _private_mb(pid: int) -> float:
    match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def _cache_mb(scratch: Path) -> float:
    total = 0
    for folder, _, names in os.walk(scratch):
        if os.path.basename(folder).startswith("rows-"):
            for name in names:
                with suppress(FileNotFoundError):
                    total += os.path.getsize(os.path.join(folder, name))
    return total / 1e6
