"""Names the fork of Caffe behind a layer type, a field or a constant that sparkdl lacks."""

from collections.abc import Iterable

from sparkdl.errors import suggest

#: For each fork: layer types, messages, and fields and constants after their owners' names.
_LACKING = {
    "SSD (weiliu89/caffe)": """
        AnnotatedData DetectionEvaluate MultiBoxLoss
        LayerParameter.annotated_data_param LayerParameter.detection_evaluate_param
        LayerParameter.multibox_loss_param SaveOutputParameter.resize_param
        TransformationParameter.crop_h TransformationParameter.crop_w
        TransformationParameter.distort_param TransformationParameter.emit_constraint
        TransformationParameter.expand_param TransformationParameter.noise_param
        TransformationParameter.resize_param
        AnnotatedDataParameter MultiBoxLossParameter ResizeParameter
        SolverParameter.ap_version SolverParameter.eval_type SolverParameter.plateau_winsize
        SolverParameter.show_per_class_result
    """,
    "SSD (weiliu89/caffe) or Temporal Segment Networks (yjxiong/caffe)": """
        VideoData LayerParameter.video_data_param
    """,
    "MobileNet-SSD (chuanqi305/ssd)": "ReLU6",
    "RefineDet (sfzhang15/RefineDet)": "DetectionOutputParameter.objectness_score",
    "Faster R-CNN (rbgirshick/caffe-fast-rcnn)": "DropoutParameter.scale_train",
    "R-FCN (daijifeng001/caffe-rfcn)": """
        BoxAnnotatorOHEM SmoothL1LossOHEM SoftmaxWithLossOHEM
        LayerParameter.box_annotator_ohem_param LossParameter.pre_fixed_normalizer
        NormalizationMode.PRE_FIXED
    """,
    "OpenCV (opencv/opencv)": """
        Proposal LayerParameter.proposal_param DetectionOutputParameter.normalized_bbox
        PriorBoxParameter.height PriorBoxParameter.width
        PriorBoxParameter.offset_h PriorBoxParameter.offset_w
    """,
    "MobileNet-YOLO (eric612/MobileNet-YOLO)": """
        Reorg YoloDetectionOutput Yolov3 Yolov3DetectionOutput
        LayerParameter.reorg_param LayerParameter.yolo_detection_output_param
        LayerParameter.yolov3_param LayerParameter.yolov3_detection_output_param
    """,
    "DeepLab (TheLegendAli/DeepLab-Context)": """
        DenseCRF ImageSegData MatRead MatWrite SegAccuracy
        LayerParameter.dense_crf_param LayerParameter.mat_read_param LayerParameter.mat_write_param
        LayerParameter.seg_accuracy_param ConvolutionParameter.hole
        ImageDataParameter.ignore_label ImageDataParameter.label_type
        TransformationParameter.scale_factors
        LayerType.DENSE_CRF LayerType.IMAGE_SEG_DATA LayerType.INTERP LayerType.MAT_READ
        LayerType.MAT_WRITE LayerType.SEG_ACCURACY V1LayerParameter.interp_param
    """,
    "SegNet (alexgkendall/caffe-segnet)": """
        DenseImageData LayerParameter.dense_image_data_param DropoutParameter.sample_weights_test
        LossParameter.class_weighting LossParameter.weight_by_label_freqs
    """,
    "DeconvNet (HyeonwooNoh/caffe)": """
        LayerType.BN LayerType.UNPOOLING V1LayerParameter.bn_param V1LayerParameter.unpooling_param
    """,
    "CRF-RNN (torrvision/crfasrnn)": """
        MultiStageMeanfield LayerParameter.multi_stage_meanfield_param
    """,
    "Temporal Segment Networks (yjxiong/caffe)": """
        BatchReduction LayerParameter.batch_reduction_param NetParameter.mem_param
        SolverParameter.richness TransformationParameter.fix_crop TransformationParameter.is_flow
        TransformationParameter.max_distort TransformationParameter.more_fix_crop
        TransformationParameter.multi_scale TransformationParameter.scale_ratios
    """,
    "batch normalization (ChenglongChen/caffe-windows)": """
        BNParameter.decay BNParameter.moving_average BNParameter.var_eps
    """,
    "C3D (facebookarchive/C3D)": """
        LayerType.CONVOLUTION3D LayerType.POOLING3D LayerType.VIDEO_DATA
        ConvolutionParameter.kernel_depth ConvolutionParameter.temporal_pad
        ConvolutionParameter.temporal_stride
        PoolingParameter.kernel_depth PoolingParameter.temporal_stride
    """,
    "FlowNet (lmb-freiburg/flownet2)": """
        ChannelNorm Correlation DataAugmentation FlowWarp Resample
        LayerParameter.augmentation_param LayerParameter.correlation_param
        LayerParameter.resample_param
    """,
    "OpenPose (CMU-Perceptual-Computing-Lab/caffe_train)": """
        CPMData LayerParameter.cpm_transform_param
    """,
    "center loss (ydwen/caffe-face)": "CenterLoss LayerParameter.center_loss_param",
    "SphereFace (wy1iu/sphereface)": """
        MarginInnerProduct LayerParameter.margin_inner_product_param
    """,
    "NVCaffe (NVIDIA/caffe)": """
        BatchNormParameter.bias_filler BatchNormParameter.scale_bias BatchNormParameter.scale_filler
        LayerParameter.backward_math LayerParameter.backward_type
        LayerParameter.forward_math LayerParameter.forward_type
        NetParameter.default_backward_math NetParameter.default_backward_type
        NetParameter.default_forward_math NetParameter.default_forward_type
        NetParameter.global_grad_scale
    """,
    "Intel Caffe (intel/caffe)": """
        LayerParameter.engine NetParameter.engine SolverParameter.engine
        Engine.MKL2017 Engine.MKLDNN
    """,
    "Ristretto (pmgysel/caffe)": """
        ConvolutionRistretto FcRistretto LayerParameter.quantization_param
    """,
}
_FORK_OF = {name: fork for fork, names in _LACKING.items() for name in names.split()}
#: Names that are less alike than this are more often another fork's than a slip of the hand.
_MISSPELLING_CUTOFF = 0.75
_MOST_MISSING_LETTERS = 4


def fork_of(name: str) -> str | None:
    """`name` is a type, a message, MESSAGE.FIELD or ENUM.CONSTANT."""
    fork = _FORK_OF.get(name)
    return f"a fork of Caffe, {fork}" if fork else None


def lacking_hint(*names: str) -> str:
    """Returns sentences on the first of `names` that comes from a fork, or "" if none does."""
    for name in names:
        if fork := fork_of(name):
            return f" It comes from {fork}, and sparkdl lacks it. Remove or replace what uses it."
    return ""


def suggest_misspelled(name: str, known: Iterable[str]) -> str:
    """Works like `suggest`, but only for a name that is very near to a known one."""
    choices = [each for each in known if abs(len(each) - len(name)) <= _MOST_MISSING_LETTERS]
    if name.endswith("_param"):
        # The ending that all blocks share would make any two of them look alike.
        stem = name.removesuffix("_param")
        choices = [
            choice
            for choice in choices
            if suggest(stem, [choice.removesuffix("_param")], _MISSPELLING_CUTOFF)
        ]
    return suggest(name, choices, _MISSPELLING_CUTOFF)
