"""Runs a trained net over records, each exactly once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.data.order import partitions
from sparkdl.data.records import Dataset
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SparkdlError, format_names, format_shape, located
from sparkdl.launch.protocol import Rows
from sparkdl.models.caffe.feeding import DeviceLoader, build_net, check_fed
from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import InferenceJob
from sparkdl.models.caffe.net.graph import Node, Slot


@dataclass
class Mean:
    """A weighted mean in the making. Those of several partitions add up."""

    total: Array
    weight: Array

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.weight + other.weight)

    def values(self) -> list[float]:
        values: list[float] = (self.total / self.weight.clip(min=1)).tolist()
        return values


def add_means(first: dict[str, Mean], second: dict[str, Mean]) -> dict[str, Mean]:
    for name in first.keys() & second.keys():
        if first[name].total.shape != second[name].total.shape:
            raise SparkdlError(
                f'the size of the blob "{name}" changes from batch to batch, so it has no mean. '
                "End it with a Silence layer."
            )
    return first | {
        name: first[name] + mean if name in first else mean for name, mean in second.items()
    }


@dataclass(frozen=True)
class Features:
    ids: list[str]
    #: The records' positions. Skipped ones leave gaps.
    positions: list[int]
    #: For each blob, a float32 array with one row for each record.
    blobs: list[Array]


class Predictor:
    """Ranges must begin at multiples of the batch size, so that partitions change no result.

    A call may bring a `dataset` to read in place of the job's, as a part of a DataFrame does.
    """

    def __init__(self, job: InferenceJob, device: torch.device) -> None:
        self.fed, self._device = job.fed, device
        with own_torch_generator():
            self.net = net = build_net(job.fed, job.models).to(device)
        self.blobs = net.graph.outputs if job.blobs is None else list(job.blobs)
        with located(net.definition.title):
            self._slots = tuple(map(net.graph.find, self.blobs))
        net.shapes = net.graph.infer_shapes(net.input_shapes)
        # A test runs the whole net. Features run only the layers that they need.
        self._effects = job.blobs is None
        self._route = net.route(self._slots, self._effects)
        check_fed(net, self._route, job.fed)
        self.carries_state = self._route.carries_state
        if feeds := job.fed.feeds:
            self.batch_size, self.count = feeds[0].spec.batch_size, len(feeds[0].dataset)
        else:
            self.batch_size = math.prod(net.shapes[0][:1])
            self.count = self.batch_size * job.batches
        #: What its HDF5Output layers have been given, and the records that it has left out.
        self.rows: list[Rows] = []
        self.skipped: dict[str, str] = {}
        rows = self.rows
        net.send_rows_to(lambda path, arrays: rows.append(Rows.of(path, arrays)))
        used = [step.node.name for step in self._route.steps]
        if job.models and (fresh := [name for name in net.load_report.fresh if name in used]):
            raise SparkdlError(
                f"{' and '.join(model.name for model in job.models)} has no weights for "
                f"{format_names(fresh)}, so the results would be random. Give the model that was "
                f"trained with {net.definition.title}."
            )
        self._input_axes = {top.name: top.batch_axis for feed in feeds for top in feed.spec.tops}
        self._fixed_batch, self._axes = self._find_batch_axes()
        self._precision = job.devices.precision
        net.weights_are_final = True

    def row_size(self, index: int) -> int:
        """How many values one of `blobs` has for each record."""
        slot = self._slots[index]
        return math.prod(self.net.shapes[slot]) // (
            1 if self._axes[slot] is None else self.batch_size
        )

    def partitions(self, count: int) -> list[range]:
        return partitions(self.count, 1 if self.carries_state else count, self.batch_size)

    def features(self, records: range, dataset: Dataset | None = None) -> Iterator[Features]:
        for positions, batch, values in self._run(records, dataset, self._slots):
            rows = [
                self._rows(*each, len(positions)) for each in zip(self._slots, values, strict=True)
            ]
            ids = batch.ids if batch else [f"{position:08d}" for position in positions]
            yield Features(
                ids, positions, [each.float().contiguous().cpu().numpy() for each in rows]
            )

    def score(self, records: range, dataset: Dataset | None = None) -> dict[str, Mean]:
        """The means that one batch of all the records would give."""
        graph, means = self.net.graph, dict[str, Mean]()
        nodes = [graph.producers[slot] for slot in self._slots]
        wanted = (*self._slots, *(slot for node in nodes for slot in node.bottoms))
        for positions, _, tensors in self._run(records, dataset, wanted):
            values = dict(zip(wanted, tensors, strict=True))
            parts = [
                self._mean(slot, node, values, len(positions))
                for slot, node in zip(self._slots, nodes, strict=True)
            ]
            means = add_means(means, dict(zip(self.blobs, parts, strict=True)))
        return means

    def _mean(self, slot: Slot, node: Node, values: dict[Slot, Tensor], count: int) -> Mean:
        value, bottoms = values[slot], [values[each] for each in node.bottoms]
        padded = self._fixed_batch and count < self.batch_size and self._axes[slot] is None
        axes = [self._axis_by_size(tuple(each.shape)) for each in bottoms]
        if (
            padded
            and (node.layer.is_loss or node.layer.proto.type == "Accuracy")
            and None not in axes
        ):
            # Scored again, without the records that only filled the batch.
            bottoms = [
                each.narrow(axis or 0, 0, count) for each, axis in zip(bottoms, axes, strict=True)
            ]
            tops = node.layer(*bottoms)
            value = tops if isinstance(tops, Tensor) else tops[node.tops.index(slot)]
        weights = dict(zip(node.tops, node.layer.mean_weights(*bottoms) or (), strict=False))
        weight = weights.get(slot, torch.tensor(count)).cpu().double().flatten()
        mean = self._rows(slot, value, count).cpu().double().mean(0)
        return Mean(torch.where(weight > 0, mean * weight, 0).numpy(), weight.numpy())

    def _run(
        self, records: range, dataset: Dataset | None, wanted: tuple[Slot, ...]
    ) -> Iterator[tuple[list[int], Batch | None, list[Tensor]]]:
        size, device, fed = self.batch_size, self._device, self.fed
        if dataset is not None:
            fed = replace(fed, feeds=(NetInput(fed.feeds[0].spec, dataset),))
        spans = [records[at : at + size] for at in range(0, len(records), size)]
        feeder = DeviceLoader(
            self.net, self._route, fed, device, lambda *_: spans, self.skipped.update
        )
        with closing(feeder):
            for span, (inputs, batch) in zip(spans, feeder, strict=False):
                if not (positions := [span[row] for row in batch.rows] if batch else list(span)):
                    continue
                if self._fixed_batch and len(positions) < size:
                    repeated = torch.arange(size, device=device) % len(positions)
                    inputs = {
                        name: x.index_select(self._input_axes[name], repeated)
                        for name, x in inputs.items()
                    }
                precision = Accelerator.of(device, self._precision).autocast()
                with Accelerator.of(device, self._precision).settings(), precision, torch.no_grad():
                    Accelerator.of(device).seed(span.start)
                    values = self.net.run(inputs, wanted, self._effects)
                yield positions, batch, values

    def _rows(self, slot: Slot, value: Tensor, count: int) -> Tensor:
        if (axis := self._axes[slot]) is None:
            return value.reshape(1, -1).expand(count, -1)
        if value.shape[axis] != (self.batch_size if self._fixed_batch else count):
            raise self._inseparable(slot, value.shape, count)
        return value.movedim(axis, 0)[:count].reshape(count, -1)

    def _axis_by_size(self, shape: Sequence[int]) -> int | None:
        """Where no second batch size can tell: the first input axis that has the batch's size."""
        choices = sorted(set(self._input_axes.values())) or [0]
        return next(
            (axis for axis in choices if shape[axis : axis + 1] == (self.batch_size,)), None
        )

    def _find_batch_axes(self) -> tuple[bool, dict[Slot, int | None]]:
        """Whether the net takes only whole batches, and the axis of each blob's records."""
        net, size, other = self.net, self.batch_size, None
        if self.fed.feeds:
            with suppress(SparkdlError):
                other = net.check_route(self._route, self.fed.input_shapes(size + 1))
        if other is None:
            return True, {slot: self._axis_by_size(net.shapes[slot]) for slot in self._slots}
        axes: dict[Slot, int | None] = {}
        for slot in self._slots:
            pairs = list(zip(net.shapes[slot], other[slot], strict=True))
            moved = [axis for axis, (before, after) in enumerate(pairs) if before != after]
            if [pairs[axis] for axis in moved] not in ([], [(size, size + 1)]):
                raise self._inseparable(slot, net.shapes[slot], size)
            axes[slot] = moved[0] if moved else None
        return False, axes

    def _inseparable(self, slot: Slot, shape: Sequence[int], count: int) -> SparkdlError:
        return SparkdlError(
            f'the blob "{self.net.graph.names[slot]}" is {format_shape(shape)} for {count} '
            "records, "
            "so its values cannot be told apart by record. Choose another blob, or end this one "
            "with a Silence layer."
        )
