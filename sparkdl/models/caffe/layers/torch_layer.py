"""The `Torch` layer, and a layer that gives the output of one of its submodules as a blob."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sparkdl import user_code
from sparkdl.arrays import Shape
from sparkdl.engine.freezing import matching_parts
from sparkdl.errors import suggest_or_list
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.layers.base import MANY, Layer, layer_type
from sparkdl.models.caffe.layers.checks import require
from sparkdl.models.caffe.layers.modules import ModuleLayer
from sparkdl.models.caffe.layers.precision import Precision
from sparkdl.models.caffe.net.pickling import load_architecture
from sparkdl.models.modules.submodules import submodule_output


@layer_type("Torch", reads="torch_param")
class Torch(ModuleLayer):
    def setup(self) -> None:
        param = self.proto.torch_param
        self.param = param
        require(
            bool(param.factory) != bool(param.pickle),
            'it needs one factory, as in torch_param { factory: "my_models:Net" }.',
        )
        if param.pickle:
            factory = partial(load_architecture, self.files.contents[param.pickle])
            self.create(factory, param.args)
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
            if isinstance(values, list | tuple):
                # Any further values, such as hidden states or an auxiliary head's scores, are
                # dropped.
                values = values[: len(self.proto.top)]
            return super().tops(values)
        if isinstance(result, Mapping):
            named = result
        elif hasattr(result, "_asdict"):
            named = result._asdict()
        else:
            named = {}
        for key in self.param.output:
            require(key in named, f'{self.label} returned no "{key}".{suggest_or_list(key, named)}')
        return super().tops([named[key] for key in self.param.output])


class SubmoduleOutput(Layer):
    """Runs a ModuleLayer's module as far as one submodule, and gives that one's first output.

    It has the same bottoms as that layer.
    """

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
        # The tuple keeps torch from registering the owner as a submodule of this layer.
        self._owner = (owner,)
        self._path = path

    def top_shapes(self, *bottoms: Shape) -> Sequence[Shape]:
        return self._owner[0].measure_top_shapes(self._capture, bottoms)

    def forward(self, *bottoms: Tensor) -> Sequence[Tensor]:
        (owner,) = self._owner
        owner.set_mode()
        with user_code.running(owner.label):
            return self._capture(*owner.copy_bottoms(bottoms))

    def _capture(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [submodule_output(self._owner[0].module, self._path, *inputs).float()]
