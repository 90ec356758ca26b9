"""A function that checks its Python worker before it loads itself there.

A survey cannot see executors that come later, or any behind a Spark Connect server.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark.serializers import CloudPickleSerializer

from sparkdl.errors import SparkdlError
from sparkdl.gang.address_space import explaining_limit
from sparkdl.gang.packages import Packages


@dataclass(frozen=True)
class Checked:
    function: Callable[[Any], Iterator[Any]]
    packages: Packages

    def __call__(self, batches: Any) -> Iterator[Any]:
        return self.function(batches)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling the function imports torch, so that waits until the checks have passed.
        return partial, (_run, self.packages, CloudPickleSerializer().dumps(self.function))


def _run(packages: Packages, pickled: bytes, batches: Any) -> Iterator[Any]:
    try:
        packages.require()
        with explaining_limit():
            yield from pickle.loads(pickled)(batches)
    except SparkdlError as error:
        # Spark shows the whole traceback, and the message has all that matters to the user.
        raise error.with_traceback(None) from None
