"""A TorchModel as a Caffe net, which `sparkdl export` writes out.

Its inputs "input0", "input1" and so on are the columns, as flat float32. Its Torch layer "model"
has the top "output", and "output_NAME" for each further output.
"""

import math

import torch
from torch import Tensor, nn

from sparkdl.logs import log
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.definitions import NetDefinition, NetFiles
from sparkdl.models.caffe.formats.models import Blobs, Weights
from sparkdl.models.caffe.formats.stages import ModelBundle
from sparkdl.models.caffe.net.pickling import dump_architecture
from sparkdl.models.modules.outputs import first_output, named_outputs
from sparkdl.models.modules.task import ModuleTask

_LAYER = "model"
_OUTPUT = "output"
_PICKLE = "module.pkl"


class _WithFlatInputs(nn.Module):
    def __init__(self, task: ModuleTask) -> None:
        super().__init__()
        self.module = task.module
        self.inputs = task.inputs
        self.extras = task.outputs.extras

    def forward(self, *flat: Tensor) -> list[Tensor]:
        tensors = [
            values.to(getattr(torch, column.dtype)).reshape(-1, *column.tensor_shape)
            for values, column in zip(flat, self.inputs.columns, strict=True)
        ]
        result = self.inputs.call(self.module, tensors)
        return [first_output(result), *(named_outputs(result)[each.name] for each in self.extras)]


def module_net(task: ModuleTask) -> ModelBundle:
    proto = pb.NetParameter()
    data = proto.layer.add(name="data", type="CoSData")
    for place, column in enumerate(task.inputs.columns):
        name = f"input{place}"
        data.top.append(name)
        size = math.prod(column.shape)
        data.cos_data_param.top.add(name=name, type="FLOAT_ARRAY", channels=size, sample_num_axes=1)
        if column.has_large_numbers:
            log.warning(
                'An export takes its inputs as float32, which rounds the large numbers of "%s". To '
                "give them as int64, export the stage's .module with torch.",
                column.name,
            )
    tops = [_OUTPUT, *(each.key for each in task.outputs.extras)]
    layer = proto.layer.add(name=_LAYER, type="Torch", bottom=data.top, top=tops)
    layer.torch_param.pickle = _PICKLE
    wrapper = _WithFlatInputs(task)
    state = wrapper.state_dict()
    blobs: Blobs = {name: each.numpy() for name, each in state.items() if isinstance(each, Tensor)}
    definition = NetDefinition(proto, files=NetFiles(None, {_PICKLE: dump_architecture(wrapper)}))
    return ModelBundle(definition, Weights("the model", {_LAYER: blobs} if blobs else {}), _OUTPUT)
