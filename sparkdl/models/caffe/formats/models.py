"""Reads and writes .caffemodel files, binary and HDF5."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sparkdl.arrays import Array
from sparkdl.errors import SparkdlError, located
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats import hdf5
from sparkdl.models.caffe.formats.blobs import array_to_blob, blob_to_array
from sparkdl.models.caffe.formats.namesakes import (
    LayerIdentity,
    distinct_names,
    has_duplicate_names,
    parse_identities,
    serialize_identities,
)
from sparkdl.models.caffe.formats.spellings import decode_string
from sparkdl.storage.files import Storage
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.paths import display

TENSOR_VERSION = 1
#: Where layers share a name, HDF5 and safetensors say in this entry which layer is which.
IDENTITIES = "sparkdl_layers"
#: Protobuf's limit on a message, less room for all that is not a blob's values.
MAX_BINARY_BYTES = 2**31 - 2**25

#: A layer's blobs, by position or, for a torch module, by name. HDF5 leaves out shared ones, so
#: there can be gaps.
Blobs = dict[int | str, Array]


@dataclass(frozen=True)
class Weights:
    """The contents of a model file."""

    #: What messages call the file.
    name: str
    #: The layers that have any blobs. Later layers of one name are NAME#2, NAME#3 and so on.
    layers: dict[str, Blobs]
    #: The true name and the tops of each of `layers`, if the file gives them.
    identities: Mapping[str, LayerIdentity] = field(default_factory=dict)
    #: What is wrong with each damaged layer. As in Caffe, only a net that has that layer fails.
    damage: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedLayer:
    """One layer as it is written to a model file."""

    proto: pb.LayerParameter
    blobs: Sequence[Array]
    diffs: Sequence[Array] | None = None
    #: The `state_dict` keys of a torch module.
    names: Sequence[str] | None = None


def read_model(storage: Storage, path: str) -> Weights:
    found = storage.find(path, "model")
    return parse_model(storage.read(found), display(found))


def parse_model(data: bytes, name: str) -> Weights:
    from sparkdl.models.caffe.formats.weight_files import is_safetensors, parse_safetensors

    refuse_impostor(data, name)
    if is_safetensors(data):
        return parse_safetensors(data, name)
    return _parse_hdf5(data, name) if hdf5.is_hdf5(data) else _parse_binary(data, name)


def serialize_model(net_name: str, layers: Sequence[SavedLayer], as_hdf5: bool) -> bytes:
    if as_hdf5:
        return hdf5.build_file(lambda file: _fill_hdf5(file, layers))
    net = pb.NetParameter(name=net_name)
    names_with_weights = {layer.proto.name for layer in layers if layer.blobs}
    for layer in layers:
        if not layer.blobs and layer.proto.name in names_with_weights:
            # Caffe would take this for the layer that has the weights, and refuse the model.
            continue
        saved = net.layer.add()
        saved.CopyFrom(layer.proto)
        del saved.blobs[:]
        for index, blob in enumerate(layer.blobs):
            diff = layer.diffs[index] if layer.diffs else None
            array_to_blob(saved.blobs.add(), blob, diff)
            if layer.names:
                _set_tensor_info(saved.blobs[index].sparkdl, layer.names[index], blob)
    return net.SerializePartialToString()


def _set_tensor_info(info: pb.TensorInfo, name: str, array: Array) -> None:
    """Adds what Caffe's blob cannot hold: the tensor's name, and values that are not float32."""
    info.version = TENSOR_VERSION
    info.name = name
    if array.dtype != np.float32:
        info.dtype = array.dtype.name
        info.values = array.astype(array.dtype.newbyteorder("<")).tobytes()


def _read_blob(index: int, blob: pb.BlobProto, array: Array) -> tuple[int | str, Array]:
    """Returns the blob's key and values. A torch module's tensor has its own name and type."""
    info = blob.sparkdl
    if not blob.HasField("sparkdl"):
        return index, array
    _check_version(info.version)
    if info.dtype != "float32":
        try:
            dtype = np.dtype(info.dtype).newbyteorder("<")
            array = np.frombuffer(info.values, dtype).reshape(array.shape).copy()
        except (TypeError, ValueError):
            raise SparkdlError(f'its tensor "{info.name}" is damaged. Copy it again.') from None
    return info.name, array


def _check_version(version: int) -> None:
    if version > TENSOR_VERSION:
        raise SparkdlError(
            f"its tensors have format version {version}, and this sparkdl reads up to "
            f"{TENSOR_VERSION}. Upgrade sparkdl."
        )


def _parse_binary(data: bytes, name: str) -> Weights:
    try:
        net = pb.StoredNet.FromString(data)
    except DecodeError:
        net = pb.StoredNet()
    stored = [(_identity(layer.name, layer.top), layer.blobs) for layer in net.layer]
    for old in net.layers:
        identity = _identity(old.name or old.layer.name, old.top)
        stored.append((identity, old.blobs or old.layer.blobs))
    if not stored or _is_state(data):
        raise SparkdlError(f"{name} {_diagnose(data)}")
    stored = [(identity, blobs) for identity, blobs in stored if blobs]
    keys = distinct_names([identity.name for identity, _ in stored])
    layers: dict[str, Blobs] = {}
    identities = {}
    damage = {}
    for key, (identity, blobs) in zip(keys, stored, strict=True):
        place = f'{name}, layer "{identity.name}"'
        identities[key] = identity
        try:
            arrays = [blob_to_array(blob) for blob in blobs]
        except SparkdlError as error:
            layers[key] = {}
            damage[key] = f"{place}: {error}"
            continue
        with located(place):
            layers[key] = dict(map(_read_blob, range(len(blobs)), blobs, arrays))
    return Weights(name, layers, identities, damage)


def _identity(name: str | bytes, tops: Sequence[str | bytes]) -> LayerIdentity:
    return LayerIdentity(_as_text(name), tuple(map(_as_text, tops)))


def _as_text(name: str | bytes) -> str:
    """Protobuf gives a name that is not UTF-8 as bytes."""
    return decode_string(name) if isinstance(name, bytes) else name


def _is_state(data: bytes) -> bool:
    # A state begins with `iter`, a number. A model's first field is always text or a message.
    return data[0] == pb.SolverState.ITER_FIELD_NUMBER << 3


_IS_A_STATE = (
    "is a solver state, not a model. Resume from it with -snapshot, or give the .caffemodel "
    "that was saved with it."
)


def _diagnose(data: bytes) -> str:
    """Says what a file that is not a model seems to be, as the rest of a sentence."""
    with suppress(DecodeError):
        if pb.BlobProto.FromString(data).data:
            return "is a single blob, such as a mean image, not a model. Give the .caffemodel."
    if _is_state(data):
        return _IS_A_STATE
    if not any(byte < 9 for byte in data[:4096]):
        return "is a text file, not a model. Give the .caffemodel."
    return "is not a whole model: it is truncated or damaged. Copy or download it again."


def _parse_hdf5(data: bytes, name: str) -> Weights:
    layers: dict[str, Blobs] = {}
    with hdf5.open_bytes(data, name) as file:
        if not hasattr(file.get("data"), "keys"):
            if "history" in file:
                raise SparkdlError(f"{name} {_IS_A_STATE}")
            raise SparkdlError(f'{name} is HDF5, but not a Caffe model: it has no "data" group.')
        for path, dataset in _datasets(file["data"], "", set()):
            # A "/" in a layer's name nests its group.
            layer, _, index = path.rpartition("/")
            if "sparkdl_name" in dataset.attrs:
                with located(name):
                    _check_version(int(dataset.attrs["sparkdl_version"]))
                key = str(dataset.attrs["sparkdl_name"])
                layers.setdefault(layer, {})[key] = hdf5.read_array(dataset, name, dataset.dtype)
            elif index.isdecimal():
                layers.setdefault(layer, {})[int(index)] = hdf5.read_array(dataset, name)
        identities = parse_identities(file[IDENTITIES][()]) if IDENTITIES in file else {}
    # HDF5 lists its groups by name, and layers of one name are matched in the net's order.
    in_order = {key: layers[key] for key in identities if key in layers}
    return Weights(name, in_order | layers, identities)


def _datasets(group: Any, prefix: str, searched: set[Any]) -> Iterator[tuple[str, Any]]:
    """Yields each dataset below `group` with its path. Several layers may link to one group."""
    import h5py

    is_new = group.id not in searched
    searched.add(group.id)
    for name in group:
        if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
            continue
        item = group.get(name)
        if isinstance(item, h5py.Dataset):
            yield prefix + name, item
        # Links can form a circle, so each group is searched for further groups only once.
        elif isinstance(item, h5py.Group) and is_new:
            yield from _datasets(item, f"{prefix}{name}/", searched)


def _fill_hdf5(file: Any, layers: Sequence[SavedLayer]) -> None:
    file.create_group("data")
    layers = [layer for layer in layers if layer.blobs]
    keys = distinct_names([layer.proto.name for layer in layers])
    for key, layer in zip(keys, layers, strict=True):
        for index, array in enumerate(layer.blobs):
            file[f"data/{key}/{index}"] = array
        for index, array in enumerate(layer.diffs or ()):
            file[f"diff/{key}/{index}"] = array
        for index, tensor_name in enumerate(layer.names or ()):
            attributes = file[f"data/{key}/{index}"].attrs
            attributes.update(sparkdl_version=TENSOR_VERSION, sparkdl_name=tensor_name)
    identities = {
        key: _identity(layer.proto.name, layer.proto.top)
        for key, layer in zip(keys, layers, strict=True)
    }
    if has_duplicate_names(identities):
        file[IDENTITIES] = serialize_identities(identities)
