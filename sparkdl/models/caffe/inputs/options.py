"""The settings of a job that change how its data layers read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sparkdl.data.labels import Classes
from sparkdl.storage.files import Storage


@dataclass(frozen=True)
class ReadOptions:
    """What a job adds to what its data layers say."""

    storage: Storage
    #: The prototxt, beside which relative paths are looked for.
    named_in: str | None = None
    training: bool = False
    resize: bool = False
    skips_bad_records: bool = False
    #: Files that travel with the net, by name.
    attached: Mapping[str, bytes] = field(default_factory=dict)
    #: The model's classes. They take the place of those that a source has.
    classes: Classes = ()
    #: Whether trainers stream the source, and the limit of each one's cache.
    streams: bool = False
    cache_bytes: int = 0
