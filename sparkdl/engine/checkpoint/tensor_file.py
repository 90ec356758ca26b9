"""A safetensors file that is written and read in pieces, which the library itself cannot do.

A trainer's rows of a sharded tensor are one run of bytes in it. So all trainers write their parts
of the same file, and any number of trainers can read theirs.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkdl.engine.building.pages import (
    LEAST_MAPPED_BYTES,
    copied_bytes,
    mapped_tensor,
    release_pages,
)
from sparkdl.engine.sharding.parts import is_sharded, own_offset, own_part
from sparkdl.errors import SparkdlError
from sparkdl.storage.large_files import PIECE_BYTES, Contents, LargeFile, mapped

_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "U16": torch.uint16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "U64": torch.uint64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
#: torch aligns its own tensors so, and some kernels sum in another order if a tensor is not.
ALIGNMENT = 64
#: The file begins with the length of its header.
_LENGTH_BYTES = 8


def fits_tensor_file(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in _TYPE_NAMES
    )


@dataclass(frozen=True)
class TensorLayout:
    header: bytes
    #: Where each tensor begins in the file.
    starts: Mapping[str, int]
    size: int

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "TensorLayout":
        sizes = {name: each.numel() * each.element_size() for name, each in tensors.items()}
        # The format allows no gaps, so the tensors that keep the alignment come first.
        names = sorted(tensors, key=lambda name: -math.gcd(sizes[name], ALIGNMENT))
        entries: dict[str, Any] = {}
        end = 0
        for name in names:
            entries[name] = {
                "dtype": _TYPE_NAMES[tensors[name].dtype],
                "shape": list(tensors[name].shape),
                "data_offsets": [end, end + sizes[name]],
            }
            end += sizes[name]
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % ALIGNMENT)
        header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        starts = {name: len(header) + entries[name]["data_offsets"][0] for name in names}
        return TensorLayout(header, starts, len(header) + end)

    def pieces(self, tensors: Mapping[str, Tensor], rank: int = 0) -> Iterator[tuple[int, bytes]]:
        """A rank's bytes, with their offsets. Rank 0 has all that is not sharded."""
        if rank == 0:
            yield 0, self.header
        for name, start in self.starts.items():
            tensor = tensors.get(name)
            if tensor is None or not (rank == 0 or is_sharded(tensor)):
                continue
            first = start + own_offset(tensor) * tensor.element_size()
            values = _as_bytes(own_part(tensor).resolve_neg().contiguous())
            for offset in range(0, len(values), PIECE_BYTES):
                yield first + offset, copied_bytes(values[offset : offset + PIECE_BYTES])
            release_pages(tensor)


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    size: int


class TensorFile:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        try:
            self.entries = _read_header(contents)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise SparkdlError(
                "the weights are damaged (they are not a whole safetensors file)."
            ) from None

    def tensor(self, name: str) -> Tensor:
        """A large tensor of a large file is mapped, and any other is read."""
        entry = self.entries[name]
        if isinstance(self._contents, LargeFile) and entry.size >= LEAST_MAPPED_BYTES:
            count = math.prod(entry.shape)
            return mapped_tensor(self._map, entry.dtype, count, entry.start).view(entry.shape)
        return self.read(name)

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self._fill(tensor, entry.start)
        return tensor

    def read_like(self, name: str, model: Tensor | None) -> Tensor:
        """If `model` is sharded and has the same shape, it reads only this trainer's rows."""
        entry = self.entries[name]
        if model is None or not is_sharded(model) or entry.shape != model.shape:
            return self.read(name)
        tensor = torch.empty_like(model, dtype=entry.dtype, requires_grad=False)
        self._fill(own_part(tensor), entry.start + own_offset(model) * entry.dtype.itemsize)
        return tensor

    @cached_property
    def _map(self) -> Any:
        return mapped(self._contents)

    def _fill(self, tensor: Tensor, start: int) -> None:
        values = _as_bytes(tensor)
        for offset in range(0, len(values), PIECE_BYTES):
            target = values[offset : offset + PIECE_BYTES]
            data = self._contents[start + offset : start + offset + len(target)]
            target.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def _read_header(contents: Contents) -> dict[str, _Entry]:
    end = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES], "little")
    if end > len(contents):
        raise ValueError
    header = json.loads(contents[_LENGTH_BYTES:end])
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        first, last = fields["data_offsets"]
        entry = _Entry(_TYPES[fields["dtype"]], tuple(fields["shape"]), end + first, last - first)
        if (
            end + last > len(contents)
            or entry.size != math.prod(entry.shape) * entry.dtype.itemsize
        ):
            raise ValueError
        entries[name] = entry
    return entries


def _as_bytes(contiguous: Tensor) -> Tensor:
    # A contiguous tensor of one value may still have any stride, which `view` refuses.
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)
