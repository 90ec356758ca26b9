"""Spark's daemon, whose Python workers report each shard that they are about to write."""

import os
import sys

from pyspark import daemon

from soaking import phases


def watch(event: str, arguments: tuple) -> None:
    if event == "os.mkdir":
        # Before each shard, a worker makes sure of a place in the scratch folder that it has made.
        parent, prefix, rest = str(arguments[0]).partition("/sparkdl-")
        if prefix and os.path.isdir(parent + prefix + rest.partition("/")[0]):
            phases.report(phases.SHARDING)


if __name__ == "__main__":
    sys.addaudithook(watch)
    daemon.manager()
