"""What the stages that read text share: their Params, their columns, and their model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from sparkdl.config.settings import positive
from sparkdl.config.training import TrainingOptions, at_least_zero
from sparkdl.engine.bundle import TaskBundle
from sparkdl.errors import SettingError
from sparkdl.ml.column_types import TEXT, wrong_type
from sparkdl.ml.fitted import Applies, Fitted
from sparkdl.ml.hub_models import TakesLora, require_adapter, write_pretrained
from sparkdl.ml.params import Supervised, anything, param
from sparkdl.ml.udf import Applied, apply_task
from sparkdl.models.text.loading import source_of
from sparkdl.models.text.padding import ignores_padding
from sparkdl.models.text.saving import TextModel
from sparkdl.models.text.tokens import TRUNCATED, TextTask
from sparkdl.spark.fields import require_column
from sparkdl.storage.large_files import Contents
from sparkdl.storage.protection import ReadPaths
from sparkdl.storage.stages import SavedStage

#: The peak rates of Adam and AdamW. That of the other stages would ruin a pretrained transformer.
_RATE = 5e-5
_LORA_RATE = 5e-4


class ReadsText(Applies):
    model = param("model", '"hf:NAME" or "hf:FOLDER": a model of transformers.', anything)
    inputCol = param("inputCol", "The texts.", default="text")
    maxLength = param("maxLength", "The most tokens of a row. By default the model's.", positive)
    truncatedCol = param("truncatedCol", "If set, a column that is true where a text was cut.")

    def _source(self) -> str:
        if self._get("model") is None:
            raise SettingError(f'{type(self).__name__} needs a model, as in model="hf:NAME".')
        return source_of(self._get("model"))

    def _text_column(self, frame: DataFrame, param_name: str) -> str:
        """The column that the Param names, once its type is checked."""
        name: str = self._get(param_name)
        field = require_column(frame.schema, name)
        if not isinstance(field.dataType, T.StringType):
            raise wrong_type(field, param_name, TEXT)
        return name

    def _refuse_image_settings(self) -> None:
        if self._get("transform_thread_per_device") is not None:
            raise SettingError(
                "transform_thread_per_device sets the threads that decode images, and "
                f"{type(self).__name__} reads text. Remove it."
            )


class TrainsOnText(ReadsText, TakesLora, Supervised):
    learningRate = param(
        "learningRate",
        f"The peak rate: {_RATE:g} for Adam and AdamW, {_LORA_RATE:g} with lora, 0.01 for SGD.",
        at_least_zero,
    )

    def _check_params(self) -> None:
        """All that can be refused before the rows are read and the model is downloaded."""
        self._source()
        self._refuse_image_settings()
        self._check_lora_params()

    def _training_options(self) -> TrainingOptions:
        options = super()._training_options()
        if options.learningRate is not None or options.optimizer == "sgd":
            return options
        return replace(options, learningRate=_RATE if self._get("lora") is None else _LORA_RATE)


class HoldsTextModel(ReadsText, Fitted):
    """A stage that applies a text model: a fit's, or else the one that `model` names."""

    #: The Params that decide which model is loaded.
    _model_params: tuple[str, ...] = ("model",)
    #: The model, after the values that those Params had for it.
    _held: tuple[list[Any], TextModel] | None = None

    @property
    def tokenizer(self) -> Any:
        """A new tokenizer of transformers, for `module`."""
        return self._text_model.pretrained.load_tokenizer()

    def savePretrained(
        self, path: str | os.PathLike[str], adapterOnly: bool = False, overwrite: bool = False
    ) -> None:
        """Write a folder that `from_pretrained` loads, with the tokenizer and any label names.

        With `adapterOnly`, it has the LoRA adapter in place of the weights, and peft loads it.
        """
        if adapterOnly:
            require_adapter(self._text_model.adapter, "adapterOnly")
        files = self._text_model.pretrained_files(self._max_length(), adapterOnly)
        write_pretrained(self, files, path, overwrite)

    def _download(self) -> TextModel:
        raise NotImplementedError

    def _make_task(self) -> TextTask:
        raise NotImplementedError

    @property
    def _text_model(self) -> TextModel:
        if self._held is None or self._held[0] != self._model_values():
            if self._held and self.history:
                raise SettingError(
                    f"this {type(self).__name__} has been fitted, and another model would discard "
                    f'that. Set model back to "{self._held[0][0]}", or make a new stage.'
                )
            self._hold(self._download())
        assert self._held
        return self._held[1]

    def _hold(self, model: TextModel) -> None:
        self._held = (self._model_values(), model)

    def _model_values(self) -> list[Any]:
        return [self._get(name) for name in self._model_params]

    def _max_length(self) -> int:
        return self._text_model.pretrained.max_length(self._get("maxLength"))

    def _current_bundle(self) -> TaskBundle:
        """The same bundle until the task changes, so that executors get it only once."""
        task = self._make_task()
        if self._stored_bundle is None or vars(self._stored_bundle.task) != vars(task):
            self._stored_bundle = TaskBundle(task)
        return self._stored_bundle

    def _apply(
        self, frame: DataFrame, columns: Mapping[str, Column | str], name: str, kind: T.DataType
    ) -> Applied:
        """`name` and `kind` are those of the task's output beside TRUNCATED."""
        self._refuse_image_settings()
        outputs = T.StructType().add(name, kind).add(TRUNCATED, T.BooleanType())
        by_length = list(columns) if ignores_padding(self._text_model.pretrained) else []
        return apply_task(self, frame, self._bundle, columns, outputs, length_columns=by_length)

    def _finished(self, applied: Applied, columns: Iterable[tuple[str, Column]]) -> DataFrame:
        return applied.finished([*columns, (self._get("truncatedCol"), applied.column(TRUNCATED))])

    def _paths_read(self) -> ReadPaths:
        """A relative folder in `model` may have been meant from another working directory."""
        read = super()._paths_read()
        if self._held:
            read.add(self._held[1].pretrained.source)
        return read

    def _saved_state(self) -> tuple[dict[str, Contents], Any]:
        adapter_only = self.hasParam("saveAdapterOnly") and self._get("saveAdapterOnly")
        if adapter_only:
            require_adapter(self._text_model.adapter, "saveAdapterOnly")
        return self._text_model.to_files(adapter_only)

    def _load_state(self, saved: SavedStage) -> None:
        self._hold(TextModel.load(saved))
