"""The nets whose values and gradients scripts/record-fixtures takes from real Caffe."""

import numpy as np

from tests.parity.layers import Case, Values, one, whole
from tests.support import FIXTURES, blob_bytes

IMAGES = (2, 4, 7, 6)


def conv(options, kind="Convolution", **settings):
    return one(kind, f"convolution_param {{ {options} }}", **(settings or {"x": IMAGES}))


def pool(options, x=IMAGES, **settings):
    return one("Pooling", f"pooling_param {{ {options} }}", x=x, **settings)


def softmax_loss(options):
    return one("SoftmaxWithLoss", options, x=(2, 3, 2, 2), label=whole((2, 2, 2), 3))


def bilinear(size):
    filler = 'weight_filler { type: "bilinear" } bias_filler { value: 0.5 }'
    return conv(f"num_output: 2 kernel_size: {size} {filler}", x=(1, 1, 6, 6), weights=None)


def simple(kind, options="", x=(3, 4), **settings):
    """A layer with options in the block that is named after it."""
    block = BLOCKS.get(kind, kind.lower())
    return one(kind, f"{block}_param {{ {options} }}", x=x, **settings)


def recurrent(kind, options="", x=(3, 2, 4), **settings):
    return simple(kind, f"num_output: 3 {options}", x, cont=whole(x[:2], 2), **settings)


def python(name, options="", **settings):
    param = f'python_param {{ module: "{PYTHON_MODULE}" layer: "{name}" param_str: "3" }} {options}'
    source = (FIXTURES / f"{PYTHON_MODULE}.py").read_bytes()
    return one("Python", param, files={f"{PYTHON_MODULE}.py": source}, **settings)


def fused_block(phase):
    """Layers that the net joins, and folds into the convolution once the weights are final."""
    # In training, BatchNorm leaves a bias nothing but rounding errors as its gradient.
    bias_term = "true" if phase == "TEST" else "false"
    layers = f"""
    layer {{ name: "conv" type: "Convolution" bottom: "x" top: "c"
             convolution_param {{ num_output: 4 kernel_size: 3 bias_term: {bias_term} }} }}
    layer {{ name: "norm" type: "BatchNorm" bottom: "c" top: "n" }}
    layer {{ name: "scale" type: "Scale" bottom: "n" top: "s" scale_param {{ bias_term: true }} }}
    layer {{ name: "relu" type: "ReLU" bottom: "s" top: "r" }}
    layer {{ name: "pool" type: "Pooling" bottom: "r" top: "y" pooling_param {{ kernel_size: 2 }} }}
    """
    # With more values, some come so close that bfloat16 chooses another maximum.
    return Case(layers, {"x": (2, 2, 4, 5)}, phase=phase, weights=(0.2, 1))


def relu_then_pool(options, x=IMAGES, **settings):
    layers = f"""
    layer {{ name: "relu" type: "ReLU" bottom: "x" top: "r" }}
    layer {{ name: "pool" type: "Pooling" bottom: "r" top: "y" pooling_param {{ {options} }} }}
    """
    return Case(layers, {"x": x}, **settings)


PYTHON_MODULE = "pycaffe_layers"
BLOCKS = {
    "BatchNorm": "batch_norm",
    "ContrastiveLoss": "contrastive_loss",
    "DummyData": "dummy_data",
    "InfogainLoss": "infogain_loss",
    "LSTM": "recurrent",
    "RNN": "recurrent",
    "SigmoidCrossEntropyLoss": "loss",
}
POSITIVE = Values((3, 4), 0.5, 2)
STATE = (1, 2, 3)
PAIRS = {"x": Values((6, 2), -0.5, 0.5), "w": Values((6, 2), -0.5, 0.5), "label": whole((6,), 2)}
STATISTICS = {"x": IMAGES, "weights": (0.5, 2)}

