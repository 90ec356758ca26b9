"""How the driver builds a fit's model: within its memory, and on the disk if it is sharded."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn

from sparkdl.config.training import TrainingOptions
from sparkdl.engine.building.new_parameters import observing_parameters
from sparkdl.engine.building.on_disk import tensors_on_disk
from sparkdl.engine.building.on_meta import parameters_on_meta, refuse_meta_weights
from sparkdl.engine.capacity import Need, WeightSizes, check_this_host, own_memory
from sparkdl.engine.seeds import HostGenerators
from sparkdl.errors import SettingError, SparkdlError, format_bytes
from sparkdl.storage.large_files import scratch_folder_name

T = TypeVar("T")

#: A build that passes this size is begun again, after the model has been measured.
_MEASURED_BYTES = 2 << 30


@dataclass
class _Limits:
    options: TrainingOptions
    #: The trainers that run on this host's CPUs, if all of them are known to.
    local_trainers: int
    #: Every weight that requires a gradient when it is built will be trained.
    trains_all: bool
    is_on_disk: bool
    #: A build is being watched, and one has been found to fit.
    is_building: bool = False
    has_passed: bool = False


_limits: ContextVar[_Limits | None] = ContextVar("limits", default=None)


class _IsLarge(BaseException):
    """It ends a build, even one that catches exceptions."""


@contextmanager
def room_for_fit(
    options: TrainingOptions, local_trainers: int, has_lora: bool = False
) -> Iterator[None]:
    """Wraps all that the driver does for a fit. `local_trainers` is 0 on a cluster."""
    limits = _Limits(
        options=options,
        local_trainers=0 if torch.cuda.device_count() else local_trainers,
        trains_all=not (has_lora or options.frozenLayers),
        is_on_disk=options.sharding == "full" and local_trainers != 1,
    )
    token = _limits.set(limits)
    try:
        with tensors_on_disk() if limits.is_on_disk else nullcontext():
            yield
    finally:
        _limits.reset(token)


def build_if_it_fits(
    build: Callable[[], T],
    module_of: Callable[[T], object] = lambda built: built,
    has_own_optimizer: bool = False,
) -> T:
    """Inside `room_for_fit`, a large model is first measured on the meta device.

    So `build` may be called several times. `module_of` finds the module in its result.
    """
    limits = _limits.get()
    if limits is None or limits.has_passed or limits.is_building:
        return build()
    generators = HostGenerators()
    optimizer = None if has_own_optimizer else limits.options.optimizer
    limits.is_building = True
    try:
        with _stopped_at(min(_MEASURED_BYTES, own_memory() // 8)):
            return build()
    except _IsLarge:
        pass
    except SparkdlError as error:
        # One huge tensor fails before it can be counted.
        if isinstance(error.__cause__, RuntimeError | MemoryError):
            _check(limits, lambda: module_of(build()), optimizer)
        raise
    finally:
        limits.is_building = False
    limits.has_passed = True
    _check(limits, lambda: module_of(build()), optimizer)
    generators.restore()
    built = build()
    refuse_meta_weights(module_of(built))
    return built


def _stopped_at(most_bytes: int) -> AbstractContextManager[None]:
    seen: set[int] = set()
    total = 0

    def count(parameter: nn.Parameter) -> None:
        nonlocal total
        if id(parameter) not in seen:
            seen.add(id(parameter))
            total += parameter.numel() * parameter.element_size()
        if total > most_bytes:
            raise _IsLarge

    return observing_parameters(count)


def _check(limits: _Limits, build: Callable[[], object], optimizer: str | None) -> None:
    sizes = _measure(build)
    if sizes is None:
        return
    options = limits.options
    if limits.local_trainers:
        known = sizes if limits.trains_all else replace(sizes, trained=0, sparse=0)
        check_this_host(Need.of(known, options, optimizer), limits.local_trainers)
    if limits.is_on_disk:
        _check_disk(sizes.total)
    elif sizes.total > own_memory():
        raise SettingError(
            f"the model's weights are {format_bytes(sizes.total)}, but the driver has only "
            f'{format_bytes(own_memory())} of memory to build it in. Set sharding="full", with '
            "several trainers."
        )


def _measure(build: Callable[[], object]) -> WeightSizes | None:
    """torch's own way allocates nothing at all, but transformers refuses to load under it."""
    for on_meta in (torch.device("meta"), parameters_on_meta()):
        try:
            with on_meta:
                module = build()
        except Exception:
            continue
        if isinstance(module, nn.Module):
            return WeightSizes.of(module, fixed=())
    return None


def _check_disk(size: int) -> None:
    folder = scratch_folder_name()
    free = shutil.disk_usage(folder).free
    if free < 2 * size:
        raise SettingError(
            f"the model's weights are {format_bytes(size)}, and the driver keeps at least two "
            f"copies of them in {folder}, which has {format_bytes(free)} free. Name a larger disk "
            "in TMPDIR."
        )
