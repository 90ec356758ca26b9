"""Exports a net as a torch program (.pt2) or as ONNX, for other tools to run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl.errors import SparkdlError, first_line
from sparkdl.logs import log
from sparkdl.models.caffe.net.graph import Node
from sparkdl.models.caffe.net.net import Net
from sparkdl.models.exporting import (
    convert_to_onnx,
    differs,
    quiet_exporters,
    require_onnx,
    serialize_program,
)


class Exported(nn.Module):
    """The layers that some blobs need, with tensors in and out by position."""

    def __init__(self, net: Net, blobs: Sequence[str]) -> None:
        super().__init__()
        self.blobs = list(blobs)
        self._slots = tuple(map(net.graph.find, blobs))
        self._route = net.route(self._slots)
        self.inputs = list(self._route.inputs)
        self.layers = nn.ModuleList(step.node.layer for step in self._route.steps)
        for step in self._route.steps:
            _check_exportable(step.node)
        missing = [name for name in self.inputs if name not in net.input_shapes]
        if missing:
            raise SparkdlError(
                f'the net does not give the shape of "{missing[0]}". Give -inputShape.'
            )
        self._shapes = [net.input_shapes[name] for name in self.inputs]
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        values = dict(zip(self._route.inputs.values(), inputs, strict=True))
        for layer, step in zip(self.layers, self._route.steps, strict=True):
            tops = layer(*(values[slot] for slot in step.node.bottoms))
            if isinstance(tops, Tensor):
                tops = [tops]
            values.update(zip(step.node.tops, tops, strict=True))
        outputs = tuple(values[slot] for slot in self._slots)
        return outputs if len(outputs) > 1 else outputs[0]

    def example(self, batch_size: int | None = None) -> tuple[Tensor, ...]:
        """Returns inputs with values from 0 to 1, which are valid as labels and indices too."""
        generator = torch.Generator().manual_seed(0)
        return tuple(
            torch.rand((batch_size or shape[0], *shape[1:]), generator=generator)
            for shape in self._shapes
        )


def _check_exportable(node: Node) -> None:
    kind = node.layer.proto.type
    if node.layer.reads_values or node.layer.carries_state:
        fix = "Set expose_hidden." if kind in ("LSTM", "RNN") else "Choose earlier -blobs."
        raise SparkdlError(f"{node.place}: this layer cannot be exported. {fix}")


def to_program(module: Exported) -> Any:
    """Returns an ExportedProgram, which takes any batch size if the net allows that."""
    with quiet_exporters():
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
    return serialize_program(to_program(module))


def onnx_bytes(module: Exported) -> bytes:
    """Returns an ONNX file. It is run once in onnxruntime, and refused if its values differ."""
    require_onnx()
    outputs = [f"{name}_out" if name in module.inputs else name for name in module.blobs]
    data, session = convert_to_onnx(to_program(module), module.inputs, outputs, ["batch"], "net")
    _check_onnx_values(module, session)
    return data


def _check_onnx_values(module: Exported, session: Any) -> None:
    """Compares an onnxruntime session with the net, on one example."""
    example = module.example()
    with torch.no_grad():
        net_outputs = module(*example)
    if isinstance(net_outputs, Tensor):
        net_outputs = [net_outputs]
    arrays = {name: x.numpy() for name, x in zip(module.inputs, example, strict=True)}
    onnx_outputs = session.run(None, arrays)
    for name, expected, found in zip(module.blobs, net_outputs, onnx_outputs, strict=True):
        if differs(expected, torch.from_numpy(found)):
            raise SparkdlError(
                f'onnxruntime gives other values for "{name}" than the net does. Export it as .pt2.'
            )
