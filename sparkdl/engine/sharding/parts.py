"""A sharded tensor is a DTensor. Each trainer has a run of its rows, which may be empty."""

import math
from typing import Any

from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """It does without the class, which is slow to import."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    """This trainer's rows of a sharded tensor, or the whole of any other. It is no copy."""
    detached = tensor.detach()
    part: Tensor = detached.to_local() if is_sharded(tensor) else detached
    return part


def own_offset(tensor: Any) -> int:
    """The number of values that come before this trainer's part."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    rows_of_each = math.ceil(len(tensor) / mesh.size())
    first_row = min(len(tensor), rows_of_each * int(mesh.get_local_rank()))
    return first_row * int(math.prod(tensor.shape[1:]))
