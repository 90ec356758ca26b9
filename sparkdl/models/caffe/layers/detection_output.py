"""SSD's DetectionOutput layer, which turns a detector's raw outputs into boxes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparkdl.arrays import Array, Shape
from sparkdl.errors import format_shape
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.precision import Precision

#: A detection is its image's index in the batch, its class, its score, and its left, top, right
#: and bottom as shares of the image's size.
DETECTION_SIZE = 7


@layer_type("DetectionOutput", reads="detection_output_param", from_fork=True)
class DetectionOutput(Layer):
    """Its bottoms are the boxes' offsets, their scores, and the default boxes of PriorBox layers.

    Its top is 1 x 1 x detections x 7, in the order of images, classes and falling scores.
    `top_shapes` states one detection. If a whole batch has none, each image gets a row of -1 after
    its index. A fourth bottom is the image, which only the fork's display reads.
    """

    bottom_count = (3, 4)
    reads_values = True
    precision = Precision.FLOAT32

    def setup(self) -> None:
        param = self.proto.detection_output_param
        self.param = param
        require(param.num_classes, "it needs a num_classes of 1 or more.")
        require(param.nms_param.nms_threshold >= 0, "nms_threshold must not be negative.")
        require(0 < param.nms_param.eta <= 1, "eta must be above 0, and at most 1.")
        #: How many boxes each default box gives: one for all classes, or one for each.
        self.boxes_per_prior = 1 if param.share_location else param.num_classes
        if param.save_output_param.output_directory or param.visualize:
            self.warn(
                "sparkdl neither writes the files of save_output_param nor opens the window of "
                "visualize. Use sparkdl predict to write detections, and show_df to see them."
            )

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        offsets, scores, priors = bottoms[:3]
        require(
            len(priors) >= 3 and priors[0] and priors[1] == 2 and math.prod(priors[2:]) % 4 == 0,
            f"its third bottom is {format_shape(priors)}, but default boxes are 1 x 2 x (4 * "
            "boxes). Check the order of the bottoms.",
        )
        count = math.prod(priors[2:]) // 4
        needs = {
            "offsets": (offsets, 4 * self.boxes_per_prior),
            "scores": (scores, self.param.num_classes),
        }
        for name, (shape, per_prior) in needs.items():
            require(
                shape and shape[0] == offsets[0] and math.prod(shape[1:]) == count * per_prior,
                f"its {name} are {format_shape(shape)}, but each image needs {per_prior} for each "
                f"of {count:,} default boxes. Check num_classes, and the num_output of the layers "
                f"that give the {name}.",
            )
        return [(1, 1, 1, DETECTION_SIZE)]

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor, *_: Tensor) -> Tensor:
        images = len(offsets)
        count = math.prod(priors.shape[2:]) // 4
        default_boxes, variances = priors.detach()[0].reshape(2, count, 1, 4)
        offsets = offsets.detach().reshape(images, count, self.boxes_per_prior, 4)
        scores = scores.detach().reshape(images, count, self.param.num_classes)
        # NaN passes no threshold, so a broken net would seem to have found nothing.
        require(
            not (scores.isnan().any() or offsets.isnan().any()),
            "its bottoms hold NaN. Check the mean and the scale, and that the model is trained.",
        )
        all_boxes = self._decode(offsets, default_boxes, variances).cpu().numpy()
        all_scores = scores.cpu().numpy()
        found = [
            self._detect(index, all_boxes[index], all_scores[index]) for index in range(images)
        ]
        rows = np.concatenate([np.zeros((0, DETECTION_SIZE)), *found])
        if not len(rows):
            rows = np.full((images, DETECTION_SIZE), -1.0)
            rows[:, 0] = range(images)
        return torch.from_numpy(rows).to(scores)[None, None]

    def _decode(self, offsets: Tensor, default_boxes: Tensor, variances: Tensor) -> Tensor:
        """Returns the boxes' corners, in the shape of `offsets`."""
        param = self.param
        if not param.variance_encoded_in_target:
            offsets = offsets * variances
        sizes = default_boxes[..., 2:] - default_boxes[..., :2]
        if param.code_type == pb.PriorBoxParameter.CORNER:
            boxes = default_boxes + offsets
        elif param.code_type == pb.PriorBoxParameter.CORNER_SIZE:
            boxes = default_boxes + offsets * torch.cat([sizes, sizes], -1)
        else:
            default_centres = (default_boxes[..., :2] + default_boxes[..., 2:]) / 2
            centres = default_centres + offsets[..., :2] * sizes
            half_sizes = offsets[..., 2:].exp() * sizes / 2
            boxes = torch.cat([centres - half_sizes, centres + half_sizes], -1)
        return boxes.clamp(0, 1) if param.clip else boxes

    def _detect(self, image: int, boxes: Array, scores: Array) -> Array:
        """Returns one image's detections. `scores` is default boxes x classes."""
        param = self.param
        has_threshold = param.HasField("confidence_threshold")
        passes = scores > (param.confidence_threshold if has_threshold else -np.inf)
        found = [np.zeros((0, DETECTION_SIZE))]
        for label in np.flatnonzero(passes.any(0)):
            if label == param.background_label_id:
                continue
            candidates = np.flatnonzero(passes[:, label])
            candidates = candidates[_best_first(scores[candidates, label])]
            if param.nms_param.HasField("top_k") and param.nms_param.top_k >= 0:
                candidates = candidates[: param.nms_param.top_k]
            class_boxes = boxes[:, 0 if param.share_location else label]
            kept = candidates[_suppress_overlaps(class_boxes[candidates], param.nms_param)]
            image_and_label = np.tile([image, label], (len(kept), 1))
            found.append(np.column_stack([image_and_label, scores[kept, label], class_boxes[kept]]))
        rows = np.concatenate(found)
        if param.keep_top_k >= 0:
            best = _best_first(rows[:, 2])[: param.keep_top_k]
            rows = rows[np.sort(best)]
        return rows


def split_by_image(top: Array, count: int) -> list[Array]:
    """Returns the detections of each of a batch's first `count` images, as detections x 7.

    Each has the index 0, as if its image had been alone, so that batching changes no result.
    """
    rows = top.reshape(-1, DETECTION_SIZE)
    rows = rows[rows[:, 1] >= 0]
    images = rows[:, 0].copy()
    rows[:, 0] = 0
    return [rows[images == image] for image in range(count)]


def _best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def _suppress_overlaps(boxes: Array, param: pb.NonMaximumSuppressionParameter) -> Array:
    """Returns the places of the boxes that do not overlap an earlier kept one too much."""
    # OpenCV takes a while to load, and most nets do not need it.
    import cv2

    corners = boxes.astype(np.float64)
    with np.errstate(invalid="ignore"):
        rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    # For SSD a box with no area overlaps nothing, but for this function it overlaps all of its
    # kind. So each is replaced by a square that lies far from the image and from the others.
    has_area = (rectangles[:, 2:] > 0).all(1) & np.isfinite(rectangles).all(1)
    for place in np.flatnonzero(~has_area):
        rectangles[place] = (1e9 + 2 * place, 1e9, 1, 1)
    # The function sorts by scores, which must be above 0. These keep the boxes' order.
    ranks = np.arange(len(boxes), 0, -1, dtype=np.float32)
    kept = cv2.dnn.NMSBoxes(rectangles, ranks, 0, param.nms_threshold, param.eta)  # type: ignore[arg-type]
    return np.asarray(kept, np.int64)
