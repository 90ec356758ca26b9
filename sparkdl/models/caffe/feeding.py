"""Connects a net's data layers to their records."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.loader import BatchSource, NetInput, Prefetcher
from sparkdl.models.caffe.inputs.transform import Transform
from sparkdl.models.caffe.inputs.uploading import Uploader
from sparkdl.models.caffe.jobs import NetWithInputs
from sparkdl.models.caffe.net.graph import Route
from sparkdl.models.caffe.net.net import Blueprint, Net


def build_net(fed: NetWithInputs, models: Sequence[Weights], donor: Net | None = None) -> Net:
    return Net(Blueprint(fed.net, fed.input_shapes(), models, donor))


def check_fed(net: Net, route: Route, fed: NetWithInputs) -> None:
    """Fail if `route` reads an input that no data layer gives."""
    for name, slot in route.inputs.items():
        for spec in (feed.spec for feed in fed.feeds if name in feed.spec.lacking):
            raise SparkdlError(
                f'{spec.source} has no labels, but this job needs the blob "{name}". Give it a '
                'column "label" or one that -labelColumn names, a -labelFile, or a subfolder for '
                "each class with no image outside them. For features without labels, leave out "
                "-label."
            )
        if name not in fed.input_shapes():
            raise SparkdlError(
                f'{net.graph.producers[slot].place}: nothing feeds its top "{name}". A job reads '
                "its records through a Data or a MemoryData layer: put one in its place."
            )


class Draws(NamedTuple):
    """How a trainer reads. Its batches keep their size when records are skipped."""

    seed: int
    shuffle: bool
    rank: int


class DeviceLoader:
    """Iterates over the inputs of a net, on its device, and the first feed's batch."""

    def __init__(
        self,
        net: Net,
        route: Route,
        fed: NetWithInputs,
        device: torch.device,
        positions: Callable[[int, NetInput], Iterable[range]],
        on_skip: Callable[[Mapping[str, str]], object],
        draws: Draws | None = None,
        uploads_ahead: bool = False,
    ) -> None:
        """`positions` gives the batches of each feed, from the feed and its index."""
        labels, threads = net.label_ranges(route), fed.decode_threads or torch.get_num_threads()
        self._on_skip, self._streams = on_skip, []
        self._transforms: list[Callable[[Batch], dict[str, Tensor]]] = []
        seed, shuffle, rank = draws or (0, False, 0)
        for index, feed in enumerate(fed.feeds):
            # A top that no layer reads is not decoded. Images always are, so that ids are the same.
            tops = tuple(top for top in feed.spec.tops if top.image or top.name in route.inputs)
            feed = replace(feed, spec=replace(feed.spec, tops=tops))
            # Trainers with shards read the same positions, but should not crop alike.
            salt = index if feed.whole is None else index + (rank << 16)
            source = BatchSource(feed, labels, threads, (seed, salt), shuffle, refill=bool(draws))
            transform = Transform(feed.spec, device)
            ahead = Uploader(source, transform, device) if uploads_ahead else None
            self._transforms.append(ahead.take if ahead else transform)
            self._streams.append(
                Prefetcher(ahead or source, positions(index, feed), feed.spec.prefetch)
            )

    def __iter__(self) -> "DeviceLoader":
        return self

    def __next__(self) -> tuple[dict[str, Tensor], Batch | None]:
        inputs: dict[str, Tensor] = {}
        batches = [next(stream) for stream in self._streams]
        for transform, batch in zip(self._transforms, batches, strict=True):
            inputs |= transform(batch)
            if batch.skipped:
                self._on_skip(batch.skipped)
        return inputs, next(iter(batches), None)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
