"""A hash of code and values that is the same in every process. It names a fit's checkpoints.

A pickle will not do: it holds file names, line numbers, the ids of hooks and the order of sets,
and it leaves out the code of whatever can be imported.
"""

import copyreg
import enum
import hashlib
import io
import logging
import pickle
import random
import sys
import threading
import types
import uuid
import weakref
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparkdl.engine.references import is_library, references
from sparkdl.logs import warn_once

#: The most bytes of a tensor or an array that are copied at a time.
_CHUNK_BYTES = 16 << 20

#: The state of these cannot change what is learned, so their type stands for them.
_INERT_TYPES = (
    logging.Logger,
    logging.Handler,
    type(threading.Lock()),
    type(threading.RLock()),
    RemovableHandle,
)
#: The trainers seed these. Functions such as `random.random` are their methods.
_GLOBAL_GENERATORS = (
    random.random.__self__,  # type: ignore[attr-defined]
    np.random.get_state.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)
#: Attributes that say where code stands or describe it, and caches that Python fills on use.
_IGNORED_ATTRIBUTES = frozenset(
    {
        *("__module__", "__doc__", "__firstlineno__", "__dict__", "__weakref__"),
        *("__annotations__", "__annotate_func__", "__annotations_cache__"),
        *("__slotnames__", "_abc_impl", "_compiled_call_impl"),
    }
)
#: A module's tables of hooks. Their keys come from a counter that runs through the process.
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "_hooks" in name)
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
_END = object()


def fingerprint(*values: object) -> str:
    """A hex digest, which differs if anything differs that could change a fit of these values.

    The user's own functions and classes count by their code and by all that it uses, and a
    library's by name. A value that cannot be read makes the digest differ from every other.
    """
    return _Hasher({}, sorts_sets=True).digest(values).hex()


class _Hasher:
    def __init__(self, seen: MutableMapping[int, tuple[int, object]], sorts_sets: bool) -> None:
        #: For the id of each object, its number. Holding the object keeps its id from being reused.
        self._seen = seen
        self._count = len(seen)
        self._sorts_sets = sorts_sets

    def digest(self, root: object) -> bytes:
        """It keeps a stack of its own, since objects may nest deeper than Python can recurse."""
        hashed = hashlib.sha256()
        stack: list[Iterator[object]] = [iter([root])]
        while stack:
            value = next(stack[-1], _END)
            if value is _END:
                stack.pop()
                hashed.update(b")")
            elif (data := _scalar_bytes(value)) is not None:
                hashed.update(f"{type(value).__name__} {len(data)}:".encode())
                hashed.update(data)
            else:
                stack.append(self._parts_or_unique(value))
                hashed.update(b"(")
        return hashed.digest()

    def _parts_or_unique(self, value: object) -> Iterator[object]:
        try:
            yield from self._parts(value)
        except Exception:
            warn_once(
                f"The fit uses a {type(value).__name__}, which cannot be compared with an earlier "
                "fit's. So it starts afresh, and no later fit can go on from its checkpoints."
            )
            yield uuid.uuid4().hex

    def _parts(self, value: Any) -> Iterable[object]:
        """What stands for a value: a word for its kind, and the values that it is made of."""
        # Whether equal constants are one object is up to the interpreter, so it must not count.
        if type(value) is tuple:
            return chain(["tuple"], value)
        if type(value) is frozenset:
            return ["frozenset", *self._sorted(value)]
        if isinstance(value, types.CodeType):
            return ["code", *(getattr(value, field, None) for field in _CODE_FIELDS)]
        if isinstance(value, np.dtype | torch.dtype | torch.device):
            return ["constant", repr(value)]
        if name := _library_name(value):
            return ["library", name]
        if id(value) in self._seen:
            return ["seen", self._seen[id(value)][0]]
        self._seen[id(value)] = (self._count, value)
        self._count += 1
        if type(value) is list:
            return chain(["list"], value)
        if type(value) in (dict, types.MappingProxyType):
            # The order counts, since code that loops over a dict depends on it.
            return chain(["dict"], chain.from_iterable(value.items()))
        if isinstance(value, set | frozenset):
            return ["set", type(value), _attributes(value), *self._sorted(value)]
        return _code_parts(value) or _object_parts(value)

    def _sorted(self, members: Iterable[object]) -> list[Any]:
        """A set's members, in the order of their own digests.

        Those digests leave out further sets, or a graph of sets would take exponential time.
        """
        if not self._sorts_sets:
            return sorted(each for each in members if isinstance(each, str))

        def own_digest(member: object) -> bytes:
            if (data := _scalar_bytes(member)) is not None:
                return type(member).__name__.encode() + bytes(data)
            return _Hasher(ChainMap({}, self._seen), sorts_sets=False).digest(member)

        return sorted(members, key=own_digest)


def _scalar_bytes(value: Any) -> bytes | memoryview | None:
    """None for a value that has parts."""
    kind = type(value)
    if kind is str:
        return str.encode(value, errors="surrogatepass")
    if kind is int:
        return hex(value).encode()
    if kind in (float, complex, bool, types.NoneType, types.EllipsisType):
        return repr(value).encode()
    if kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
        view = memoryview(value)
        return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    return None


