"""Allows or forbids TF32 on a GPU, whatever the caller has told torch.

torch has older switches for it, and newer ones named `fp32_precision`. Reading an older one raises
an error while the two kinds disagree, and torch's compiler still reads them. So both are set.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@contextmanager
def tf32_allowed(is_allowed: bool) -> Iterator[None]:
    """It holds for matrix products, convolutions and recurrent layers."""
    backends: Any = torch.backends
    # The first is the switch for all of CUDA, from which the others may inherit.
    gpu_operations = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    # The older switch for matrix products sets the CPU's too.
    operations = [*gpu_operations, backends.mkldnn.matmul]
    precisions = [operation.fp32_precision for operation in operations]
    matmul_precision = _read_older(torch.get_float32_matmul_precision, default="highest")
    cudnn_allows = _read_older(lambda: backends.cudnn.allow_tf32, default=True)

    torch.set_float32_matmul_precision("high" if is_allowed else "highest")
    backends.cudnn.allow_tf32 = is_allowed
    for operation in gpu_operations:
        operation.fp32_precision = "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_allows
        for operation, precision in zip(operations, precisions, strict=True):
            # A switch reads the same whether it is set or inherits. So it inherits if it can.
            operation.fp32_precision = "none"
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


def _read_older(read: Callable[[], T], default: T) -> T:
    """A caller who uses the newer switches has left the older one at its default."""
    try:
        return read()
    except RuntimeError:
        return default
