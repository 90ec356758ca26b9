"""What one trainer is expected to take on its host."""

from dataclasses import dataclass

#: Python and torch with no model, and Spark's worker beside them. CUDA's libraries come on top.
_BASE_MB = 450
_CUDA_MB = 2000


@dataclass(frozen=True)
class Footprint:
    #: Its memory outside the JVM.
    megabytes: float
    #: The cores that it could keep busy.
    cores: int
    #: The size of the model's weights.
    model_bytes: int

    @staticmethod
    def of(host_bytes: float, model_bytes: int, on_gpu: bool, loading_cores: int) -> "Footprint":
        """`loading_cores` is how many it takes to keep a GPU supplied with batches."""
        megabytes = _BASE_MB + host_bytes / 2**20
        if on_gpu:
            return Footprint(megabytes + _CUDA_MB, 1 + loading_cores, model_bytes)
        return Footprint(megabytes, 1, model_bytes)
