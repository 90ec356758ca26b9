"""What one trainer is expected to take on its host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    #: Its memory outside the JVM.
    megabytes: float
    #: The cores that it could keep busy.
    cores: int
    #: The size of the model's weights.
    model_bytes: int
