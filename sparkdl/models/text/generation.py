"""The tasks behind TextGenerator and its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkdl.errors import SettingError
from sparkdl.models.hub_libraries import quiet_transformers
from sparkdl.models.targets.labels import LABEL
from sparkdl.models.text.padding import (
    allowed_padding,
    length_groups,
    takes_several_passes,
    without_padding,
)
from sparkdl.models.text.pretrained import Pretrained
from sparkdl.models.text.prompts import PromptEncoder, Tokens, read_prompts
from sparkdl.models.text.tokens import (
    INPUTS,
    TEXT,
    TRUNCATED,
    TextTask,
    encode_texts,
    pad,
    read_texts,
)
from sparkdl.models.text.trainable import TextTraining

#: The name of the output with the new text.
GENERATED = "generated"
#: The label of a token that transformers leaves out of its loss.
_IGNORED = -100
_SETTINGS = "generation_config.json"


@dataclass(eq=False, kw_only=True)
class CompletionTraining(TextTraining):
    """Trains on prompts and completions. Its loss is the mean over the completions' tokens."""

    @property
    def counts_tokens(self) -> bool:
        return True

    def model(self) -> nn.Module:
        module: Any = super().model()
        # transformers cannot tell the loss from GPT-2's name, and would warn before it takes this.
        if getattr(module, "loss_type", None) is None:
            module.loss_type = "ForCausalLM"
        trained: nn.Module = module
        return trained

    def token_count(self, batch: Mapping[str, Any]) -> int:
        return int((batch[INPUTS]["labels"] != _IGNORED).sum())

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        pretrained = self.start.pretrained
        completions = read_texts(rows.column(LABEL), "completion")
        with pretrained.tokenizing() as tokenizer, allowed_padding(pretrained):
            if pretrained.has_encoder:
                return self._separate_batch(tokenizer, rows, completions)
            encoder = PromptEncoder(tokenizer, self.max_length)
            stops = _stop_tokens(pretrained)
            pairs = zip(read_prompts(rows.column(TEXT)), completions, strict=True)
            tokens = [
                encoder.for_training(prompt, completion, stops) for prompt, completion in pairs
            ]
            batch = _joined_batch(tokens, tokenizer.pad_token_id, "right", self.max_length)
            labels = [[_IGNORED] * len(each.prompt) + each.completion for each in tokens]
            batch[INPUTS]["labels"] = pad(labels, _IGNORED, "right", self.max_length)
        return batch

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Tensor:
        inputs = batch[INPUTS]
        pretrained = self.start.pretrained
        # With an encoder, the labels have a length of their own.
        if pretrained.has_encoder or not takes_several_passes(pretrained, model, inputs):
            loss: Tensor = model(**inputs, use_cache=False).loss
            return loss
        parts = [without_padding(inputs, rows) for rows in length_groups(inputs)]
        losses = torch.stack([model(**part, use_cache=False).loss for part in parts])
        tokens = torch.stack([(part["labels"] != _IGNORED).sum() for part in parts])
        return (losses * tokens).sum() / tokens.sum()

    def _separate_batch(
        self, tokenizer: Any, rows: pa.RecordBatch, completions: list[str]
    ) -> dict[str, Any]:
        """The encoder gets the prompt, and the decoder the completion."""
        batch = _encoder_batch(tokenizer, rows, self.max_length)
        targets = encode_texts(tokenizer, {"text_target": completions}, self.max_length)
        is_padding = targets[INPUTS]["attention_mask"] == 0
        batch[INPUTS]["labels"] = targets[INPUTS]["input_ids"].masked_fill(is_padding, _IGNORED)
        batch[TRUNCATED] |= targets[TRUNCATED]
        return batch


