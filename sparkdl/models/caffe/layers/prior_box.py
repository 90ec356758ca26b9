"""SSD's PriorBox layer, which lays default boxes over an image."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparkdl.arrays import Shape
from sparkdl.errors import format_shape
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import Layer, layer_type
from sparkdl.models.caffe.layers.checks import given_fields, read_pair, require, require_images

#: Aspect ratios that differ by less are the same.
_SAME_RATIO = 1e-6


@layer_type("PriorBox", reads="prior_box_param", from_fork=True)
class PriorBox(Layer):
    """Gives some boxes for each place of its first bottom. Its second bottom is the image.

    Its top is 1 x 2 x (4 * boxes). The first row has each box's left, top, right and bottom, as
    shares of the image's size, and the second has their variances. Only the bottoms' shapes count.
    """

    bottom_count = (2, 2)
    #: The width and the height of each box around one place, as boxes x 2.
    box_sizes: Tensor
    variances: Tensor

    def setup(self) -> None:
        param = self.proto.prior_box_param
        self.param = param
        variances = list(param.variance) or [0.1]
        require(
            len(variances) in (1, 4) and min(variances) > 0,
            "give one variance or four, each above 0.",
        )
        self.register_buffer("variances", torch.tensor(variances), persistent=False)
        self.register_buffer("box_sizes", torch.tensor(_box_sizes(param)), persistent=False)
        self.image_size = _optional_pair(param, "img_size", "img")
        self.step = _optional_pair(param, "step", "step")
        _warn_where_ssd_differs(param)

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        require_images(bottoms[0])
        if self.image_size is None:
            require_images(bottoms[1])
            require(all(bottoms[1][2:]), f"its image is {format_shape(bottoms[1])}, and so empty.")
        places = math.prod(bottoms[0][2:])
        require(places, f"its bottom is {format_shape(bottoms[0])}, and so has no place for a box.")
        return [(1, 2, 4 * places * len(self.box_sizes))]

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        rows, columns = x.shape[2:]
        height, width = self.image_size or image.shape[2:]
        step_down, step_across = self.step or (height / rows, width / columns)
        # Each of these two broadcasts to rows x columns x boxes.
        down = (torch.arange(rows, device=x.device) + self.param.offset).view(-1, 1, 1)
        across = (torch.arange(columns, device=x.device) + self.param.offset).view(1, -1, 1)
        half_widths, half_heights = self.box_sizes.T / 2
        edges = torch.broadcast_tensors(
            (across * step_across - half_widths) / width,
            (down * step_down - half_heights) / height,
            (across * step_across + half_widths) / width,
            (down * step_down + half_heights) / height,
        )
        boxes = torch.stack(edges, -1)
        if self.param.clip:
            boxes = boxes.clamp(0, 1)
        variances = self.variances.expand_as(boxes)
        return torch.stack([boxes, variances]).reshape(1, 2, -1)


def _box_sizes(param: pb.PriorBoxParameter) -> list[tuple[float, float]]:
    """The width and the height of each box around one place, in the order of the top."""
    require(param.min_size and min(param.min_size) > 0, "it needs a min_size above 0.")
    require(
        len(param.max_size) in (0, len(param.min_size)),
        "give a max_size for each min_size, or none.",
    )
    stretches = [math.sqrt(ratio) for ratio in _aspect_ratios(param)]
    sizes = []
    for index, least in enumerate(param.min_size):
        sizes.append((least, least))
        if param.max_size:
            most = param.max_size[index]
            require(
                most > least, f"its max_size of {most:g} must be above its min_size, {least:g}."
            )
            middle = math.sqrt(least * most)
            sizes.append((middle, middle))
        sizes += [(least * stretch, least / stretch) for stretch in stretches]
    return sizes


def _aspect_ratios(param: pb.PriorBoxParameter) -> list[float]:
    """The ratios of width to height, other than 1."""
    ratios: list[float] = []
    for ratio in param.aspect_ratio:
        require(ratio > 0, f"its aspect_ratio of {ratio:g} must be above 0.")
        if all(abs(ratio - other) >= _SAME_RATIO for other in [1, *ratios]):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    return ratios


def _optional_pair(param: pb.PriorBoxParameter, name: str, stem: str) -> tuple[float, float] | None:
    """Works like `read_pair`, but gives None if none of the three fields is set."""
    given = given_fields(param) & {name, f"{stem}_h", f"{stem}_w"}
    if not given:
        return None
    pair = read_pair(param, name, stem)
    require(min(pair) > 0, f"{' and '.join(sorted(given))} must be above 0.")
    return pair


def _warn_where_ssd_differs(param: pb.PriorBoxParameter) -> None:
    """OpenCV and SSD's own fork disagree in two things. A net has many of these layers."""
    if not all(size.is_integer() for size in (*param.min_size, *param.max_size)):
        warn_once(
            "a PriorBox layer's min_size or max_size has a fraction. sparkdl keeps it, as OpenCV "
            "does, but SSD's fork of Caffe cuts it off. For the fork's boxes, write whole numbers."
        )
    if not param.HasField("clip"):
        warn_once(
            "a PriorBox layer does not set clip. sparkdl cuts its boxes to the image, as OpenCV "
            "does, but the last version of SSD's fork of Caffe does not. For that version's boxes, "
            "write clip: false."
        )
