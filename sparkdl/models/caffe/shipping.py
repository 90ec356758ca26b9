"""Serializes a job for the executors, with the user's code that it needs."""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from sparkdl.data.records import Dataset
from sparkdl.data.sources.custom import CustomDataset
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.jobs import InferenceJob, NetWithInputs, TrainingJob
from sparkdl.user_code import UserCode

Payload: TypeAlias = TrainingJob | InferenceJob | NetWithInputs | Dataset


def with_datasets(payload: Any, change: Callable[[Dataset], Dataset]) -> Any:
    """Returns a copy of a Payload in which `change` has replaced each dataset."""
    if isinstance(payload, Dataset):
        return change(payload)
    if isinstance(payload, NetWithInputs):
        net_inputs = [replace(each, dataset=change(each.dataset)) for each in payload.inputs]
        return replace(payload, inputs=tuple(net_inputs))
    if isinstance(payload, InferenceJob):
        return replace(payload, net_with_inputs=with_datasets(payload.net_with_inputs, change))
    train = with_datasets(payload.train, change)
    tests = tuple(with_datasets(test, change) for test in payload.tests)
    return replace(payload, train=train, tests=tests)


def datasets(payload: Payload) -> list[Dataset]:
    if isinstance(payload, Dataset):
        return [payload]
    return [net_input.dataset for net in _nets(payload) for net_input in net.inputs]


def pack(payload: Payload, staged: Mapping[str, Mapping[str, str]]) -> bytes:
    """Pickles the payload with the user's code.

    Call it after the driver has built the job's nets once, which imports all the modules that their
    layers use. `staged` is keyed by the name of each dataset that Spark has sent, and maps the
    paths of its files to their names in Spark's folder.
    """
    layers: list[pb.LayerParameter] = []
    for net_with_inputs in _nets(payload):
        layers.extend(net_with_inputs.net.definition.proto.layer)
    names = code_names(layers)
    names += [dataset.name for dataset in datasets(payload) if isinstance(dataset, CustomDataset)]
    code = UserCode.gather({layer.type for layer in layers}, names)
    return pickle.dumps((code, staged, payload), protocol=5)


def unpack(data: bytes, staged_folder: str) -> Any:
    """Installs the user's code, and returns the payload with its files in `staged_folder`."""
    code, staged, payload = pickle.loads(data)
    install_code(code)

    def relocated(dataset: Dataset) -> Dataset:
        names = staged.get(dataset.name, {})
        places = {path: os.path.join(staged_folder, name) for path, name in names.items()}
        return dataset.moved(places) if places else dataset

    return with_datasets(payload, relocated)


def code_names(layers: Sequence[pb.LayerParameter]) -> list[str]:
    """Returns the names that the layers look up with `user_code.find`."""
    names = [
        f"{layer.python_param.module}.{layer.python_param.layer}"
        for layer in layers
        if layer.type == "Python"
    ]
    return names + [layer.torch_param.factory for layer in layers if layer.torch_param.factory]


def install_code(code: UserCode) -> None:
    if code.objects:
        from sparkdl.models.caffe.net import pycaffe

        # The user's modules may begin with `import caffe`.
        pycaffe.offer()
        code.install()


def _nets(payload: Payload) -> list[NetWithInputs]:
    if isinstance(payload, TrainingJob):
        return [payload.train, *payload.tests]
    if isinstance(payload, Dataset):
        return []
    if isinstance(payload, InferenceJob):
        return [payload.net_with_inputs]
    return [payload]
