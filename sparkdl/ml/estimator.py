"""TorchEstimator: any module and loss, over columns of numbers."""

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import torch
from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from torch import nn

from sparkdl import user_code
from sparkdl.config.settings import names, text
from sparkdl.engine.seeds import seeded
from sparkdl.errors import (
    SettingError,
    SparkdlError,
    format_count,
    format_names,
    format_shape,
    suggest_or_list,
)
from sparkdl.ml.adapters import Adapted, Judged
from sparkdl.ml.classification import Fitted, Predicts
from sparkdl.ml.columns import (
    element_type,
    first_stranger,
    require_fittable,
    require_frame,
    value_shape,
)
from sparkdl.ml.modules import (
    MODULE,
    first_tensor,
    frozen_parts,
    make_module,
    module_net,
    weights_of,
)
from sparkdl.ml.net_fitting import LOSS, fit
from sparkdl.ml.params import Supervised, anything, param
from sparkdl.ml.persistence import Persistent
from sparkdl.ml.udf import apply_net
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetFiles
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.net.pickling import dump_architecture

_LOSSES = {
    "mse": nn.MSELoss,
    "l1": nn.L1Loss,
    "huber": nn.HuberLoss,
    "cross_entropy": nn.CrossEntropyLoss,
    "binary_cross_entropy": nn.BCEWithLogitsLoss,
}

#: The most ways of giving whole-number columns that are tried on a module.
_MOST_TRIALS = 256


def _column_names(value: object) -> list[str]:
    """Those in a list are taken as they are, since a column's name may begin with a space."""
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    return list(map(text, value)) if listed else names(value)  # type: ignore[call-overload]


class _ReadsColumns(Predicts):
    inputCols = param("inputCols", "Numbers, arrays or vectors.", _column_names, ["features"])

    def _inputs(self) -> dict[str, str]:
        return {f"input{index}": name for index, name in enumerate(self._get("inputCols"))}


class TorchModel(_ReadsColumns, Fitted, Model):
    def _transform(self, dataset: DataFrame) -> DataFrame:
        require_frame(dataset, "transform")
        net = self._net
        if (count := len(net.net.proto.layer[0].top)) != len(self._inputs()):
            raise SettingError(f"inputCols must name {format_count(count, 'column')}, as in fit.")
        applied = apply_net(
            dataset,
            net,
            net.output,
            self._inputs(),
            self._get("batchSize"),
            self._config_settings(),
        )
        values = applied.values
        if net.notes["task"] == "binary":
            return applied.finished(self._class_columns(F.array(F.lit(0).cast("float"), values[0])))
        if net.notes["task"] == "classes":
            return applied.finished(self._class_columns(values))
        prediction = values[0].cast("double") if applied.size == 1 else array_to_vector(values)
        return applied.finished([(self._get("predictionCol"), prediction)])


class TorchEstimator(_ReadsColumns, Supervised, Persistent, Estimator[TorchModel]):
    """Trains any module with any loss.

    TorchEstimator(model=torch.nn.Linear(3, 1), loss="mse", inputCols=["a", "b", "c"]).fit(df)
    """

    model = param("model", "A torch module, or a function that makes one.", anything)
    loss = param(
        "loss",
        f"A function of outputs and labels, or one of {', '.join(_LOSSES)}.",
        anything,
        "mse",
    )

    def _fit(self, dataset: DataFrame) -> TorchModel:
        require_fittable(dataset)
        columns, label = self._get("inputCols"), self._get("labelCol")
        if not columns or self._get("model") is None:
            raise SettingError("TorchEstimator needs a model and inputCols.")
        for name in (*columns, label):
            if isinstance(element_type(dataset, name), T.StringType):
                raise SparkdlError(
                    f'the column "{name}" is text. Cast it, or number it with StringIndexer.'
                )
        shapes = [value_shape(dataset, name) for name in columns]
        whole = [isinstance(element_type(dataset, name), T.IntegralType) for name in columns]
        with seeded(self._get("seed")):
            module = make_module(self._get("model")).float()
            adapted, output = _adapt(module, shapes, whole)
        judged, task = _judge(self._loss(), output, dataset, label)
        data = pb.LayerParameter(name="data", type="CoSData", top=self._inputs())
        for name, shape in zip(data.top, shapes, strict=True):
            data.cos_data_param.top.add(
                name=name, type="FLOAT_ARRAY", channels=math.prod(shape), sample_num_axes=1
            )
        frozen = [f"module.{name}" for name in frozen_parts(module, self._get("frozenLayers"))]
        start = module_net(data, adapted, frozen)
        start.net.proto.name = type(module).__name__
        files = NetFiles(None, {**start.net.files.contents, "loss.pkl": dump_architecture(judged)})
        weights = start.weights.layers | ({LOSS: own} if (own := weights_of(judged)) else {})
        judge = pb.LayerParameter(
            name=LOSS, type="Torch", bottom=[start.output, "label"], top=[LOSS], loss_weight=[1]
        )
        judge.torch_param.pickle = "loss.pkl"
        judged_net = replace(
            start, net=replace(start.net, files=files), weights=Weights("the model", weights)
        )
        trained, history = fit(
            self, dataset, judged_net, [judge], self._inputs() | {"label": label}
        )
        model: TorchModel = self._copyValues(TorchModel())
        fitted = Weights("the model", {MODULE: trained.weights.layers.get(MODULE, {})})
        model._trained, model.history = (
            replace(start, weights=fitted, notes={"task": task}),
            history,
        )
        return model

    def _loss(self) -> Any:
        loss = self._get("loss")
        if isinstance(loss, str):
            if loss not in _LOSSES:
                raise SettingError(f"loss cannot be {loss!r}.{suggest_or_list(loss, _LOSSES)}")
            loss = _LOSSES[loss]
        if not callable(loss):
            raise SettingError(f"loss must be a function or a name, not {loss!r}.")
        return loss() if isinstance(loss, type) else loss