@dataclass(eq=False, kw_only=True)
class Generation(TextTask):
    """Continues each prompt with the likeliest token at every step."""

    pretrained: Pretrained
    max_new_tokens: int

    def __post_init__(self) -> None:
        limit = self.pretrained.position_limit
        if limit and self.max_new_tokens >= limit:
            raise SettingError(
                f'maxNewTokens is {self.max_new_tokens:,}, but "{self.pretrained.source}" takes '
                f"only {limit:,} tokens in all. Lower it."
            )
        if limit and not self.pretrained.has_encoder:
            self.max_length = min(self.max_length, limit - self.max_new_tokens)

    def model(self) -> nn.Module:
        module: nn.Module = self.pretrained.build()
        return module

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        with self.pretrained.tokenizing() as tokenizer, allowed_padding(self.pretrained):
            if self.pretrained.has_encoder:
                return _encoder_batch(tokenizer, rows, self.max_length)
            encoder = PromptEncoder(tokenizer, self.max_length)
            tokens = [encoder.for_generation(each) for each in read_prompts(rows.column(TEXT))]
            batch = _joined_batch(tokens, tokenizer.pad_token_id, "left")
        # A repetition penalty counts the padding too, so that is a token which the row has anyway.
        inputs = batch[INPUTS]
        is_real = inputs["attention_mask"] == 1
        inputs["input_ids"] = inputs["input_ids"].where(is_real, inputs["input_ids"][:, -1:])
        return batch

    def predict(self, model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
        ids = batch[INPUTS]["input_ids"]
        mask = batch[INPUTS]["attention_mask"]
        if _sees_padding(self.pretrained):
            alone = [row[is_real == 1][None] for row, is_real in zip(ids, mask, strict=True)]
            new = [self._generate(model, row, torch.ones_like(row))[0] for row in alone]
        else:
            new = self._generate(model, ids, mask)
        stops = _stop_tokens(self.pretrained)
        ended = [list(takewhile(lambda token: token not in stops, row)) for row in new]
        with self.pretrained.tokenizing() as tokenizer:
            texts = [tokenizer.decode(row, skip_special_tokens=True) for row in ended]
        return {GENERATED: texts, TRUNCATED: batch[TRUNCATED]}

    def _generate(self, model: Any, ids: Tensor, mask: Tensor) -> list[list[int]]:
        """The new tokens of each row."""
        # transformers would warn of the model's settings for sampling, in every batch.
        with quiet_transformers():
            output = model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=self.max_new_tokens,
                do_sample=False,
                num_beams=1,
                penalty_alpha=None,
                stop_strings=None,
                num_return_sequences=1,
                return_dict_in_generate=False,
            )
        # A decoder that has an encoder begins with one token of its own.
        start = 1 if self.pretrained.has_encoder else ids.shape[1]
        rows: list[list[int]] = output[:, start:].tolist()
        return rows


def _stop_tokens(pretrained: Pretrained) -> list[int]:
    stated = pretrained.read_json(_SETTINGS).get("eos_token_id")
    return [stated] if isinstance(stated, int) else list(stated or ())


def _sees_padding(pretrained: Pretrained) -> bool:
    """Whether a row's text would depend on the other rows of its batch."""
    if pretrained.config["model_type"] == "rwkv":
        # It takes no attention mask.
        return True
    settings = pretrained.read_json(_SETTINGS)
    if pretrained.has_encoder:
        rules = ("encoder_no_repeat_ngram_size", "encoder_repetition_penalty")
    else:
        rules = ("no_repeat_ngram_size", "min_length")
    return any(map(settings.get, rules))


def _encoder_batch(tokenizer: Any, rows: pa.RecordBatch, max_length: int) -> dict[str, Any]:
    batch = encode_texts(tokenizer, {"text": read_texts(rows.column(TEXT), "prompt")}, max_length)
    batch[INPUTS].pop("token_type_ids", None)
    return batch


def _joined_batch(
    tokens: Sequence[Tokens], filler: int, side: str, max_length: int = 0
) -> dict[str, Any]:
    """Each row is its prompt and then its completion."""
    rows = [each.prompt + each.completion for each in tokens]
    inputs = {
        "input_ids": pad(rows, filler, side, max_length),
        "attention_mask": pad([[1] * len(row) for row in rows], 0, side, max_length),
    }
    return {INPUTS: inputs, TRUNCATED: torch.tensor([each.is_truncated for each in tokens])}
