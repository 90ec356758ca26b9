"""Small nets with the layers of Caffe's forks, their inputs, and their seeded weights."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from tests.support import input_layer, make_net

MAPS = (2, 6, 5, 7)


@dataclass(frozen=True)
class Case:
    layers: str
    #: For each input, a shape to draw from -2 to 2, or its values. Only drawn ones get gradients.
    inputs: dict
    phase: str = "TEST"

    def prototxt(self):
        inputs = [input_layer(name, *array.shape) for name, array in self.arrays().items()]
        return "".join(inputs) + self.layers

    def random(self, purpose):
        return np.random.RandomState(zlib.crc32(f"{purpose} {self.layers}".encode()))

    def arrays(self):
        random = self.random("inputs")
        return {
            name: np.float32(random.uniform(-2, 2, given) if isinstance(given, tuple) else given)
            for name, given in self.inputs.items()
        }

    def tensors(self, dtype=torch.float32, device="cpu"):
        tensors = {}
        for name, array in self.arrays().items():
            tensor = torch.tensor(array, dtype=dtype, device=device)
            tensors[name] = tensor.requires_grad_(isinstance(self.inputs[name], tuple))
        return tensors

    def net(self):
        net = make_net(self.prototxt(), phase=self.phase)
        random = self.random("weights")
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                is_variance = name.endswith("bn") and index == 3
                values = random.uniform(0.2 if is_variance else -1, 1, blob.shape)
                blob.detach().copy_(torch.tensor(values))
        return net


def layer(kind, bottoms, tops, options="", name=None):
    blobs = [f'bottom: "{each}"' for each in bottoms.split()]
    blobs += [f'top: "{each}"' for each in tops.split()]
    name = name or tops.split()[0]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(blobs)} {options} }}\n'


BLOCKS = {
    "BN": "bn_param",
    "ConvolutionDepthwise": "convolution_param",
    "DepthwiseConvolution": "convolution_param",
    "DetectionOutput": "detection_output_param",
    "Interp": "interp_param",
    "Normalize": "norm_param",
    "PSROIPooling": "psroi_pooling_param",
    "Permute": "permute_param",
    "PriorBox": "prior_box_param",
    "ROIPooling": "roi_pooling_param",
    "ShuffleChannel": "shuffle_channel_param",
    "SmoothL1Loss": "smooth_l1_loss_param",
    "Upsample": "upsample_param",
}


def one(kind, options="", tops="y", phase="TEST", **inputs):
    """A case of one layer, whose bottoms are the keywords."""
    inputs = inputs or {"x": MAPS}
    block = f"{BLOCKS[kind]} {{ {options} }}" if options else ""
    name = "bn" if kind == "BN" else None
    return Case(layer(kind, " ".join(inputs), tops, block, name), inputs, phase)


def priors(options):
    return one("PriorBox", options, x=(2, 1, 3, 4), image=(2, 3, 30, 44))


def regions(count=40):
    """Regions of an image of 40 x 56. Some reach outside, are turned inside out, or end on .5."""
    random = np.random.RandomState(count)
    corners = random.randint(-12, 110, (count, 2)) / 2
    sizes = random.randint(-6, 90, (count, 2)) / 2
    return np.column_stack([random.randint(2, size=count), corners, corners + sizes])


def detections(options, classes=4, boxes_per_prior=1, spread=1):
    """DetectionOutput on the 48 default boxes of a PriorBox layer, for three images."""
    random = np.random.RandomState(len(options))
    prior_options = "min_size: 12 max_size: 20 aspect_ratio: 2 clip: false"
    prior_options += " variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2"
    layers = layer("PriorBox", "x image", "priors", f"prior_box_param {{ {prior_options} }}")
    # OpenCV has no defaults for these two.
    for name, default in (("share_location", "true"), ("background_label_id", 0)):
        if name not in options:
            options += f" {name}: {default}"
    block = f"detection_output_param {{ num_classes: {classes} {options} }}"
    layers += layer("DetectionOutput", "offsets scores priors", "y", block)
    inputs = {
        "x": np.zeros((3, 1, 3, 4)),
        "image": np.zeros((3, 3, 30, 44)),
        "offsets": random.uniform(-spread, spread, (3, 48 * 4 * boxes_per_prior)),
        "scores": random.uniform(0, 1, (3, 48 * classes)),
    }
    return Case(layers, inputs)


def convolution(bottom, top, outputs, stride=1, kind="Convolution"):
    options = f"num_output: {outputs} kernel_size: 3 pad: 1 stride: {stride}"
    return layer(kind, bottom, top, f"convolution_param {{ {options} }}")


def ssd_layers(threshold=0.6):
    """A whole detector of three classes and the background, on the blob "data"."""
    text = convolution("data", "map0", 4, stride=4)
    text += layer("Normalize", "map0", "normal", "norm_param { across_spatial: false }")
    text += convolution("map0", "map1", 4, stride=2, kind="ConvolutionDepthwise")
    for index, (source, size) in enumerate([("normal", 8), ("map1", 16)]):
        for name, outputs in (("offsets", 3 * 4), ("scores", 3 * 4)):
            blob = f"{name}{index}"
            text += convolution(source, blob, outputs)
            order = "permute_param { order: 0 order: 2 order: 3 order: 1 }"
            text += layer("Permute", blob, f"{blob}_last", order)
            text += layer("Flatten", f"{blob}_last", f"{blob}_flat")
        options = f"min_size: {size} aspect_ratio: 2 clip: false variance: 0.1"
        text += layer(
            "PriorBox", f"{source} data", f"priors{index}", f"prior_box_param {{ {options} }}"
        )
    text += layer("Concat", "offsets0_flat offsets1_flat", "offsets")
    text += layer("Concat", "scores0_flat scores1_flat", "scores")
    text += layer("Concat", "priors0 priors1", "priors", "concat_param { axis: 2 }")
    text += layer("Reshape", "scores", "rows", "reshape_param { shape { dim: 0 dim: -1 dim: 4 } }")
    text += layer("Softmax", "rows", "shares", "softmax_param { axis: 2 }")
    text += layer("Flatten", "shares", "shares_flat")
    options = f"""num_classes: 4 code_type: CENTER_SIZE confidence_threshold: {threshold}
        share_location: true background_label_id: 0 keep_top_k: 60
        nms_param {{ nms_threshold: 0.45 top_k: 50 }}"""
    block = f"detection_output_param {{ {options} }}"
    return text + layer("DetectionOutput", "offsets shares_flat priors", "found", block)


CENTRED = "code_type: CENTER_SIZE confidence_threshold: 0.5 keep_top_k: 200"
NMS = "nms_param { nms_threshold: 0.3 }"
#: The cases whose answers scripts/record-opencv-fixtures takes from OpenCV 4.
OPENCV_CASES = {
    "permute": one("Permute", "order: 0 order: 2 order: 3 order: 1"),
    "permute_three_axes": one("Permute", "order: 0 order: 2 order: 1", x=(2, 3, 4)),
    "normalize": one("Normalize"),
    "normalize_places": one("Normalize", "across_spatial: false channel_shared: false"),
    "normalize_vectors": one("Normalize", "across_spatial: false eps: 0.5", x=(3, 5)),
    "priors": priors("min_size: 9 variance: 0.1"),
    "priors_ssd": priors(
        "min_size: 9 max_size: 21 aspect_ratio: 2 aspect_ratio: 3 clip: false step: 8 "
        "variance: 0.1 variance: 0.15 variance: 0.2 variance: 0.25"
    ),
    "priors_several_sizes": priors(
        "min_size: 8.5 min_size: 20 max_size: 12.25 max_size: 50 aspect_ratio: 1 aspect_ratio: 2 "
        "aspect_ratio: 0.5 clip: true variance: 0.3 offset: 0.25 step_h: 7 step_w: 12"
    ),
    "priors_unflipped": priors("min_size: 20 aspect_ratio: 3 flip: false variance: 0.1"),
    "detections": detections(f"{CENTRED} {NMS}"),
    "detections_few": detections(
        "code_type: CENTER_SIZE confidence_threshold: 0.1 keep_top_k: 7 "
        "nms_param { nms_threshold: 0.45 top_k: 5 }"
    ),
    "detections_corners": detections(f"code_type: CORNER keep_top_k: 200 {NMS}", spread=2),
    "detections_own_boxes": detections(f"{CENTRED} share_location: false {NMS}", 3, 3),
    "detections_last_background": detections(f"{CENTRED} background_label_id: 3 {NMS}"),
    "detections_clipped": detections(f"{CENTRED} clip: true {NMS}", spread=4),
    "ssd": Case(ssd_layers(), {"data": np.random.RandomState(1).normal(0, 0.4, (2, 3, 24, 32))}),
    "roi": one(
        "ROIPooling", "pooled_h: 3 pooled_w: 2 spatial_scale: 0.125", x=MAPS, rois=regions()
    ),
    "roi_seven": one("ROIPooling", "pooled_h: 7 pooled_w: 7", x=(2, 1, 40, 56), rois=regions(30)),
    "psroi": one(
        "PSROIPooling",
        "output_dim: 2 group_size: 3 spatial_scale: 0.125",
        x=(2, 18, 5, 7),
        rois=regions(),
    ),
    "interp_size": one("Interp", "height: 9 width: 4"),
    "interp_zoom": one("Interp", "zoom_factor: 3"),
    "interp_from_a_point": one("Interp", "height: 4 width: 3", x=(2, 3, 1, 1)),
    "axpy": one("Axpy", a=(1, 6, 1, 1), x=(1, 6, 5, 7), z=(1, 6, 5, 7)),
    "shuffle": one("ShuffleChannel", "group: 2"),
    "shuffle_three": one("ShuffleChannel", "group: 3", x=(2, 12, 2, 2)),
    "depthwise": one("ConvolutionDepthwise", "num_output: 6 kernel_size: 3 pad: 1 stride: 2"),
    "depthwise_dilated": one(
        "ConvolutionDepthwise",
        "num_output: 6 group: 6 kernel_h: 2 kernel_w: 3 dilation: 2 bias_term: false",
    ),
    "depthwise_doubled": one("ConvolutionDepthwise", "num_output: 12 kernel_size: 2"),
}


def unpooling(pooling, options, x=MAPS):
    """The values change between the two layers, as they do in SegNet."""
    layers = layer("Pooling", "x", "pooled mask", f"pooling_param {{ pool: MAX {pooling} }}")
    layers += layer("Eltwise", "pooled z", "values")
    layers += layer("Upsample", "values mask", "y", f"upsample_param {{ {options} }}")
    pooled = make_net(input_layer("x", *x) + layers.partition("\n")[0]).shapes[1]
    return Case(layers, {"x": x, "z": pooled})


def smooth_l1(options="", *weights):
    random = np.random.RandomState(0)
    given = {name: random.uniform(0, 2, (3, 8)) for name in weights}
    return one("SmoothL1Loss", options, x=(3, 8), target=(3, 8), **given)


#: The cases of layers and options that OpenCV lacks. `definitions.py` computes their answers.
DEFINED_CASES = {
    "permute_some": one("Permute", "order: 2 order: 0"),
    "detections_no_background": detections(f"{CENTRED} background_label_id: -1 {NMS}"),
    "detections_encoded": detections(f"{CENTRED} variance_encoded_in_target: true {NMS}"),
    "normalize_image": one("Normalize", "channel_shared: false eps: 30"),
    "priors_image_size": priors("min_size: 9 aspect_ratio: 2 clip: false img_h: 50 img_w: 60"),
    "detections_corner_size": detections(f"code_type: CORNER_SIZE {NMS}"),
    "detections_eta": detections(f"{CENTRED} nms_param {{ nms_threshold: 0.7 eta: 0.9 }}"),
    "interp_shrink": one("Interp", "shrink_factor: 2", x=(2, 3, 6, 7)),
    "interp_both": one("Interp", "shrink_factor: 3 zoom_factor: 2"),
    "interp_cropped": one("Interp", "zoom_factor: 2 pad_beg: -1 pad_end: -2"),
    "interp_to_a_point": one("Interp", "height: 1 width: 1"),
    "bn_test": one("BN", "momentum: 0.95 eps: 0.01"),
    "bn_train": one("BN", "momentum: 0.75", phase="TRAIN"),
    "bn_frozen": one("BN", "frozen: true", phase="TRAIN"),
    "bn_vectors": one("BN", "frozen: false", phase="TRAIN", x=(5, 3)),
    "segnet_bn": one("BN", "scale_filler { value: 1 }"),
    "segnet_bn_moments": one("BN", "bn_mode: LEARN", tops="y mean variance", phase="TRAIN"),
    "segnet_bn_inference": one("BN", "bn_mode: INFERENCE", phase="TRAIN"),
    "upsample": unpooling("kernel_size: 2 stride: 2", "scale: 2", x=(2, 3, 4, 6)),
    "upsample_trimmed": unpooling("kernel_size: 2 stride: 2", "pad_out_h: true pad_out_w: true"),
    "upsample_scales": unpooling(
        "kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 3", "scale_h: 2 scale_w: 3", x=(2, 3, 4, 6)
    ),
    "upsample_overlapping": unpooling("kernel_size: 3 stride: 2", "upsample_h: 5 upsample_w: 7"),
    "depthwise_other_name": one("DepthwiseConvolution", "num_output: 6 group: 6 kernel_size: 3"),
    "axpy_batch": one("Axpy", a=(2, 6), x=MAPS, z=MAPS),
    "smooth_l1": smooth_l1(),
    "smooth_l1_weights": smooth_l1("", "inside"),
    "smooth_l1_faster_rcnn": smooth_l1("sigma: 1.5", "inside", "outside"),
}
CASES = OPENCV_CASES | DEFINED_CASES
