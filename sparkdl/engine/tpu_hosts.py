"""What a gang's hosts have for XLA, and how their TPU chips are joined. It needs no torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sparkdl.errors import SparkdlError, format_count

#: The port of a host's first chip, as in torch-xla's own launcher.
_FIRST_PORT = 8476
#: In these generations a chip is one device, so one trainer can drive all of it.
_JOINABLE_VERSIONS = (4, 5, 6)


class XlaHost(NamedTuple):
    """As one trainer finds it. All but `kind` are about TPUs."""

    #: "TPU" or "CPU", as in PJRT_DEVICE.
    kind: str
    chips: int = 0
    #: The slice's type, such as "v5litepod-16", and the generation in that name.
    model: str = ""
    version: int = 0
    #: The host's number in its slice.
    worker: int = 0
    #: The slice's hosts, and a host's chips, along three axes, such as "2,2,1".
    host_bounds: str = "1,1,1"
    chip_bounds: str = "1,1,1"


class XlaTrainer(NamedTuple):
    host: str
    #: Where the others can reach it.
    address: str
    xla: XlaHost


class Topology(NamedTuple):
    #: In words, for the plan.
    description: str
    #: For each trainer, the variables that join it to the slice. They are empty if none is joined.
    environments: list[dict[str, str]]


def plan_topology(trainers: Sequence[XlaTrainer]) -> Topology:
    """`trainers` are in rank order.

    A slice's own links work only if every chip of it takes part. Otherwise each trainer has a chip
    to itself, and the gradients travel through the hosts.
    """
    first = trainers[0]
    for other in trainers:
        if other.xla.kind != first.xla.kind:
            raise SparkdlError(
                f"XLA's device is a {first.xla.kind} on {first.host}, but a {other.xla.kind} on "
                f"{other.host}. Give all executors the same PJRT_DEVICE."
            )
    apart: list[dict[str, str]] = [{} for _ in trainers]
    through_hosts = ", exchanging through gloo" if len(trainers) > 1 else ""
    if first.xla.kind == "CPU":
        return Topology(f"XLA's CPU device{through_hosts}", apart)
    ranks_by_host = _ranks_by_host(trainers)
    chips = format_count(len(trainers), "chip")
    used = f"TPU {first.xla.model}, {chips} on {format_count(len(ranks_by_host), 'host')}"
    if len(trainers) == 1 or not _fill_one_slice(trainers, ranks_by_host):
        return Topology(f"{used}{through_hosts}", apart)
    bounds = [
        hosts * chips
        for hosts, chips in zip(
            _axes(first.xla.host_bounds), _axes(first.xla.chip_bounds), strict=True
        )
    ]
    mesh = " x ".join(map(str, bounds))
    return Topology(f"{used}, joined as {mesh}", _joined(trainers, ranks_by_host, bounds))


def one_chip_environment(chip: int) -> dict[str, str]:
    """The variables with which a process uses one chip, apart from all others."""
    return {
        "TPU_VISIBLE_CHIPS": str(chip),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": f"localhost:{_FIRST_PORT + chip}",
        "TPU_PROCESS_PORT": str(_FIRST_PORT + chip),
        "CLOUD_TPU_TASK_ID": "0",
    }


def _ranks_by_host(trainers: Sequence[XlaTrainer]) -> list[list[int]]:
    """In the order of the hosts' numbers in their slice, which is not that of the ranks."""
    by_name: dict[str, list[int]] = {}
    for rank, trainer in enumerate(trainers):
        by_name.setdefault(trainer.host, []).append(rank)
    for host, ranks in by_name.items():
        chips = trainers[ranks[0]].xla.chips
        if len(ranks) > chips:
            raise SparkdlError(
                f"{host} has {format_count(chips, 'TPU chip')} for {len(ranks)} trainers, but a "
                "chip cannot be shared. Lower clusterSize or devices."
            )
    return sorted(by_name.values(), key=lambda ranks: trainers[ranks[0]].xla.worker)


def _fill_one_slice(trainers: Sequence[XlaTrainer], ranks_by_host: list[list[int]]) -> bool:
    first = trainers[0].xla
    hosts = [trainers[ranks[0]].xla for ranks in ranks_by_host]
    expected = [first._replace(worker=each) for each in range(math.prod(_axes(first.host_bounds)))]
    chips = math.prod(_axes(first.chip_bounds))
    uses_all_chips = all(len(ranks) == chips for ranks in ranks_by_host)
    return first.version in _JOINABLE_VERSIONS and hosts == expected and uses_all_chips


def _joined(
    trainers: Sequence[XlaTrainer], ranks_by_host: list[list[int]], bounds: Sequence[int]
) -> list[dict[str, str]]:
    #: The rank and the chip of each of the slice's processes, in the slice's order.
    places = [(rank, chip) for ranks in ranks_by_host for chip, rank in enumerate(ranks)]
    addresses = [f"{trainers[rank].address}:{_FIRST_PORT + chip}" for rank, chip in places]
    by_rank = {}
    for number, (rank, chip) in enumerate(places):
        by_rank[rank] = one_chip_environment(chip) | {
            "TPU_PROCESS_BOUNDS": ",".join(map(str, bounds)),
            "TPU_PROCESS_ADDRESSES": ",".join(addresses),
            "CLOUD_TPU_TASK_ID": str(number),
            "PJRT_LOCAL_PROCESS_RANK": str(chip),
            "PJRT_LOCAL_PROCESS_COUNT": str(len(ranks_by_host[0])),
        }
    return [by_rank[rank] for rank in range(len(trainers))]


def _axes(bounds: str) -> list[int]:
    return [int(each) for each in bounds.split(",")]
