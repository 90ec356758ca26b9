"""Writes a program that torch has exported as a .pt2 file or as ONNX, whatever its model."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparkdl.errors import SparkdlError, first_line
from sparkdl.extras import require_extra

#: The loggers that an export fills with lines which a user can do nothing about.
_NOISY_LOGGERS = (
    "torch.onnx",
    "torch.export",
    "torch._export",
    "torch.fx",
    "onnxscript",
    "onnx_ir",
)


def serialize_program(program: Any) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def require_onnx() -> Any:
    """Returns the package onnxruntime."""
    runtime = require_extra("onnxruntime", "onnx", "Exporting ONNX")
    require_extra("onnxscript", "onnx", "Exporting ONNX")
    return runtime


def convert_to_onnx(
    program: Any, inputs: Sequence[str], outputs: Sequence[str], axes: Sequence[str], noun: str
) -> tuple[bytes, Any]:
    """Returns the file, and a session of onnxruntime that runs it.

    `axes` names the first axes of the inputs and outputs, where their sizes are free. `noun` is
    what an error calls the model.
    """
    runtime = require_onnx()
    try:
        with quiet_exporters():
            converted = torch.onnx.export(
                program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False
            )
        assert converted
        for value in (*converted.model.graph.inputs, *converted.model.graph.outputs):
            if value.shape:
                value.shape = type(value.shape)(_with_names(list(value.shape), axes))
        data: bytes = converted.model_proto.SerializeToString()
        return data, runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    except Exception as error:
        # The ONNX exporter's own message names only its step. The cause says what went wrong.
        cause = first_line(error.__cause__ or error)
        raise SparkdlError(f"this {noun} has no ONNX form: {cause}") from error


def _with_names(sizes: list[Any], axes: Sequence[str]) -> list[Any]:
    """The exporter gives a free axis a generated name."""
    named = [
        size if isinstance(size, int) else name for size, name in zip(sizes, axes, strict=False)
    ]
    return named + sizes[len(named) :]


def differs(expected: Tensor, found: Tensor) -> bool:
    if expected.shape != found.shape:
        return True
    expected = expected.double()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = 1e-3 * largest + 1e-6
    return not torch.allclose(found.double(), expected, rtol=0, atol=tolerance, equal_nan=True)


@contextmanager
def quiet_exporters() -> Iterator[None]:
    """Silences the exporters' warnings and logs."""
    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