LAYER_CASES = {
    "absval": one("AbsVal", x=(3, 4)),
    "absval_at_zero": one("AbsVal", x=Values((2,), 0, 0)),
    "argmax": simple("ArgMax", x=whole((4, 2, 3, 1), 3), backward=False),
    "argmax_values": simple(
        "ArgMax", "top_k: 3 out_max_val: true", whole((4, 6), 3), backward=False
    ),
    "argmax_axis": simple("ArgMax", "top_k: 2 axis: -2", whole((2, 4, 3), 3), backward=False),
    "argmax_axis_values": simple("ArgMax", "axis: 0 out_max_val: true", backward=False),
    "batch_reindex": Case(
        """layer { name: "x" type: "Parameter" top: "x" parameter_param { shape { dim: [3, 2] } } }
        layer { name: "y" type: "BatchReindex" bottom: "x" bottom: "i" top: "y" loss_weight: 1 }""",
        {"i": whole((5,), 3)},
        backward="weights",
    ),
    "batchnorm_test": simple("BatchNorm", "eps: 0.1", **STATISTICS),
    "batchnorm_never_trained": simple("BatchNorm", weights=None),
    "batchnorm_train": simple(
        "BatchNorm", "moving_average_fraction: 0.8", phase="TRAIN", passes=2, **STATISTICS
    ),
    "batchnorm_frozen": simple("BatchNorm", "use_global_stats: true", phase="TRAIN", **STATISTICS),
    "batchnorm_by_batch_in_test": simple("BatchNorm", "use_global_stats: false", x=(5, 2)),
    "batchnorm_one_value": simple("BatchNorm", "eps: 0.5", x=(1, 3), phase="TRAIN"),
    "bias": simple("Bias", "axis: -3 num_axes: 2", IMAGES),
    "bias_bottom": simple("Bias", "axis: 0", w=(3,)),
    "bnll": one("BNLL", x=Values((4, 5), -60, 60)),
    "contrastive": simple("ContrastiveLoss", "margin: 0.7", **PAIRS),
    "contrastive_legacy": simple("ContrastiveLoss", "margin: 0.4 legacy_version: true", **PAIRS),
    "contrastive_same": simple(
        "ContrastiveLoss", x=Values((2, 2), 1, 1), w=Values((2, 2), 1, 1), label=whole((2,), 1)
    ),
    "crop": simple("Crop", "offset: 1", IMAGES, like=(1, 1, 3, 4)),
    "crop_offsets": simple("Crop", "axis: 1 offset: [1, 0, 2]", IMAGES, like=(1, 2, 3, 4)),
    "deconv": conv("num_output: 4 group: 2 kernel_size: 3 stride: 2 pad: 1", "Deconvolution"),
    "deconv_1d": conv("num_output: 2 kernel_size: 2 dilation: 3", "Deconvolution", x=(2, 3, 4)),
    "deconv_4d": conv(
        "num_output: 2 kernel_size: 3 stride: 2 pad: 1", "Deconvolution", x=(1, 2, 2, 1, 2, 2)
    ),
    "dummy": one(
        "DummyData",
        "dummy_data_param { shape { dim: [2, 3] } data_filler { value: 2 } data_filler {} }",
        tops="y z",
        backward=False,
    ),
    "dummy_old": one(
        "DummyData",
        "dummy_data_param { num: [1, 2] channels: 2 height: 1 width: 3 }",
        tops="y z",
        backward=False,
    ),
    "eltwise_sum": simple("Eltwise", "coeff: [0.5, -1, 1]", v=(3, 4), w=(3, 4)),
    "eltwise_prod": simple("Eltwise", "operation: PROD", v=(3, 4), w=(3, 4)),
    "eltwise_max_ties": simple(
        "Eltwise", "operation: MAX", **dict.fromkeys("xvw", Values((3,), 1, 1))
    ),
    "elu": simple("ELU", "alpha: 0.6"),
    "embed": one(
        "Embed",
        "embed_param { num_output: 3 input_dim: 4 } loss_weight: 1",
        x=whole((2, 3), 4),
        backward="weights",
    ),
    "euclidean": one("EuclideanLoss", x=(3, 2, 2), w=(3, 4)),
    "exp": simple("Exp", "base: 2 scale: 0.5 shift: 1"),
    "filter": one("Filter", tops="y z", x=(6, 2), w=(6,), keep=whole((6, 1), 2), backward=False),
    "flatten": simple("Flatten", "axis: 0 end_axis: -2", IMAGES),
    "im2col": conv("kernel_size: [2, 3] stride: 2 pad: 1 dilation: 2", "Im2col"),
    "im2col_3d": conv("kernel_size: 2", "Im2col", x=(2, 2, 3, 2, 3)),
    "infogain_file": simple(
        "InfogainLoss",
        'source: "h"',
        (4, 3, 2),
        label=whole((4, 2), 3),
        files={"h": blob_bytes(np.arange(9.0).reshape(1, 1, 3, 3))},
    ),
    "infogain_bottom": one(
        "InfogainLoss",
        "infogain_loss_param { axis: 2 } loss_param { ignore_label: 1 }",
        x=Values((2, 3, 3), -40, 40),
        label=whole((2, 3), 3),
        h=whole((3, 3), 4),
        backward="weights",
    ),
    "log": simple("Log", "base: 10 scale: 2 shift: 1", POSITIVE),
    "lstm": recurrent("LSTM", passes=2),
    "lstm_static": recurrent("LSTM", x=(3, 2, 2, 2), static=(2, 3)),
    "lstm_exposed": recurrent("LSTM", "expose_hidden: true", tops="y hT cT", h=STATE, c=STATE),
    "lstm_unit": one("LSTMUnit", tops="c h", x=STATE, gates=(1, 2, 12), cont=whole((1, 2), 2)),
    "multinomial": one("MultinomialLogisticLoss", x=POSITIVE, label=whole((3,), 4)),
    "multinomial_of_zero": one(
        "MultinomialLogisticLoss", x=Values((1, 2), 0, 0), label=whole((1,), 2)
    ),
    "mvn": simple("MVN", "eps: 0.3", IMAGES),
    "mvn_across": simple("MVN", "across_channels: true"),
    "mvn_mean": simple("MVN", "normalize_variance: false", (2, 2, 3)),
    "parameter": one("Parameter", "parameter_param { shape { dim: [2, 3] } }"),
    "power": simple("Power", "power: -1.5 scale: 2 shift: 1", POSITIVE),
    "power_constant": simple("Power", "power: 2 scale: 0 shift: 3"),
    "prelu": simple("PReLU", x=IMAGES),
    "prelu_shared_default": simple("PReLU", "channel_shared: true", weights=None),
    "python_with_weights": python("Gain", x=(2, 3)),
    "python_in_place": python("Reverse", tops="x", x=(2, 3)),
    "python_loss": python("HalfSquares", "loss_weight: 2", x=(2, 3), w=(2, 3)),
    "python_early_gradient": python("EarlyGradient", "loss_weight: 1", x=(2, 3), w=(2, 3)),
    "python_edits_a_bottom": python(
        "Halve",
        '} layer { name: "a" type: "TanH" bottom: "x" top: "y"',
        tops="",
        x=(3,),
        backward=False,
    ),
    "python_data": python("Counter", tops="y z", passes=3, backward=False),
    **{
        f"reduction_{name.lower()}": simple(
            "Reduction", f"operation: {name} axis: {axis} coeff: 2", (2, 3, 2)
        )
        for name, axis in (("SUM", 0), ("ASUM", 1), ("SUMSQ", -1), ("MEAN", 1))
    },
    "reshape": simple("Reshape", "shape { dim: [0, -1, 2] }", IMAGES),
    "reshape_part": simple("Reshape", "shape { dim: 1 } axis: -1 num_axes: 0"),
    "rnn": recurrent("RNN", passes=2, static=(2, 3)),
    "rnn_exposed": recurrent("RNN", "expose_hidden: true", tops="y hT", h=STATE),
    "scale": simple("Scale", "bias_term: true", IMAGES),
    "scale_default": simple("Scale", "num_axes: -1 bias_term: true", weights=None),
    "scale_scalar": simple("Scale", "num_axes: 0"),
    "scale_bottom": simple("Scale", "axis: 0 bias_term: true", IMAGES, w=(2, 4)),
    "sigmoid_loss": simple("SigmoidCrossEntropyLoss", target=whole((3, 4), 2)),
    "sigmoid_loss_ignoring": simple(
        "SigmoidCrossEntropyLoss", "ignore_label: -1 normalize: true", target=whole((3, 4), 2, -1)
    ),
    "silence": Case(
        one("Silence", tops="", x=()).layers
        + 'layer { name: "a" type: "TanH" bottom: "w" top: "y" }',
        {"x": (2,), "w": (2,)},
    ),
    "slice": simple("Slice", "slice_point: [1, 4] axis: -1", IMAGES, tops="a b c"),
    "slice_even": simple("Slice", "slice_dim: 1", tops="a b"),
    "spp": simple("SPP", "pyramid_height: 3", (1, 2, 7, 10)),
    "spp_one_level": simple("SPP", "pyramid_height: 1 pool: AVE", IMAGES),
    "threshold": simple("Threshold", "threshold: 1", whole((3, 4), 3), backward=False),
    "tile": simple("Tile", "tiles: 3 axis: 0"),
    "conv": conv("num_output: 3 kernel_size: 3"),
    "conv_one_channel": conv("num_output: 3 kernel_size: 2", x=(2, 1, 4, 5)),
    "conv_groups": conv("num_output: 6 group: 2 kernel_size: 3 stride: 2 pad: 2 bias_term: false"),
    "conv_oblong": conv("num_output: 2 kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 1 pad_w: 1"),
    "conv_dilated": conv("num_output: 2 kernel_size: [2, 3] dilation: [3, 2]"),
    "conv_overhanging": conv("num_output: 2 kernel_size: 3 stride: 2", x=(1, 2, 2, 5)),
    "conv_4d_overhanging": conv("num_output: 2 kernel_size: 2 stride: 2", x=(1, 1, 1, 3, 1, 2)),
    "im2col_overhanging": conv("kernel_size: 3 stride: 3", "Im2col", x=(1, 2, 1, 5)),
    "pool_ave_empty_window": pool("pool: AVE kernel_size: 1 stride: 2", x=(1, 1, 4, 3)),
    "conv_0d": conv("num_output: 2 kernel_size: 1", x=(3, 4)),
    "conv_1d": conv("num_output: 2 kernel_size: 3 pad: 1", x=(2, 3, 6)),
    "conv_3d": conv("num_output: 2 kernel_size: 2 stride: [1, 2, 1]", x=(1, 2, 3, 4, 3)),
    "conv_4d": conv("num_output: 2 kernel_size: 2 pad: 1 stride: 2", x=(2, 2, 3, 2, 3, 2)),
    "conv_axis_0": conv("num_output: 2 kernel_size: 2 axis: 0", x=(3, 4, 4)),
    "conv_axis_2": conv("num_output: 2 kernel_size: 2 axis: 2", x=(2, 2, 3, 4, 3)),
    "conv_two": conv("num_output: 2 kernel_size: 4", tops="y z", x=IMAGES, w=IMAGES),
    **{f"filler_bilinear_{size}": bilinear(size) for size in (1, 3, 4, 5, 6)},
    "pool_max": pool("kernel_size: 3 stride: 2"),
    "pool_max_wide_pad": pool("kernel_size: 4 stride: 3 pad: 3"),
    "pool_max_mask": pool("kernel_size: 3 stride: 2 pad: 1", tops="y mask"),
    "pool_max_ties": pool("kernel_size: 2", x=Values((1, 2, 4, 4), 1, 1)),
    "pool_max_empty_window": pool("kernel_size: 1 stride: 3", x=(1, 2, 5, 5), backward=False),
    "pool_max_kernel_past_image": pool("kernel_size: 5 stride: 2", x=(1, 2, 4, 4)),
    "pool_ave": pool("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "pool_ave_wide_pad": pool("pool: AVE kernel_size: 3 stride: 2 pad: 2"),
    "pool_ave_pad_one_way": pool("pool: AVE kernel_size: 2 stride: 3 pad_h: 1 pad_w: 0"),
    "pool_global": pool("pool: AVE global_pooling: true"),
    "lrn": one("LRN", "lrn_param { local_size: 3 alpha: 0.7 }", x=IMAGES),
    "lrn_wide": one("LRN", "lrn_param { local_size: 7 beta: 0.4 k: 2 }", x=IMAGES),
    "lrn_within": one("LRN", "lrn_param { norm_region: WITHIN_CHANNEL k: 3 }", x=(1, 2, 4, 6)),
    "dense": one("InnerProduct", "inner_product_param { num_output: 3 }", x=(2, 3, 2, 2)),
    "dense_transposed": one(
        "InnerProduct", "inner_product_param { num_output: 3 axis: 2 transpose: true }", x=(2, 3, 4)
    ),
    "relu": one("ReLU", x=(3, 4)),
    "relu_leaky": one("ReLU", "relu_param { negative_slope: -0.3 }", x=(3, 4)),
    "sigmoid": one("Sigmoid", x=(3, 4)),
    "tanh": one("TanH", x=(3, 4)),
    "dropout": one("Dropout", x=(3, 4)),
    "dropout_pinned_to_test": one("Dropout", "phase: TEST", x=(3, 4), phase="TRAIN"),
    "softmax": one("Softmax", "softmax_param { axis: -2 }", x=(2, 3, 4, 2)),
    "concat": one("Concat", x=(2, 1, 3), w=(2, 2, 3)),
    "concat_dim": one("Concat", "concat_param { concat_dim: 0 }", x=(1, 3), w=(2, 3)),
    "split": one("Split", tops="y z", x=(2, 3)),
    "softmax_loss": softmax_loss(""),
    "softmax_loss_ignoring": softmax_loss("loss_param { ignore_label: 1 }"),
    "softmax_loss_full": softmax_loss("loss_param { ignore_label: 0 normalization: FULL }"),
    "softmax_loss_summed": softmax_loss("loss_param { normalization: NONE }"),
    "softmax_loss_by_batch": softmax_loss("loss_param { normalize: false }"),
    "softmax_loss_clamped": one(
        "SoftmaxWithLoss", x=Values((6, 3), -300, 300), label=whole((6,), 3)
    ),
    "hinge": one("HingeLoss", x=(4, 3, 2), label=whole((4,), 6)),
    "hinge_squared": one(
        "HingeLoss", "hinge_loss_param { norm: L2 }", x=(4, 3), label=whole((4,), 3)
    ),
    "accuracy_ties": one(
        "Accuracy", tops="y z", x=whole((30, 4), 2), label=whole((30,), 3), backward=False
    ),
    "accuracy_top_k": one(
        "Accuracy",
        "accuracy_param { top_k: 2 ignore_label: 0 axis: 2 }",
        x=whole((3, 2, 4, 3), 3),
        label=whole((3, 2, 3), 4),
        backward=False,
    ),
    "accuracy_of_nothing": one(
        "Accuracy",
        "accuracy_param { ignore_label: 0 }",
        x=(2, 3),
        label=whole((2,), 1),
        backward=False,
    ),
    "pool_ave_overhanging": pool("pool: AVE kernel_size: 3 stride: 2", x=(2, 3, 6, 6)),
    "pool_ave_padded": pool("pool: AVE kernel_size: 3 pad: 1"),
    "pool_ave_large_overhanging": pool("pool: AVE kernel_size: 12 stride: 2", x=(1, 2, 13, 15)),
    "spp_ave": simple("SPP", "pyramid_height: 3 pool: AVE", (1, 2, 7, 10)),
    "fused_train": fused_block("TRAIN"),
    "fused_test": fused_block("TEST"),
    "fused_relu_pool": relu_then_pool("kernel_size: 3 stride: 2"),
    "fused_relu_pool_wide_pad": relu_then_pool("kernel_size: 4 stride: 3 pad: 3"),
    "relu_pool_empty_window": relu_then_pool(
        "kernel_size: 1 stride: 3", x=(1, 2, 5, 5), backward=False
    ),
    # These look like mistakes, but Caffe runs them.
    "accuracy_top_0": simple(
        "Accuracy", "top_k: 0", tops="y z", label=whole((3,), 4), backward=False
    ),
    "bias_unread_num_axes": simple("Bias", "num_axes: -2", w=(4,)),
    "scale_unread_num_axes": simple("Scale", "num_axes: -2 bias_term: true", w=(4,)),
    "contrastive_spare_labels": one("ContrastiveLoss", **PAIRS | {"label": whole((9,), 2)}),
    "hinge_spare_labels": one("HingeLoss", x=(3, 4), label=whole((3, 2), 4)),
    "conv_dilation_0": conv("num_output: 2 kernel_size: 2 dilation: [0, 2] pad: 1 stride: 2"),
    "conv_4d_dilation_0": conv("num_output: 2 kernel_size: 2 dilation: 0", x=(1, 2, 2, 1, 3, 2)),
    "deconv_dilation_0": conv("num_output: 2 kernel_size: 2 dilation: 0", "Deconvolution"),
    "im2col_dilation_0": conv("kernel_size: [2, 3] dilation: [1, 0]", "Im2col"),
    "deconv_stride_0": conv(
        "num_output: 2 kernel_size: 2 stride_h: 2 force_nd_im2col: true", "Deconvolution"
    ),
    "dropout_unread_ratio": simple("Dropout", "dropout_ratio: 1"),
    "pool_unread_kernel_h": pool("kernel_size: 2 kernel_h: 3"),
    "in_place_and_shared": Case(
        """
        layer { name: "a" type: "InnerProduct" bottom: "x" top: "h" param { name: "w" }
                inner_product_param { num_output: 3 } }
        layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
        layer { name: "b" type: "InnerProduct" bottom: "h" top: "y" param { name: "w" }
                inner_product_param { num_output: 3 } }
        layer { name: "c" type: "Concat" bottom: "h" bottom: "y" bottom: "x" top: "z" }
        """,
        {"x": (2, 3)},
    ),
}
