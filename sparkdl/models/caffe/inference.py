"""Runs a trained net over records, each exactly once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.data.order import partitions
from sparkdl.data.records import Dataset
from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.evaluation import Evaluator
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SparkdlError, format_names, format_shape, located
from sparkdl.gang.protocol import Rows
from sparkdl.models.caffe.inputs.batches import Batch
from sparkdl.models.caffe.inputs.loader import NetInput
from sparkdl.models.caffe.jobs import InferenceJob
from sparkdl.models.caffe.layers.detection_output import split_by_image
from sparkdl.models.caffe.loading import DeviceLoader, build_net, check_inputs
from sparkdl.models.caffe.net.detections import (
    holds_detections,
    refuse_mean_of_detections,
    refuse_mixed_detections,
)
from sparkdl.models.caffe.net.graph import Node, Slot


@dataclass
class Mean:
    """A weighted mean, kept as its two sums so that those of several partitions can be added."""

    total: Array
    weight: Array

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.weight + other.weight)

    def values(self) -> list[float]:
        values: list[float] = (self.total / self.weight.clip(min=1)).tolist()
        return values


def add_means(first: dict[str, Mean], second: dict[str, Mean]) -> dict[str, Mean]:
    """Adds the means of each blob. A blob may be in only one of the two."""
    for name in first.keys() & second.keys():
        if first[name].total.shape != second[name].total.shape:
            raise SparkdlError(
                f'the size of the blob "{name}" changes from batch to batch, so it has no mean. '
                "End it with a Silence layer."
            )
    means = dict(first)
    for name, mean in second.items():
        means[name] = first[name] + mean if name in first else mean
    return means


@dataclass(frozen=True)
class Features:
    """The values of some blobs for one batch of records."""

    ids: list[str]
    #: The records' positions. Skipped ones leave gaps.
    positions: list[int]
    #: For each blob, a float32 array with one row for each record. Detections are a list of rows
    #: instead, which differ in length.
    blobs: list[Any]


class BatchValues(NamedTuple):
    """What a net has given for one batch of records."""

    #: The positions of the good records. Any further rows of the values only fill up the batch.
    positions: list[int]
    batch: Batch | None
    values: list[Tensor]


class Predictor:
    """Computes features or scores for ranges of a job's records.

    A range must begin at a multiple of the batch size, so that partitioning changes no result. A
    call may bring a `dataset` to read in place of the job's, such as a part of a DataFrame.
    """

    def __init__(self, job: InferenceJob, device: torch.device) -> None:
        self.net_with_inputs = job.net_with_inputs
        self._accelerator = Accelerator.of(device, job.devices.precision)
        self._evaluator = Evaluator(self._accelerator)
        with own_torch_generator():
            net = build_net(job.net_with_inputs, job.models)
        self._accelerator.place(net)
        self.net = net
        self.blobs = net.graph.outputs if job.blobs is None else list(job.blobs)
        with located(net.definition.title):
            self._slots = tuple(map(net.graph.find, self.blobs))
        # Finding the output of a submodule adds a slot, whose shape is not known yet.
        net.shapes = net.graph.infer_shapes(net.input_shapes)
        # A test runs the whole net. Features run only the layers that they need.
        self._with_effects = job.blobs is None
        self._route = net.route(self._slots, self._with_effects)
        check_inputs(net, self._route, job.net_with_inputs)
        self._check_weights(job)
        self.carries_state = self._route.carries_state

        net_inputs = job.net_with_inputs.inputs
        if net_inputs:
            self.batch_size = net_inputs[0].spec.batch_size
            self.count = len(net_inputs[0].dataset)
        else:
            # The net makes its own data, and the first axis of its first blob is the batch.
            self.batch_size = math.prod(net.shapes[0][:1])
            self.count = self.batch_size * job.batches

        #: The bad records that have been left out so far.
        self.skipped: dict[str, str] = {}
        #: The rows that the net's HDF5Output layers have been given so far.
        self.rows: list[Rows] = []
        # The net refers to the list and not to `self`, so that no cycle keeps its weights alive.
        rows = self.rows
        net.send_rows_to(lambda path, arrays: rows.append(Rows.of(path, arrays)))

        self._input_axes = {
            top.name: top.batch_axis for net_input in net_inputs for top in net_input.spec.tops
        }
        self._fixed_batch, self._axes = self._find_batch_axes()
        if job.blobs is None:
            refuse_mean_of_detections(net.graph)
        elif self.batch_size > 1:
            refuse_mixed_detections(net.graph, self.blobs)
        net.weights_are_final = True

    def partitions(self, count: int) -> list[range]:
        """Splits the records into `count` ranges, or into one if the net carries a state."""
        return partitions(self.count, 1 if self.carries_state else count, self.batch_size)

    def features(self, records: range, dataset: Dataset | None = None) -> Iterator[Features]:
        """Yields the values of `blobs`, batch by batch."""
        for positions, batch, values in self.values(records, dataset):
            arrays: list[Any] = []
            for blob, slot, value in zip(self.blobs, self._slots, values, strict=True):
                if holds_detections(self.net.graph, blob):
                    by_image = split_by_image(value.cpu().numpy(), len(positions))
                    arrays.append([detections.ravel() for detections in by_image])
                else:
                    rows = self._rows(slot, value, len(positions))
                    arrays.append(rows.float().contiguous().cpu().numpy())
            ids = batch.ids if batch else [f"{position:08d}" for position in positions]
            yield Features(ids, positions, arrays)

    def values(self, records: range, dataset: Dataset | None = None) -> Iterator[BatchValues]:
        """Yields the values of `blobs` as the net gives them, on its device."""
        return self._run(records, dataset, self._slots)

    def score(self, records: range, dataset: Dataset | None = None) -> dict[str, Mean]:
        """Returns the mean of each of `blobs`, as one batch of all the records would give it."""
        producers = [self.net.graph.producers[slot] for slot in self._slots]
        # The weight of a mean depends on its layer's bottoms, such as how many labels are valid.
        bottoms = [slot for node in producers for slot in node.bottoms]
        slots = (*self._slots, *bottoms)
        means: dict[str, Mean] = {}
        for positions, _, tensors in self._run(records, dataset, slots):
            values = dict(zip(slots, tensors, strict=True))
            batch_means = {
                name: self._mean(slot, node, values, len(positions))
                for name, slot, node in zip(self.blobs, self._slots, producers, strict=True)
            }
            means = add_means(means, batch_means)
        return means

    def _check_weights(self, job: InferenceJob) -> None:
        """Refuses a model that has no weights for a layer that will run."""
        used = {step.node.name for step in self._route.steps}
        fresh = [name for name in self.net.load_report.fresh if name in used]
        if job.models and fresh:
            names = " and ".join(model.name for model in job.models)
            raise SparkdlError(
                f"{names} has no weights for {format_names(fresh)}, so the results would be "
                f"random. Give the model that was trained with {self.net.definition.title}."
            )

    def _mean(self, slot: Slot, node: Node, values: dict[Slot, Tensor], count: int) -> Mean:
        """The mean of one blob over a batch of `count` records. `node` is the blob's layer."""
        value = values[slot]
        bottoms = [values[bottom] for bottom in node.bottoms]
        includes_padding = (
            self._fixed_batch and count < self.batch_size and self._axes[slot] is None
        )
        is_score = node.layer.is_loss or node.layer.proto.type == "Accuracy"
        axes = [self._axis_by_size(tuple(bottom.shape)) for bottom in bottoms]
        if includes_padding and is_score and None not in axes:
            # The layer runs again, without the repeated records that only filled the batch.
            bottoms = [
                bottom.narrow(axis or 0, 0, count)
                for bottom, axis in zip(bottoms, axes, strict=True)
            ]
            tops = node.layer(*bottoms)
            value = tops if isinstance(tops, Tensor) else tops[node.tops.index(slot)]
        top_weights = node.layer.mean_weights(*bottoms) or ()
        weight_of_slot = dict(zip(node.tops, top_weights, strict=False))
        weight = weight_of_slot.get(slot, torch.tensor(count)).cpu().double().flatten()
        mean = self._rows(slot, value, count).cpu().double().mean(0)
        # A mean over no values may be NaN, and must add nothing to the total.
        total = torch.where(weight > 0, mean * weight, 0)
        return Mean(total.numpy(), weight.numpy())

    def _run(
        self, records: range, dataset: Dataset | None, slots: tuple[Slot, ...]
    ) -> Iterator[BatchValues]:
        """Yields the values of `slots`, batch by batch."""
        net_with_inputs = self.net_with_inputs
        if dataset is not None:
            net_input = NetInput(self.net_with_inputs.inputs[0].spec, dataset)
            net_with_inputs = replace(self.net_with_inputs, inputs=(net_input,))
        size = self.batch_size
        spans = [records[start : start + size] for start in range(0, len(records), size)]
        loader = DeviceLoader(
            self.net,
            self._route,
            net_with_inputs,
            self._accelerator,
            positions=lambda *_: spans,
            on_skip=self.skipped.update,
        )
        with closing(loader):
            for span, (inputs, batch) in zip(spans, loader, strict=False):
                positions = [span[row] for row in batch.rows] if batch else list(span)
                if not positions:
                    continue
                if self._fixed_batch and len(positions) < size:
                    inputs = self._padded(inputs, len(positions))
                forward = partial(self.net.run, inputs, slots, self._with_effects)
                values = self._evaluator.run(seed=(span.start,), forward=forward)
                yield BatchValues(positions, batch, values)

    def _padded(self, inputs: dict[str, Tensor], count: int) -> dict[str, Tensor]:
        """Repeats the `count` records of a short batch until the batch is full."""
        indices = torch.arange(self.batch_size, device=self._accelerator.device) % count
        return {name: x.index_select(self._input_axes[name], indices) for name, x in inputs.items()}

    def _rows(self, slot: Slot, value: Tensor, count: int) -> Tensor:
        """Returns count x values. A blob with no batch axis is repeated for each record."""
        axis = self._axes[slot]
        if axis is None:
            return value.reshape(1, -1).expand(count, -1)
        expected = self.batch_size if self._fixed_batch else count
        if value.shape[axis] != expected:
            raise self._inseparable(slot, value.shape, count)
        return value.movedim(axis, 0)[:count].reshape(count, -1)

    def _axis_by_size(self, shape: Sequence[int]) -> int | None:
        """Returns the first of the inputs' batch axes on which `shape` has the batch's size.

        This serves for a net that takes only one batch size, so that no second size can show it.
        """
        for axis in sorted(set(self._input_axes.values())) or [0]:
            if axis < len(shape) and shape[axis] == self.batch_size:
                return axis
        return None

    def _find_batch_axes(self) -> tuple[bool, dict[Slot, int | None]]:
        """Returns whether the net takes only its own batch size, and each blob's batch axis.

        The batch axis is the one that grows when the batch has one more record. It is None for a
        blob that has none, such as a loss.
        """
        shapes = self.net.shapes
        size = self.batch_size
        larger_shapes = None
        if self.net_with_inputs.inputs:
            with suppress(SparkdlError):
                larger_shapes = self.net.check_route(
                    self._route, self.net_with_inputs.input_shapes(size + 1)
                )
        if larger_shapes is None:
            return True, {slot: self._axis_by_size(shapes[slot]) for slot in self._slots}
        axes: dict[Slot, int | None] = {}
        for slot in self._slots:
            pairs = list(zip(shapes[slot], larger_shapes[slot], strict=True))
            changed = [axis for axis, (before, after) in enumerate(pairs) if before != after]
            if not changed:
                axes[slot] = None
            elif len(changed) == 1 and pairs[changed[0]] == (size, size + 1):
                axes[slot] = changed[0]
            else:
                raise self._inseparable(slot, shapes[slot], size)
        return False, axes

    def _inseparable(self, slot: Slot, shape: Sequence[int], count: int) -> SparkdlError:
        return SparkdlError(
            f'the blob "{self.net.graph.names[slot]}" is {format_shape(shape)} for {count} '
            "records, so its values cannot be told apart by record. Choose another blob, or end "
            "this one with a Silence layer."
        )
