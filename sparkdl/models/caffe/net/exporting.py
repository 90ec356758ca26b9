"""A net as a file that other tools run."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.errors import SparkdlError, first_line
from sparkdl.extras import require_extra
from sparkdl.logs import log
from sparkdl.models.caffe.net.net import Net


class Exported(nn.Module):
    """The layers that some blobs need, with tensors in and out by position."""

    def __init__(self, net: Net, blobs: Sequence[str]) -> None:
        super().__init__()
        self.blobs, self._slots = list(blobs), tuple(map(net.graph.find, blobs))
        self._route = net.route(self._slots)
        self.inputs = list(self._route.inputs)
        self.layers = nn.ModuleList(step.node.layer for step in self._route.steps)
        for node in (step.node for step in self._route.steps):
            if node.layer.proto.type in ("Python", "Filter") or node.layer.carries_state:
                fix = (
                    "Set expose_hidden."
                    if node.layer.proto.type in ("LSTM", "RNN")
                    else "Choose earlier -blobs."
                )
                raise SparkdlError(f"{node.place}: this layer cannot be exported. {fix}")
        if missing := [name for name in self.inputs if name not in net.input_shapes]:
            raise SparkdlError(
                f'the net does not give the shape of "{missing[0]}". Give -inputShape.'
            )
        self._shapes = [net.input_shapes[name] for name in self.inputs]
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        values = dict(zip(self._route.inputs.values(), inputs, strict=True))
        for layer, step in zip(self.layers, self._route.steps, strict=True):
            tops = layer(*(values[slot] for slot in step.node.bottoms))
            values.update(
                zip(step.node.tops, [tops] if isinstance(tops, Tensor) else tops, strict=True)
            )
        outputs = tuple(values[slot] for slot in self._slots)
        return outputs if len(outputs) > 1 else outputs[0]

    def example(self, batch_size: int | None = None) -> tuple[Tensor, ...]:
        """Values from 0 to 1, which are good as labels and as indices too."""
        draws = torch.Generator().manual_seed(0)
        return tuple(
            torch.rand((batch_size or shape[0], *shape[1:]), generator=draws)
            for shape in self._shapes
        )


def to_program(module: Exported) -> Any:
    """With any batch size, if the net allows it."""
    with _quiet():
        try:
            return _export_with_any_batch_size(module)
        except Exception:
            log.warning(
                "the net's shapes depend on its batch size, so the export takes only that one."
            )
        try:
            return torch.export.export(module, module.example())
        except Exception as error:
            raise SparkdlError(f"torch cannot export this net: {first_line(error)}") from error


def _export_with_any_batch_size(module: Exported) -> Any:
    batch = torch.export.Dim("batch")
    shapes = tuple({0: batch} for _ in module.inputs)
    program = torch.export.export(module, module.example(2), dynamic_shapes=(shapes,))
    if len(module.inputs) > 1 and torch.__version__ < "2.10":
        # The check that torch 2.9 makes from the examples of several inputs raises a NameError.
        # Without the examples it checks the shapes in another way.
        program.example_inputs = None
    return program


def program_bytes(module: Exported) -> bytes:
    torch.export.save(to_program(module), buffer := io.BytesIO())
    return buffer.getvalue()


def onnx_bytes(module: Exported) -> bytes:
    """It is run once in onnxruntime, and refused if that gives other values."""
    runtime, _ = (
        require_extra(name, "onnx", "Exporting ONNX") for name in ("onnxruntime", "onnxscript")
    )
    program = to_program(module)
    outputs = [f"{name}_out" if name in module.inputs else name for name in module.blobs]
    try:
        with _quiet():
            converted = torch.onnx.export(
                program, input_names=module.inputs, output_names=outputs, dynamo=True, verbose=False
            )
        assert converted
        for value in (*converted.model.graph.inputs, *converted.model.graph.outputs):
            if value.shape and not isinstance(value.shape[0], int):
                value.shape = type(value.shape)(["batch", *value.shape[1:]])
        data: bytes = converted.model_proto.SerializeToString()
        session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    except Exception as error:
        # The ONNX exporter's own message names only its step. The cause says what went wrong.
        cause = first_line(error.__cause__ or error)
        raise SparkdlError(f"this net has no ONNX form: {cause}") from error
    example = module.example()
    with torch.no_grad():
        ours = module(*example)
    theirs = session.run(
        None, {name: x.numpy() for name, x in zip(module.inputs, example, strict=True)}
    )
    for name, own, other in zip(
        module.blobs, [ours] if isinstance(ours, Tensor) else ours, theirs, strict=True
    ):
        if (
            own.shape != other.shape
            or (own - torch.from_numpy(other)).abs().max() > 1e-3 * own.abs().max() + 1e-6
        ):
            raise SparkdlError(
                f'onnxruntime gives other values for "{name}" than the net does. Export it as .pt2.'
            )
    return data


@contextmanager
def _quiet() -> Iterator[None]:
    loggers = [
        logging.getLogger(name)
        for name in (
            "torch.onnx",
            "torch.export",
            "torch._export",
            "torch.fx",
            "onnxscript",
            "onnx_ir",
        )
    ]
    levels = [each.level for each in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for each in loggers:
            each.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for each, level in zip(loggers, levels, strict=True):
                each.setLevel(level)
