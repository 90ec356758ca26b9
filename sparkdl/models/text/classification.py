"""The tasks behind TextClassifier and its model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from torch import Tensor, nn

from sparkdl.models.targets.labels import LABEL, Targets
from sparkdl.models.targets.objective import Objective, guesses
from sparkdl.models.text.padding import allowed_padding, outputs_by_length
from sparkdl.models.text.pretrained import Pretrained
from sparkdl.models.text.tokens import (
    INPUTS,
    PAIR,
    TEXT,
    TRUNCATED,
    VALUES,
    TextTask,
    encode_texts,
    read_texts,
)
from sparkdl.models.text.trainable import TextTraining


@dataclass(eq=False, kw_only=True)
class TextScores(TextTask):
    """Gives the model's scores for each text, or for each pair of texts."""

    pretrained: Pretrained

    def model(self) -> nn.Module:
        module: nn.Module = self.pretrained.build()
        return module

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        return _text_batch(self.pretrained, rows, self.max_length)

    def predict(self, model: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {VALUES: _scores(self.pretrained, model, batch).float(), TRUNCATED: batch[TRUNCATED]}


@dataclass(eq=False, kw_only=True)
class TextGuesses(TextScores):
    """Compares those scores with the labels, for the report."""

    targets: Targets

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        labels = self.targets.encode(rows.column(LABEL))
        return super().make_batch(rows, training, seed) | {LABEL: labels}

    def truncated_count(self, batch: Mapping[str, Any]) -> int:
        """The fit has counted these rows already."""
        return 0

    def predict(self, model: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return guesses(super().predict(model, batch)[VALUES], batch[LABEL])


@dataclass(eq=False, kw_only=True)
class TextClassification(TextTraining):
    """Trains a classifier or a regressor."""

    objective: Objective

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        labels = self.objective.label_batch(rows, training)
        return _text_batch(self.start.pretrained, rows, self.max_length) | labels

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
        return self.objective.loss(_scores(self.start.pretrained, model, batch), batch)

    def metrics(self) -> dict[str, Any]:
        return self.objective.metrics()

    def evaluate(self, model: Any, batch: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        self.objective.evaluate(batch, metrics)


def _scores(pretrained: Pretrained, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    return outputs_by_length(
        pretrained, model, batch[INPUTS], lambda inputs: model(**inputs).logits
    )


def _text_batch(pretrained: Pretrained, rows: pa.RecordBatch, max_length: int) -> dict[str, Any]:
    columns = {"text": read_texts(rows.column(TEXT))}
    if PAIR in rows.schema.names:
        columns["text_pair"] = read_texts(rows.column(PAIR), "second text")
    with pretrained.tokenizing() as tokenizer, allowed_padding(pretrained):
        if pretrained.has_encoder:
            # Such a model scores its end tokens, and fails if one row has more than another.
            for name, texts in columns.items():
                columns[name] = [text.replace(tokenizer.eos_token, " ") for text in texts]
        return encode_texts(tokenizer, columns, max_length)
