"""A job as the bytes that go to the executors, with the user's code that it needs."""

import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from sparkdl.data.records import Dataset
from sparkdl.data.sources.custom import CustomDataset
from sparkdl.models.caffe.jobs import InferenceJob, NetWithInputs, TrainingJob
from sparkdl.user_code import UserCode

Payload: TypeAlias = TrainingJob | InferenceJob | NetWithInputs | Dataset


def with_datasets(payload: Any, change: Callable[[Dataset], Dataset]) -> Any:
    if isinstance(payload, Dataset):
        return change(payload)
    if isinstance(payload, NetWithInputs):
        return replace(
            payload,
            feeds=tuple(replace(each, dataset=change(each.dataset)) for each in payload.feeds),
        )
    if isinstance(payload, InferenceJob):
        return replace(payload, fed=with_datasets(payload.fed, change))
    train, *tests = (with_datasets(fed, change) for fed in _nets(payload))
    return replace(payload, train=train, tests=tuple(tests))


def datasets(payload: Payload) -> list[Dataset]:
    return (
        [payload]
        if isinstance(payload, Dataset)
        else [each.dataset for fed in _nets(payload) for each in fed.feeds]
    )


def pack(payload: Payload, staged: Mapping[str, Mapping[str, str]]) -> bytes:
    """Call it after a rehearsal, which imports all the modules that the job's layers use.

    `staged` has, by the name of each dataset that Spark has sent, the names of its files there.
    """
    layers = [layer for fed in _nets(payload) for layer in fed.net.definition.proto.layer]
    names = [
        f"{each.python_param.module}.{each.python_param.layer}"
        for each in layers
        if each.type == "Python"
    ]
    names += [each.torch_param.factory for each in layers if each.torch_param.factory]
    names += [each.name for each in datasets(payload) if isinstance(each, CustomDataset)]
    return pickle.dumps(
        (UserCode.gather({layer.type for layer in layers}, names), staged, payload), protocol=5
    )


def unpack(data: bytes, staged_folder: str) -> Any:
    parcel, staged, payload = pickle.loads(data)
    if parcel.objects:
        from sparkdl.models.caffe.net import pycaffe

        pycaffe.offer()
        parcel.install()

    def found(dataset: Dataset) -> Dataset:
        places = {
            path: os.path.join(staged_folder, name)
            for path, name in staged.get(dataset.name, {}).items()
        }
        return dataset.moved(places) if places else dataset

    return with_datasets(payload, found)


def _nets(payload: Payload) -> list[NetWithInputs]:
    if isinstance(payload, TrainingJob):
        return [payload.train, *payload.tests]
    if isinstance(payload, Dataset):
        return []
    return [payload if isinstance(payload, NetWithInputs) else payload.fed]
