"""Spark ML stages. The names in `__all__` are public; the rest is internal."""

from sparkdl.ml.classification import ImageClassifier, ImageClassifierModel
from sparkdl.ml.estimator import TorchEstimator, TorchModel
from sparkdl.ml.features import ImageFeaturizer
from sparkdl.ml.task_estimator import TaskEstimator
from sparkdl.ml.task_model import TaskModel
from sparkdl.ml.text_classifier import TextClassifier, TextClassifierModel
from sparkdl.ml.text_featurizer import TextFeaturizer
from sparkdl.ml.text_generator import TextGenerator, TextGeneratorModel
from sparkdl.ml.version_1 import register_old_names

__all__ = [
    "ImageClassifier",
    "ImageClassifierModel",
    "ImageFeaturizer",
    "TaskEstimator",
    "TaskModel",
    "TextClassifier",
    "TextClassifierModel",
    "TextFeaturizer",
    "TextGenerator",
    "TextGeneratorModel",
    "TorchEstimator",
    "TorchModel",
]

register_old_names()
