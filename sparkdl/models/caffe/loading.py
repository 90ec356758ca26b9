"""Builds a net for its inputs, and loads their batches onto the net's device."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl.data.prefetch import Prefetcher
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.loader import BatchSource, NetInput
from sparkdl.models.caffe.inputs.transform import Transform
from sparkdl.models.caffe.inputs.uploading import Uploader
from sparkdl.models.caffe.jobs import NetWithInputs
from sparkdl.models.caffe.net.graph import Route
from sparkdl.models.caffe.net.net import Blueprint, Net


def build_net(
    net_with_inputs: NetWithInputs, models: Sequence[Weights], donor: Net | None = None
) -> Net:
    """Layers that the net `donor` has too use its tensors, and the rest load from `models`."""
    return Net(Blueprint(net_with_inputs.net, net_with_inputs.input_shapes(), models, donor))


def check_inputs(net: Net, route: Route, net_with_inputs: NetWithInputs) -> None:
    """Fail if `route` reads an input that no data layer gives."""
    for name, slot in route.inputs.items():
        for net_input in net_with_inputs.inputs:
            if name in net_input.spec.lacking:
                raise SparkdlError(
                    f"{net_input.spec.source} has no labels, but this job needs the blob "
                    f'"{name}". Give it a column "label" or one that -labelColumn names, a '
                    "-labelFile, or a subfolder for each class with no image outside them. For "
                    "features without labels, leave out -label."
                )
        if name not in net_with_inputs.input_shapes():
            raise SparkdlError(
                f'{net.graph.producers[slot].place}: nothing gives its top "{name}". A job reads '
                "its records through a Data or a MemoryData layer: put one in its place."
            )


class ReadOrder(NamedTuple):
    """Decides the order in which a trainer reads its records, and how it crops them.

    A loader that is given them keeps its batches full when it skips bad records.
    """

    seed: int
    shuffle: bool
    rank: int


class DeviceLoader:
    """Iterates over the batches of a net's inputs.

    Each item is the tensors by name, on the device, and the first data layer's Batch, which has the
    records' ids. A net with no data layer has None for that.
    """

    def __init__(
        self,
        net: Net,
        route: Route,
        net_with_inputs: NetWithInputs,
        device: torch.device,
        positions: Callable[[int, NetInput], Iterable[range]],
        on_skip: Callable[[Mapping[str, str]], object],
        order: ReadOrder | None = None,
        uploads_ahead: bool = False,
    ) -> None:
        """`positions` takes an input's index and the input, and gives each batch's records.

        `on_skip` is told the bad records that a batch has left out.
        """
        self._on_skip = on_skip
        self._prefetchers: list[Prefetcher[Batch]] = []
        self._sources: list[BatchSource] = []
        self._transforms: list[Callable[[Batch], dict[str, Tensor]]] = []
        labels = net.label_ranges(route)
        threads = net_with_inputs.decode_threads or torch.get_num_threads()
        refill = order is not None
        if order is None:
            order = ReadOrder(seed=0, shuffle=False, rank=0)
        for index, given_input in enumerate(net_with_inputs.inputs):
            net_input = _without_unread_tops(given_input, route)
            # Trainers with shards read the same positions, but should not crop alike.
            salt = index if net_input.whole is None else index + (order.rank << 16)
            source = BatchSource(
                net_input,
                labels,
                threads,
                seed=(order.seed, salt),
                shuffle=order.shuffle,
                refill=refill,
            )
            transform = Transform(net_input.spec, device)
            reader = Uploader(source, transform, device) if uploads_ahead else source
            batches = _read_batches(reader.batch, positions(index, net_input))
            self._sources.append(source)
            self._transforms.append(reader.take if isinstance(reader, Uploader) else transform)
            self._prefetchers.append(Prefetcher(batches, net_input.spec.prefetch))

    def __iter__(self) -> "DeviceLoader":
        return self

    def __next__(self) -> tuple[dict[str, Tensor], Batch | None]:
        inputs: dict[str, Tensor] = {}
        batches = [next(prefetcher) for prefetcher in self._prefetchers]
        for transform, batch in zip(self._transforms, batches, strict=True):
            inputs |= transform(batch)
            if batch.skipped:
                self._on_skip(batch.skipped)
        return inputs, next(iter(batches), None)

    def close(self) -> None:
        for source in self._sources:
            source.stop_reading()
        for prefetcher in self._prefetchers:
            prefetcher.close()
        for source in self._sources:
            source.close()


def _read_batches(
    read: Callable[[range], Batch], positions: Iterable[range]
) -> Generator[Batch, None, None]:
    yield from map(read, positions)


def _without_unread_tops(net_input: NetInput, route: Route) -> NetInput:
    """A top that no layer reads need not be decoded.

    Images always are, so that the same bad records are skipped whichever blobs are asked for.
    """
    tops = tuple(top for top in net_input.spec.tops if top.image or top.name in route.inputs)
    return replace(net_input, spec=replace(net_input.spec, tops=tops))
