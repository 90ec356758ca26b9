"""Reads and writes .solverstate files, binary and HDF5."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats import hdf5
from sparkdl.models.caffe.formats.blobs import array_to_blob, blob_to_array
from sparkdl.storage import checksums
from sparkdl.storage.impostors import refuse_impostor

RESUME_VERSION = 1
#: Only a run that streams writes this one. An older release would go on in another order.
STREAMED_RESUME_VERSION = 2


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

    def fits(self, model: bytes) -> bool:
        """Returns False if the state has its model's checksum, and this file has another."""
        if not (self.resume and self.resume.model_sha256):
            return True
        return self.resume.model_sha256 == checksums.sha256(model).encode()


def parse_state(data: bytes, name: str) -> State:
    refuse_impostor(data, name)
    is_intact = checksums.is_intact(data)
    if not is_intact and checksums.is_sealed(data):
        raise _damaged(name)
    state = _parse_hdf5(data, name) if hdf5.is_hdf5(data) else _parse_binary(data, name)
    if state.resume and state.resume.version > STREAMED_RESUME_VERSION:
        raise SparkdlError(
            f"{name} has format version {state.resume.version}, and this sparkdl reads up to "
            f"{STREAMED_RESUME_VERSION}. Upgrade sparkdl."
        )
    if state.resume and state.resume.HasField("checksum"):
        # The damage may be in the checksum itself.
        if not is_intact:
            raise _damaged(name)
        state.resume.ClearField("checksum")
    return state


def serialize_state(state: State, as_hdf5: bool, model: bytes | None = None) -> bytes:
    """If the state has sparkdl's additions, they get its own checksum and that of `model`."""
    if state.resume:
        resume = pb.ResumeState(checksum=checksums.BLANK.encode())
        resume.MergeFrom(state.resume)
        if model is not None:
            resume.model_sha256 = checksums.sha256(model).encode()
        state = replace(state, resume=resume)
    if as_hdf5:
        return checksums.seal(hdf5.build_file(lambda file: _fill_hdf5(file, state)))
    return checksums.seal(_serialize_binary(state))


def _serialize_binary(state: State) -> bytes:
    # Protobuf joins the fields of messages that follow each other. If ours came last, as its
    # number has it, a file that had lost its end could pass for one of Caffe's own.
    head = pb.SolverState(iter=state.iteration, sparkdl=state.resume)
    rest = pb.SolverState(learned_net=state.model_path, current_step=state.current_step)
    for array in state.history:
        array_to_blob(rest.history.add(), array)
    return head.SerializeToString() + rest.SerializeToString()


def _damaged(name: str) -> SparkdlError:
    return SparkdlError(
        f"{name} is damaged or truncated: it does not match its checksum. Copy it again, or "
        "resume from an earlier .solverstate."
    )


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
    if not (proto.history or (proto.HasField("iter") and proto.HasField("learned_net"))):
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
        # `get` would take a dataset that is damaged for one that is absent.
        stored = file["sparkdl"] if "sparkdl" in list(file) else None
        try:
            resume = None if stored is None else pb.ResumeState.FromString(stored[()].tobytes())
        except DecodeError:
            raise _damaged(name) from None
        return State(
            iteration=int(file["iter"][0]),
            model_path=file["learned_net"][()].decode() if "learned_net" in file else "",
            history=[hdf5.read_array(history[str(index)], name) for index in range(len(history))],
            current_step=int(file["current_step"][0]),
            resume=resume,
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