def _library_name(value: Any) -> str | None:
    """The name under which a library offers a module, a class or a function."""
    if isinstance(value, types.ModuleType):
        return value.__name__ if is_library(value) else None
    if not callable(value) or isinstance(value, nn.Module):
        return None
    # An object's own __getattr__ may raise anything.
    with suppress(Exception):
        module = sys.modules.get(value.__module__)
        if is_library(module):
            for name in (value.__qualname__, value.__name__):
                found: object = module
                for part in name.split("."):
                    found = getattr(found, part, None)
                if found is value:
                    return f"{value.__module__}.{name}"
    return None


def _code_parts(value: Any) -> list[object] | None:
    """The parts of a function, a class or a Python module. None for other values."""
    if isinstance(value, types.FunctionType):
        return [
            "function",
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            value.__closure__,
            _attributes(value),
            _by_name(references(value)),
        ]
    if isinstance(value, type):
        if value.__module__ == "builtins" and "__module__" not in vars(value):
            return ["built-in class", value.__qualname__]
        return ["class", value.__name__, type(value), value.__bases__, _attributes(value)]
    if isinstance(value, types.ModuleType):
        members = {name: each for name, each in vars(value).items() if not name.startswith("__")}
        return ["module", _by_name(members)]
    if isinstance(value, types.CellType):
        with suppress(ValueError):
            return ["cell", value.cell_contents]
        return ["empty cell"]
    if isinstance(value, types.MethodType):
        return ["method", value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return ["decorated", type(value), value.__func__]
    if isinstance(value, property):
        return ["property", type(value), value.fget, value.fset, value.fdel]
    if isinstance(value, types.GetSetDescriptorType | types.ClassMethodDescriptorType):
        return ["descriptor", value.__qualname__]
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ["operator", str(value)]
    return None


def _object_parts(value: Any) -> Iterable[object]:
    if isinstance(value, _INERT_TYPES) or any(value is each for each in _GLOBAL_GENERATORS):
        return ["inert", type(value)]
    if _is_output_stream(value):
        return ["output"]
    # One of sparkdl's own classes may say which of its parts can change a fit.
    if hasattr(type(value), "_fingerprint_parts"):
        return ["chosen parts", type(value), value._fingerprint_parts()]
    if isinstance(value, Tensor):
        return _tensor_parts(value)
    if isinstance(value, np.ndarray):
        described = ["array", type(value), value.dtype, value.shape, _attributes(value)]
        plain = np.asarray(value)
        return chain(described, plain.flat if plain.dtype.hasobject else _chunks(plain))
    if isinstance(value, nn.Module):
        return _module_parts(value)
    if isinstance(value, enum.Enum):
        return ["enum", type(value), value.name, value.value]
    if isinstance(value, weakref.ref):
        return ["weak reference", value()]
    return _pickled_parts(value)


def _is_output_stream(value: object) -> bool:
    if value is sys.stdout or value is sys.stderr:
        return True
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


def _pickled_parts(value: Any) -> list[object]:
    """What pickle would save of an object."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        # The attributes of a function under `functools.cache` hold the function.
        return ["named", type(value), reduced, _attributes(value)]
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and type(parts[2]) is dict and all(type(key) is str for key in parts[2]):
        parts[2] = _by_name(parts[2])
    return ["object", type(value), *parts]


def _module_parts(module: nn.Module) -> list[object]:
    if type(module).__module__ == "torch._dynamo.eval_frame" and "_orig_mod" in module._modules:
        return ["compiled module", module._modules["_orig_mod"]]
    state = dict(vars(module))
    hook_ids = sorted({key for table in _HOOK_TABLES for key in state.get(table, ())})
    for table in _HOOK_TABLES:
        hooks = state.get(table, {})
        state[table] = tuple((hook_ids.index(key), hook) for key, hook in hooks.items())
    return ["torch module", type(module), _by_name(state)]


def _tensor_parts(tensor: Tensor) -> Iterator[object]:
    yield from ("tensor", type(tensor), tensor.dtype, tensor.requires_grad, _attributes(tensor))
    if nn.parameter.is_lazy(tensor):
        return
    yield tuple((tensor._backward_hooks or {}).values())
    yield tuple((tensor._post_accumulate_grad_hooks or {}).values())
    yield from (tuple(tensor.shape), str(tensor.layout))
    if tensor.is_meta:
        return
    values = tensor.detach()
    if values.layout != torch.strided:
        sparse = values.to_sparse_coo().coalesce()
        yield from _chunks(sparse.indices())
        yield from _chunks(sparse.values())
    else:
        yield from _chunks(values.dequantize() if values.is_quantized else values)


def _chunks(values: Any) -> Iterator[memoryview]:
    """The bytes of a tensor or an array. Only what is strided or on a GPU is copied."""
    if values.nbytes > _CHUNK_BYTES and values.ndim:
        rows = _CHUNK_BYTES // (values.nbytes // len(values))
        for start in range(0, len(values), max(rows, 1)):
            yield from _chunks(values[start : start + rows] if rows else values[start])
    elif not values.nbytes:
        return
    elif isinstance(values, Tensor):
        dense = values.cpu().resolve_conj().resolve_neg().contiguous()
        # A contiguous tensor of one value may still have any stride, which `view` refuses.
        flat = dense.as_strided([dense.numel()], [1])
        yield flat.view(torch.uint8).numpy().data
    else:
        yield np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _attributes(value: object) -> tuple[object, ...]:
    return _by_name(getattr(value, "__dict__", {}))


def _by_name(attributes: Mapping[str, object]) -> tuple[object, ...]:
    names = sorted(attributes.keys() - _IGNORED_ATTRIBUTES)
    return tuple(part for name in names for part in (name, attributes[name]))
