"""What the forks' layers compute, as plain loops in float64 that share nothing with sparkdl."""

import itertools
import math

import numpy as np


def permute(proto, blobs, x):
    order = list(proto.permute_param.order)
    return [np.moveaxis(x, order, range(len(order)))]


def normalize(proto, blobs, x):
    param = proto.norm_param
    y = np.empty_like(x)
    for index in np.ndindex(x.shape):
        image, channel, *place = index
        others = x[image] if param.across_spatial else x[(image, slice(None), *place)]
        scale = blobs[0] if param.channel_shared else blobs[0][channel]
        y[index] = scale * x[index] / math.sqrt((others**2).sum() + param.eps)
    return [y]


def prior_box(proto, blobs, x, image):
    """Only for one min_size, and one aspect_ratio that is flipped."""
    param = proto.prior_box_param
    height = param.img_h or image.shape[2]
    width = param.img_w or image.shape[3]
    (size,) = param.min_size
    root = math.sqrt(param.aspect_ratio[0])
    sizes = [(size, size)]
    sizes += [(math.sqrt(size * most),) * 2 for most in param.max_size]
    sizes += [(size * root, size / root), (size / root, size * root)]
    boxes = []
    for row, column in np.ndindex(x.shape[2:]):
        centre = np.array([(column + 0.5) / x.shape[3], (row + 0.5) / x.shape[2]])
        for box_width, box_height in sizes:
            reach = np.array([box_width / width, box_height / height]) / 2
            boxes += [*(centre - reach), *(centre + reach)]
    variances = np.resize(param.variance or [0.1], len(boxes))
    return [np.array([[boxes, variances]])]


def decode(param, prior, variances, offsets):
    if not param.variance_encoded_in_target:
        offsets = offsets * variances
    left, top, right, bottom = prior
    width = right - left
    height = bottom - top
    if param.code_type == 3:
        return prior + offsets * (width, height, width, height)
    across = (left + right) / 2 + offsets[0] * width
    down = (top + bottom) / 2 + offsets[1] * height
    width *= math.exp(offsets[2])
    height *= math.exp(offsets[3])
    return across - width / 2, down - height / 2, across + width / 2, down + height / 2


def overlap(first, second):
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    return width * height / (sum(areas) - width * height)


def detection_output(proto, blobs, offsets, scores, priors):
    """Only for shared boxes that are not of the code type CORNER, with no limit on their number."""
    param = proto.detection_output_param
    default_boxes, variances = priors[0].reshape(2, -1, 4)
    rows = []
    for image, label in itertools.product(range(len(scores)), range(param.num_classes)):
        if label == param.background_label_id:
            continue
        class_scores = scores[image, label :: param.num_classes]
        threshold = param.nms_param.nms_threshold
        kept = []
        for index in np.argsort(-class_scores):
            own_offsets = offsets[image, 4 * index : 4 * index + 4]
            box = decode(param, default_boxes[index], variances[index], own_offsets)
            is_alone = all(overlap(box, other) <= threshold for other in kept)
            if is_alone and class_scores[index] > param.confidence_threshold:
                kept.append(box)
                rows.append([image, label, class_scores[index], *box])
                if threshold > 0.5:
                    threshold *= param.nms_param.eta
    return [np.array([[rows]])]


def interp(proto, blobs, x):
    param = proto.interp_param
    for axis, wanted in ((2, param.height), (3, param.width)):
        x = x.take(range(-param.pad_beg, x.shape[axis] + param.pad_end), axis)
        size = x.shape[axis]
        shrunk = (size - 1) // param.shrink_factor + 1
        wanted = wanted or shrunk + (shrunk - 1) * (param.zoom_factor - 1)
        places = np.linspace(0, size - 1, wanted)
        x = np.apply_along_axis(read_between, axis, x, places)
    return [x]


def read_between(line, places):
    return np.interp(places, range(len(line)), line)


def bn(proto, blobs, x, training):
    """It updates the moving averages in `blobs`."""
    param = proto.bn_param
    scale, shift, *averages = (blob.reshape(-1) for blob in blobs)
    y = np.empty_like(x)
    moments = np.empty((2, 1, x.shape[1], 1, 1))
    for channel in range(x.shape[1]):
        values = x[:, channel]
        mean = values.mean()
        variance = ((values - mean) ** 2).mean()
        moments[:, 0, channel, 0, 0] = mean, variance
        if averages and training and not param.frozen:
            for average, new in zip(averages, (mean, variance), strict=True):
                average[channel] = param.momentum * average[channel] + (1 - param.momentum) * new
        elif averages:
            mean, variance = (average[channel] for average in averages)
        if param.bn_mode != param.INFERENCE:
            values = (values - mean) / math.sqrt(variance + (param.eps if averages else 1e-9))
        y[:, channel] = values * scale[channel] + shift[channel]
    return [y, *moments][: len(proto.top)]


def upsample(proto, blobs, x, mask):
    param = proto.upsample_param
    height = param.upsample_h or x.shape[2] * (param.scale_h or param.scale) - param.pad_out_h
    width = param.upsample_w or x.shape[3] * (param.scale_w or param.scale) - param.pad_out_w
    y = np.zeros((*x.shape[:2], height, width))
    for index in np.ndindex(x.shape):
        y[(*index[:2], *divmod(int(mask[index]), width))] = x[index]
    return [y]


def axpy(proto, blobs, factors, x, y):
    return [np.einsum("nc,nchw->nchw", factors, x) + y]


def depthwise(proto, blobs, x):
    """Only for a stride of 1, with no pad."""
    weight, bias = blobs
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))
    return [np.einsum("nchwij,cij->nchw", windows, weight[:, 0]) + bias[:, None, None]]


def smooth_l1_loss(proto, blobs, x, target, *weights):
    sigma_squared = proto.smooth_l1_loss_param.sigma**2
    total = 0
    for index in np.ndindex(x.shape):
        inside, outside, *_ = [each[index] for each in weights] + [1, 1]
        distance = abs(inside * (x[index] - target[index]))
        if distance < 1 / sigma_squared:
            total += outside * 0.5 * distance**2 * sigma_squared
        else:
            total += outside * (distance - 0.5 / sigma_squared)
    return [np.array(total / len(x))]


DEFINITIONS = {
    "Axpy": axpy,
    "BN": bn,
    "DepthwiseConvolution": depthwise,
    "DetectionOutput": detection_output,
    "Interp": interp,
    "Normalize": normalize,
    "Permute": permute,
    "PriorBox": prior_box,
    "SmoothL1Loss": smooth_l1_loss,
    "Upsample": upsample,
}
