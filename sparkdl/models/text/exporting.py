"""Exports a text model for other tools. It takes a tokenizer's outputs, of any size."""

from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparkdl.errors import SparkdlError, first_line
from sparkdl.models.exporting import (
    convert_to_onnx,
    differs,
    quiet_exporters,
    require_onnx,
    serialize_program,
)
from sparkdl.models.hub_libraries import quiet_transformers
from sparkdl.models.text.embedding import build_encoder, read_weights
from sparkdl.models.text.pretrained import ENCODER, GENERATOR, Pretrained
from sparkdl.models.text.tokens import INPUTS, encode_texts

#: The export is traced with the first texts, and checked with others of another shape.
_TRACED = ("a", "one two three")
_CHECKED = ("one two three four five six", "the", "seven eight")
_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
_REMEDY = "Use the stage's savePretrained instead."


class _ByPosition(nn.Module):
    """Takes its tensors in the order of `names`, and returns one tensor."""

    def __init__(self, pretrained: Pretrained, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names
        self.gives_logits = pretrained.role != ENCODER
        self.module = pretrained.build() if self.gives_logits else build_encoder(pretrained)
        for part in self.modules():
            if hasattr(getattr(part, "config", None), "use_cache"):
                part.config.use_cache = False  # type: ignore[union-attr]
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        result = self.module(**dict(zip(self.names, inputs, strict=True)))
        return result.logits if self.gives_logits else result


def output_name(pretrained: Pretrained) -> str:
    return "sentence_embedding" if pretrained.role == ENCODER else "logits"


def export_text_model(pretrained: Pretrained, kind: str) -> bytes:
    """`kind` is "onnx", "torch" or "safetensors". An export whose values differ is refused."""
    if kind == "safetensors":
        return _weights(pretrained)
    if pretrained.role == GENERATOR and pretrained.has_encoder:
        raise SparkdlError(f"an encoder with a decoder is not one program. {_REMEDY}")
    if kind == "onnx":
        require_onnx()
    checked = _inputs(pretrained, _CHECKED)
    module = _ByPosition(pretrained, list(checked))
    program = _trace(module, _inputs(pretrained, _TRACED))
    with torch.no_grad():
        expected = module(*checked.values())
        if kind == "onnx":
            outputs = [output_name(pretrained)]
            axes = ["batch", "length"]
            data, session = convert_to_onnx(program, list(checked), outputs, axes, "model")
            arrays = {name: each.numpy() for name, each in checked.items()}
            found = torch.from_numpy(session.run(None, arrays)[0])
        else:
            data = serialize_program(program)
            found = program.module()(*checked.values())
    if differs(expected, found):
        raise SparkdlError(f"the export gives other values than the model does. {_REMEDY}")
    return data


def _weights(pretrained: Pretrained) -> bytes:
    """The transformer's have the names that transformers saves them by.

    Those of a later step, as a sentence encoder may have, follow the name of its folder.
    """
    tensors = {}
    for path, data in pretrained.files.items():
        folder = path.rpartition("/")[0]
        for name, tensor in read_weights(path, data).items():
            tensors[f"{folder}.{name}".removeprefix(".")] = tensor
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def _inputs(pretrained: Pretrained, texts: Sequence[str]) -> dict[str, Tensor]:
    tokenizer = pretrained.load_tokenizer()
    if pretrained.role == GENERATOR:
        tokenizer.padding_side = "right"
    inputs = encode_texts(tokenizer, {"text": texts}, pretrained.usual_length)[INPUTS]
    names = _INPUT_NAMES[:2] if pretrained.role == GENERATOR else _INPUT_NAMES
    return {name: inputs[name] for name in names if name in inputs}


def _trace(module: _ByPosition, example: dict[str, Tensor]) -> Any:
    free = torch.export.Dim.DYNAMIC
    shapes = tuple({0: free, 1: free} for _ in example)
    try:
        with quiet_exporters(), quiet_transformers():
            return torch.export.export(module, tuple(example.values()), dynamic_shapes=(shapes,))
    except Exception as error:
        raise SparkdlError(
            f"torch cannot export this model: {first_line(error)} {_REMEDY}"
        ) from error
