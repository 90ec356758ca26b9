"""Reads and writes .solverstate files, binary and HDF5."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats import hdf5
from sparkdl.models.caffe.formats.blobs import array_to_blob, blob_to_array
from sparkdl.storage.impostors import refuse_impostor

RESUME_VERSION = 1


@dataclass(frozen=True)
class State:
    """The contents of a .solverstate file."""

    iteration: int
    model_path: str
    #: The update rule's tensors, such as momentum, in Caffe's order.
    history: Sequence[Array]
    #: How many times the "step" or "multistep" policy has lowered the rate.
    current_step: int
    #: What sparkdl adds so that a run resumes exactly. It is None in a state that Caffe wrote.
    resume: pb.ResumeState | None


def parse_state(data: bytes, name: str) -> State:
    refuse_impostor(data, name)
    state = _parse_hdf5(data, name) if hdf5.is_hdf5(data) else _parse_binary(data, name)
    if state.resume and state.resume.version > RESUME_VERSION:
        raise SparkdlError(
            f"{name} has format version {state.resume.version}, and this sparkdl reads up to "
            f"{RESUME_VERSION}. Upgrade sparkdl."
        )
    return state


def serialize_state(state: State, as_hdf5: bool) -> bytes:
    if as_hdf5:
        return hdf5.build_file(lambda file: _fill_hdf5(file, state))
    proto = pb.SolverState(
        iter=state.iteration,
        learned_net=state.model_path,
        current_step=state.current_step,
        sparkdl=state.resume,
    )
    for array in state.history:
        array_to_blob(proto.history.add(), array)
    return proto.SerializeToString()


def _not_a_state(name: str) -> SparkdlError:
    return SparkdlError(
        f"{name} is not a whole solver state. If it is a model, give it as -weights. "
        "If it is truncated, resume from an earlier .solverstate."
    )


def _parse_binary(data: bytes, name: str) -> State:
    try:
        proto = pb.SolverState.FromString(data)
    except DecodeError:
        raise _not_a_state(name) from None
    if not (proto.HasField("iter") or proto.history):
        raise _not_a_state(name)
    with located(name):
        history = [blob_to_array(blob) for blob in proto.history]
    resume = proto.sparkdl if proto.HasField("sparkdl") else None
    return State(
        iteration=proto.iter,
        model_path=proto.learned_net,
        history=history,
        current_step=proto.current_step,
        resume=resume,
    )


def _parse_hdf5(data: bytes, name: str) -> State:
    with hdf5.open_bytes(data, name) as file:
        if "iter" not in file or "history" not in file:
            raise _not_a_state(name)
        history = file["history"]
        resume = file.get("sparkdl")
        return State(
            iteration=int(file["iter"][0]),
            model_path=file["learned_net"][()].decode() if "learned_net" in file else "",
            history=[hdf5.read_array(history[str(index)], name) for index in range(len(history))],
            current_step=int(file["current_step"][0]),
            resume=None if resume is None else pb.ResumeState.FromString(resume[()].tobytes()),
        )


def _fill_hdf5(file: Any, state: State) -> None:
    file["iter"] = np.array([state.iteration], np.int32)
    file["current_step"] = np.array([state.current_step], np.int32)
    # Caffe reads this as a C string of fixed size, so the size must include the final zero.
    path = state.model_path.encode()
    file["learned_net"] = np.array(path, f"S{len(path) + 1}")
    history = file.create_group("history")
    for index, array in enumerate(state.history):
        history[str(index)] = array
    if state.resume:
        file["sparkdl"] = np.frombuffer(state.resume.SerializeToString(), np.uint8)
