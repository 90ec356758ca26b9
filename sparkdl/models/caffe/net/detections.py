"""Checks of a detector's output, which has a row for each box and not for each image."""

from collections.abc import Iterable

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.layers.detection_output import DetectionOutput
from sparkdl.models.caffe.net.graph import Graph


def holds_detections(graph: Graph, blob: str) -> bool:
    return isinstance(graph.producers[graph.find(blob)].layer, DetectionOutput)


def refuse_mean_of_detections(graph: Graph) -> None:
    """A test and a validation average each of the net's outputs."""
    for blob in graph.outputs:
        if holds_detections(graph, blob):
            raise SparkdlError(
                f'the blob "{blob}" holds detections, which have no mean for a test or a '
                "validation to give. Get them with -features or sparkdl predict, or end the blob "
                "with a Silence layer."
            )


def refuse_mixed_detections(graph: Graph, blobs: Iterable[str]) -> None:
    """Only a DetectionOutput's own top says which image of a batch each box belongs to."""
    for blob in blobs:
        detectors = graph.route([graph.find(blob)]).detectors
        if detectors and not holds_detections(graph, blob):
            raise SparkdlError(
                f'the blob "{blob}" is made from the detections of layer "{detectors[0].name}", so '
                "its values cannot be told apart by record. Choose that layer's own top, or give "
                "the data layer a batch_size of 1."
            )
