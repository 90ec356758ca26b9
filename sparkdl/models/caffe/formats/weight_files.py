"""Reads and writes weights as safetensors.

A tensor's key is its layer's name, a dot, and the tensor's index or name.
"""

import json
import struct

import numpy as np

from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats.models import IDENTITIES, Blobs, Weights
from sparkdl.models.caffe.formats.namesakes import (
    has_duplicate_names,
    parse_identities,
    serialize_identities,
)

SAFETENSORS_VERSION = 1


def serialize_safetensors(model: Weights) -> bytes:
    from safetensors.numpy import save

    # Both parts of a key may hold dots, so the metadata says where each key divides.
    places = {
        f"{layer}.{key}": (layer, key) for layer, blobs in model.layers.items() for key in blobs
    }
    arrays = {
        name: np.require(model.layers[layer][key], requirements="C")
        for name, (layer, key) in places.items()
    }
    metadata = {"sparkdl_version": str(SAFETENSORS_VERSION), "sparkdl_places": json.dumps(places)}
    if has_duplicate_names(model.identities):
        metadata[IDENTITIES] = serialize_identities(model.identities)
    return save(arrays, metadata)


def is_safetensors(data: bytes) -> bool:
    """The file begins with its header's length in 8 little-endian bytes, and then with JSON."""
    return len(data) > 9 and data[4:9] == b"\0\0\0\0{"


def parse_safetensors(data: bytes, name: str) -> Weights:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    layers: dict[str, Blobs] = {}
    try:
        (header_size,) = struct.unpack_from("<Q", data)
        header = json.loads(data[8 : 8 + header_size])
        metadata = header.get("__metadata__") or {}
        if "sparkdl_places" not in metadata:
            raise SparkdlError(
                f"{name} was not written by sparkdl. Load it into its module in a Torch layer's "
                "factory."
            )
        if int(metadata["sparkdl_version"]) > SAFETENSORS_VERSION:
            raise SparkdlError(
                f"{name} has format version {metadata['sparkdl_version']}. Upgrade sparkdl."
            )
        arrays = load(data)
        for tensor, (layer, key) in json.loads(metadata["sparkdl_places"]).items():
            layers.setdefault(layer, {})[key] = np.array(arrays[tensor])
        identities = parse_identities(metadata.get(IDENTITIES, "[]"))
    except (SafetensorError, TypeError, ValueError, KeyError, struct.error):
        raise SparkdlError(f"{name} is truncated or damaged. Copy it again.") from None
    return Weights(name, layers, identities)