def _judge(loss: Any, output: torch.Tensor, frame: DataFrame, label: str) -> tuple[Judged, str]:
    """The loss over flat labels, and the task: "binary", "classes" or "values"."""
    shape, own = value_shape(frame, label), tuple(output.shape[1:])
    size, width = math.prod(shape), math.prod(own)
    wants_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss in (
        nn.functional.cross_entropy,
        nn.functional.nll_loss,
    )
    if wants_classes and width == 1:
        raise SparkdlError(
            "this loss needs a score for each class, but the model gives one value. Widen its "
            'last layer, or use the loss "binary_cross_entropy".'
        )
    if size == width:
        logits = isinstance(loss, nn.BCEWithLogitsLoss) or (
            loss is nn.functional.binary_cross_entropy_with_logits
        )
        judged, task = Judged(loss, own, False), "binary" if logits and width == 1 else "values"
    else:
        classes = math.prod(own[:1])
        stranger = first_stranger(frame, label, classes)
        if wants_classes and stranger is not None:
            raise SparkdlError(
                f'the column "{label}" has the label {stranger:g}, but the model scores the '
                f"classes 0 to {classes - 1}. Correct the label, or the model's last layer."
            )
        judged = Judged(loss, shape, stranger is None)
        task = "classes" if judged.whole and not shape else "values"
    given = f"outputs of {format_shape(output.shape)} and labels of "
    given += format_shape((len(output), *judged.shape))
    with torch.no_grad(), user_code.running(f"given {given}, the loss"):
        # A batch as long as the output is wide would let wrong shapes broadcast.
        for count in (1, 2):
            judged(torch.cat([output] * count), torch.zeros(count * len(output), size))
    return judged, task


def _adapt(
    module: nn.Module, shapes: Sequence[tuple[int, ...]], whole: Sequence[bool]
) -> tuple[Adapted, torch.Tensor]:
    """Whole numbers are given as floats, unless the module then fails, as an Embedding does."""
    arguments = inspect.signature(module.forward).parameters.values()
    needed = sum(
        each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments
    )
    joins = len(shapes) > 1 and needed == 1
    given = format_names(
        map(
            format_shape,
            [(2, sum(map(math.prod, shapes)))]
            if joins
            else [(2, *(each or (1,))) for each in shapes],
        )
    )
    failures = []
    places = [at for at, each in enumerate(whole) if each]
    sizes = [0, len(places), *range(1, len(places) * (not joins))] if places else [0]
    for chosen in islice((each for n in sizes for each in combinations(places, n)), _MOST_TRIALS):
        as_whole = [at in chosen for at in range(len(whole))]
        adapted = Adapted(module, shapes, as_whole, joins)
        try:
            with torch.no_grad(), user_code.running(f"given {given}, the model"):
                output = first_tensor(
                    adapted.eval()(*(torch.zeros(2, math.prod(shape)) for shape in shapes))
                )
        except SparkdlError as error:
            failures.append(error)
        else:
            return adapted, output
    raise failures[0]
