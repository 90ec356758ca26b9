"""The task behind TextFeaturizer, and the module that makes one vector of a text's tokens."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkdl.engine.checkpoint.weights import parse_state_dict
from sparkdl.models.text.padding import allowed_padding, outputs_by_length
from sparkdl.models.text.pretrained import Pretrained
from sparkdl.models.text.sentence_files import (
    MODEL_SETTINGS,
    MODULES,
    POOLING_FLAGS,
    STEP_WEIGHTS,
    TRANSFORMER_SETTINGS,
    cannot_follow,
    step_file,
    step_kind,
)
from sparkdl.models.text.tokens import (
    INPUTS,
    TEXT,
    TRUNCATED,
    VALUES,
    TextTask,
    encode_texts,
    read_texts,
)
from sparkdl.storage.large_files import Contents

_widths: "WeakKeyDictionary[Pretrained, int]" = WeakKeyDictionary()


class SentenceEncoder(nn.Module):
    """Takes a tokenizer's outputs, and gives an embedding for each text: N x the width."""

    def __init__(
        self,
        transformer: nn.Module,
        poolings: Sequence[str],
        unpooled: int,
        steps: Sequence[nn.Module],
        kept: int | None,
    ) -> None:
        """`unpooled` is the number of tokens at the start that the pooling leaves out."""
        super().__init__()
        self.transformer = transformer
        self.poolings = poolings
        self.unpooled = unpooled
        self.steps = nn.Sequential(*steps)
        self.kept = kept

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **others: Tensor) -> Tensor:
        result = self.transformer(input_ids=input_ids, attention_mask=attention_mask, **others)
        tokens = result.last_hidden_state.float()
        # The first real token is at 1, and padding is at 0.
        positions = attention_mask.cumsum(1) * attention_mask
        positions = positions * (positions > self.unpooled)
        pooled = [_pool(mode, tokens, positions) for mode in self.poolings]
        embeddings: Tensor = self.steps(torch.cat(pooled, 1))
        return embeddings[:, : self.kept]


@dataclass(eq=False, kw_only=True)
class TextEmbedding(TextTask):
    pretrained: Pretrained

    def model(self) -> SentenceEncoder:
        return build_encoder(self.pretrained)

    def make_batch(self, rows: pa.RecordBatch, training: bool, seed: int) -> dict[str, Any]:
        texts = _as_inputs(self.pretrained, read_texts(rows.column(TEXT)))
        with self.pretrained.tokenizing() as tokenizer, allowed_padding(self.pretrained):
            return encode_texts(tokenizer, {"text": texts}, self.max_length)

    def predict(self, model: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        embeddings = outputs_by_length(
            self.pretrained, model, batch[INPUTS], lambda inputs: model(**inputs)
        )
        return {VALUES: embeddings.float(), TRUNCATED: batch[TRUNCATED]}


def build_encoder(pretrained: Pretrained) -> SentenceEncoder:
    _, pooling, *later = json.loads(bytes(pretrained.files[MODULES]))
    settings = pretrained.read_json(step_file(pooling, "config.json"))
    stated = settings.get("pooling_mode")
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if settings.get(flag)]
    poolings = [stated] if isinstance(stated, str) else stated or flagged or ["mean"]
    if not set(poolings).issubset(POOLING_FLAGS):
        raise cannot_follow(pretrained.source, f"the pooling {stated}")
    return SentenceEncoder(
        transformer=pretrained.build(),
        poolings=poolings,
        unpooled=0 if settings.get("include_prompt", True) else _prompt_length(pretrained),
        steps=[_make_step(pretrained, step) for step in later],
        kept=pretrained.read_json(MODEL_SETTINGS).get("truncate_dim"),
    )


def embedding_width(pretrained: Pretrained) -> int:
    """The first call for a model runs it on one text."""
    if pretrained not in _widths:
        task = TextEmbedding(pretrained=pretrained, max_length=pretrained.usual_length)
        batch = task.make_batch(pa.record_batch({TEXT: ["a"]}), training=False, seed=0)
        with torch.no_grad():
            _widths[pretrained] = task.predict(task.model().eval(), batch)[VALUES].shape[1]
    return _widths[pretrained]


def _as_inputs(pretrained: Pretrained, texts: Sequence[str]) -> list[str]:
    """Each text after the model's default prompt, in the case that the model takes."""
    settings = pretrained.read_json(MODEL_SETTINGS)
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    lowers = pretrained.read_json(TRANSFORMER_SETTINGS).get("do_lower_case")
    prompted = [prompt + text for text in texts]
    return [text.lower() for text in prompted] if lowers else prompted


def _prompt_length(pretrained: Pretrained) -> int:
    """The prompt's tokens, with the special ones before it and without the one after it."""
    (prompt,) = _as_inputs(pretrained, [""])
    if not prompt:
        return 0
    with pretrained.tokenizing() as tokenizer:
        ids = tokenizer(prompt)["input_ids"]
        return len(ids) - 1 if ids[-1] in tokenizer.all_special_ids else len(ids)


def _pool(mode: str, tokens: Tensor, positions: Tensor) -> Tensor:
    """N x width, from `tokens` of N x length x width. Those at position 0 do not count."""
    counts = positions > 0
    if mode in ("cls", "lasttoken"):
        places = counts.int().argmax(1) if mode == "cls" else positions.argmax(1)
        return tokens.gather(1, places[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]
    if mode == "max":
        return tokens.masked_fill(~counts[:, :, None], -torch.inf).amax(1)
    weights = (positions if mode == "weightedmean" else counts).float()[:, :, None]
    total = weights.sum(1).clamp(min=1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings.float(), dim=1)


def _make_step(pretrained: Pretrained, step: Mapping[str, Any]) -> nn.Module:
    kind = step_kind(step)
    settings = pretrained.read_json(step_file(step, "config.json"))
    is_of_tokens = settings.get("module_input_name") not in (None, "sentence_embedding")
    if is_of_tokens or settings.get("use_residual"):
        raise cannot_follow(pretrained.source, f"an unusual {kind} step")
    if kind == "Normalize":
        return _Normalize()
    if kind == "Dropout":
        return nn.Identity()
    if kind == "LayerNorm":
        return _with_weights(nn.LayerNorm(settings["dimension"]), pretrained, step)
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    package, _, name = settings["activation_function"].rpartition(".")
    if not package.startswith("torch.nn"):
        raise cannot_follow(pretrained.source, f"the activation {package}.{name}")
    return nn.Sequential(_with_weights(linear, pretrained, step), getattr(nn, name)())


def _with_weights(layer: nn.Module, pretrained: Pretrained, step: Mapping[str, Any]) -> nn.Module:
    paths = [step_file(step, name) for name in STEP_WEIGHTS]
    path = next((each for each in paths if each in pretrained.files), None)
    if path is None:
        raise cannot_follow(pretrained.source, f'no weights in "{step["path"]}"')
    state = read_weights(path, pretrained.files[path])
    layer.load_state_dict({name.rpartition(".")[2]: each for name, each in state.items()})
    return layer


def read_weights(path: str, data: Contents) -> dict[str, Tensor]:
    """The tensors in one of a model's files. Most files have none."""
    if path.endswith(".safetensors"):
        return parse_state_dict(data)
    if path.endswith(".bin"):
        return dict(torch.load(io.BytesIO(bytes(data)), map_location="cpu", weights_only=True))
    return {}
