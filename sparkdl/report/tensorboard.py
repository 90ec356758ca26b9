"""TensorBoard's event files."""

import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sparkdl.extras import require_extra
from sparkdl.report.events import Progress, Validation
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import local_path

_UPLOAD_INTERVAL_S = 30


class Board:
    """On another file system, the file is written locally and uploaded from time to time."""

    def __init__(self, folder: str, storage: Storage) -> None:
        require_extra("tensorboard", "tensorboard", "logDir")
        storage.check_writable(f"{folder}/events")
        self._folder = folder
        self._storage = storage
        self._uploaded = time.monotonic()
        self._writer: Any = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def add(self, event: Progress | Validation) -> None:
        if isinstance(event, Validation):
            prefix = f"validation{event.net or ''}"
            scalars = {
                f"{prefix}/{name}": values[0]
                for name, values in event.scores.items()
                if len(values) == 1
            }
        elif event.milestone:
            scalars = {
                "train/loss": event.loss,
                "train/rate": event.rate,
                "train/imagesPerSecond": event.images_per_s,
                **{f"train/{name}": value for name, value in event.logged.items()},
            }
        else:
            return
        self.add_scalars([(event.iteration, scalars)])

    def add_scalars(self, steps: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        """Each step comes with its values, by their tags."""
        if self._writer is None:
            self._scratch = None if local_path(self._folder) else tempfile.TemporaryDirectory()
            place = self._scratch.name if self._scratch else local_path(self._folder)
            summary = require_extra("tensorboard.summary", "tensorboard", "logDir")
            self._writer = summary.Writer(place)
        for step, scalars in steps:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, step)
        self._writer.flush()
        if time.monotonic() - self._uploaded > _UPLOAD_INTERVAL_S:
            self._upload()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._upload()
        if self._scratch:
            self._scratch.cleanup()
        self._writer = self._scratch = None

    def _upload(self) -> None:
        self._uploaded = time.monotonic()
        for path in Path(self._scratch.name).iterdir() if self._scratch else ():
            self._storage.publish(f"{self._folder}/{path.name}", path.read_bytes())
