"""Finds a classifier's confusions and its worst mistakes, for the report."""

from collections import Counter
from dataclasses import replace

import numpy as np

from sparkdl.data.records import Dataset, Encoded
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.inference import Predictor
from sparkdl.models.caffe.jobs import InferenceJob, TrainingJob
from sparkdl.report.run_report import MOST_MISTAKES, Mistake, Review
from sparkdl.report.thumbnails import thumbnail


def plan_review(job: TrainingJob, model: Weights) -> InferenceJob | None:
    """None unless the run validates a net that gives one class for each record."""
    net_with_inputs = job.tests[0] if job.tests else None
    if net_with_inputs is None or len(net_with_inputs.inputs) != 1:
        return None
    (net_input,) = net_with_inputs.inputs
    labels = [top.name for top in net_input.spec.tops if np.prod(top.shape) == 1]
    for layer in reversed(net_with_inputs.net.definition.layers(net_with_inputs.net.state)):
        if layer.proto.type in ("Accuracy", "SoftmaxWithLoss") and layer.proto.bottom[1] in labels:
            net_with_inputs = replace(
                net_with_inputs, inputs=(replace(net_input, spec=net_input.spec.for_inference()),)
            )
            return InferenceJob(
                net_with_inputs, (model,), tuple(layer.proto.bottom), 0, job.devices
            )
    return None


def review(predictor: Predictor, records: range, dataset: Dataset | None = None) -> Review:
    """`predictor` gives the scores and the labels."""
    confusion, worst = Counter[tuple[int, int]](), list[tuple[float, int, str, int, int]]()
    for found in predictor.features(records, dataset):
        scores, labels = found.blobs[0], found.blobs[1][:, 0].astype(int).tolist()
        if not (scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-3)):
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        rows = zip(
            scores.max(1).tolist(),
            found.positions,
            found.ids,
            labels,
            scores.argmax(1).tolist(),
            strict=True,
        )
        known = [row for row in rows if 0 <= row[3] < scores.shape[1]]
        confusion.update(row[3:] for row in known)
        worst = sorted([*worst, *(row for row in known if row[3] != row[4])], reverse=True)[
            :MOST_MISTAKES
        ]
    net_input, mistakes = predictor.net_with_inputs.inputs[0], []
    read = (net_input.dataset if dataset is None else dataset).open()
    for confidence, position, name, label, guess in worst:
        image = read([position]).value(0, 0) if net_input.spec.tops[0].image else None
        picture = thumbnail(image.data if isinstance(image, Encoded) else image)
        mistakes.append(Mistake(confidence, name, label, guess, picture))
    return Review(confusion, mistakes)
