"""Which GPUs each of a script's processes sees."""

import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence

from sparkdl.engine.devices import HostDevices
from sparkdl.errors import format_count
from sparkdl.logs import warn_once


def visible_gpus() -> list[str]:
    """As entries of CUDA_VISIBLE_DEVICES. A script's executor need not have torch to ask."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [each for each in map(str.strip, listed.split(",")) if each not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []


def share_gpus(nodes: Sequence[HostDevices], devices: int) -> list[Sequence[str]]:
    """The GPUs of each node, which has `devices` ranks.

    Where Spark grants none, the nodes of one host see the same GPUs, and each would take the first.
    They then divide them, if there are enough.
    """
    groups: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        groups[node.host, tuple(node.gpus)].append(index)
    shares = [node.gpus for node in nodes]
    for (host, gpus), members in groups.items():
        ranks = len(members) * devices
        if len(gpus) >= ranks:
            for place, index in enumerate(members):
                shares[index] = share_of(gpus, place, len(members))
        elif gpus:
            warn_once(
                f"{ranks} ranks on {host} have {format_count(len(gpus), 'GPU')} between them, and "
                "NCCL needs one for each. If the script uses GPUs, lower clusterSize or devices."
            )
    return shares


def share_of(gpus: Sequence[str], place: int, count: int) -> Sequence[str]:
    """One of `count` equal shares. Where the GPUs are too few, it is one that others have too."""
    size = max(1, len(gpus) // count)
    start = place * size % max(1, len(gpus))
    return gpus[start : start + size]
