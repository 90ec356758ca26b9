"""The type in which a layer computes under autocast.

torch decides that for each operation, by lists that differ between devices and know nothing of
class numbers. Here each layer decides, so that a net rounds in the same places on every device.
"""

from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto

import torch
from torch import Tensor


class Precision(Enum):
    #: Autocast stays on. This is for matrix products, convolutions and users' code.
    AUTOCAST = auto()
    #: Autocast is off, and the layer keeps the type of its bottoms, so labels pass unrounded.
    BOTTOMS = auto()
    #: Autocast is off, and the bottoms become float32. This is for indices, sums and exponents:
    #: bfloat16 holds whole numbers only up to 256.
    FLOAT32 = auto()


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def at_least_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x
