"""The `Torch` layer, and the outputs of a module's submodules as blobs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from sparkdl import user_code
from sparkdl.arrays import Shape
from sparkdl.engine.freezing import matching_parts
from sparkdl.errors import suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import MANY, Layer, layer_type, require
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.models.caffe.net.pickling import load_architecture


@layer_type("Torch", reads="torch_param")
class Torch(ModuleLayer):
    def setup(self) -> None:
        self.param = param = self.proto.torch_param
        require(
            bool(param.factory) != bool(param.pickle),
            'it needs one factory, as in torch_param { factory: "my_models:Net" }.',
        )
        if param.pickle:
            self.create(partial(load_architecture, self.files.contents[param.pickle]), param.args)
            self.label = type(self.module).__name__
        else:
            self.create(user_code.find(param.factory, self.files.folder), param.args)
        frozen = set(matching_parts(self.module, param.frozen))
        self.frozen = [name for name, _ in self.module.named_modules() if name in frozen]
        for name, tensor in self.module.named_parameters(remove_duplicate=False):
            if name in frozen:
                tensor.requires_grad_(False)
        self.set_mode()

    def tops(self, result: Any) -> list[Tensor]:
        if not self.param.output:
            values = list(result.values()) if isinstance(result, Mapping) else result
            # Further values are such things as hidden states, and an auxiliary head's scores.
            return super().tops(
                values[: len(self.proto.top)] if isinstance(values, list | tuple) else values
            )
        named = result if isinstance(result, Mapping) else getattr(result, "_asdict", dict)()
        for key in self.param.output:
            require(key in named, f'{self.label} returned no "{key}".{suggest_or_list(key, named)}')
        return super().tops([named[key] for key in self.param.output])


class _Reached(Exception):
    pass


class Tap(Layer):
    """Has a ModuleLayer's bottoms, and runs its module as far as one submodule's first output."""

    bottom_count = (1, MANY)
    precision = Precision.AUTOCAST

    def __init__(self, owner: ModuleLayer, path: str) -> None:
        names = [name for name, _ in owner.module.named_modules() if name]
        require(
            path in names,
            f'layer "{owner.proto.name}" has no submodule "{path}".{suggest_or_list(path, names)}',
        )
        proto = pb.LayerParameter(
            name=owner.proto.name,
            type="Torch",
            bottom=owner.proto.bottom,
            top=[f"{owner.proto.name}/{path}"],
        )
        super().__init__(proto, owner.files)
        # In a tuple, so that torch does not take the owner for a part of this layer.
        self._owner, self._path = (owner,), path

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return self._owner[0].rehearse(self._capture, bottoms)

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        (owner,) = self._owner
        owner.set_mode()
        with user_code.running(owner.label):
            return self._capture(*owner.prepared(bottoms))

    def _capture(self, *inputs: Tensor) -> Sequence[Tensor]:
        module, caught = self._owner[0].module, list[Any]()

        def catch(_: nn.Module, __: object, output: Any) -> None:
            caught.append(output)
            raise _Reached

        with module.get_submodule(self._path).register_forward_hook(catch), suppress(_Reached):
            module(*inputs)
        require(
            caught, f'the submodule "{self._path}" is never called. Name one that is inside it.'
        )
        (output,) = caught
        while isinstance(output, Mapping | list | tuple) and output:
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        require(isinstance(output, Tensor), f'the submodule "{self._path}" returns no tensor.')
        return [output.float()]
