"""Makes random draws a function of the run's seed and of the place in the run."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

#: The generators are the process's, and a driver may build several jobs' models at once.
_GENERATOR_LOCK = threading.RLock()


def mix_seed(*parts: int) -> int:
    """One 64-bit seed from several numbers, such as the run's seed, a step and a rank."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def seed_host_generators(seed: int) -> None:
    """Seed the global generators of torch's CPU, of Python and of NumPy."""
    torch.default_generator.manual_seed(seed)
    seed_python_and_numpy(seed)


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class HostGenerators:
    """The present state of the global generators of torch's CPU, of Python and of NumPy."""

    def __init__(self) -> None:
        self._torch = torch.get_rng_state()
        self._python = random.getstate()
        self._numpy = np.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextmanager
def host_generators_restored() -> Iterator[None]:
    generators = HostGenerators()
    try:
        yield
    finally:
        generators.restore()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draws inside are those after `torch.manual_seed(seed)`, whatever other threads build."""
    with _GENERATOR_LOCK, host_generators_restored():
        seed_host_generators(seed)
        yield


@contextmanager
def own_torch_generator() -> Iterator[None]:
    """Like `seeded`, for code that seeds torch itself and leaves the other generators alone."""
    with _GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        yield
