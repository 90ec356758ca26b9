"""A fit's newest checkpoint, in its own folder of checkpointDir."""

import hashlib
import json

from sparkdl.errors import SparkdlError
from sparkdl.launch.protocol import Saved
from sparkdl.logs import log
from sparkdl.report.history import History
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

CHECKPOINT_VERSION = 1
_MANIFEST = "checkpoint.json"
_WEIGHTS = "weights.safetensors"
_STATE = "state.pkl"
_PREFIX = "iteration-"


class TaskCheckpointStore:
    """The manifest is written last, and names the one checkpoint that is whole."""

    def __init__(self, storage: Storage, folder: str | None) -> None:
        """With no folder, nothing is written."""
        self._storage = storage
        self._folder = folder
        #: The run so far, which each manifest records, and the checkpoint that it goes on from.
        self.history = History()
        self.resumed: Saved | None = None
        #: The model that the run has ended with.
        self.final: Saved | None = None
        self._newest_iteration: int | None = None
        if folder:
            storage.check_writable(f"{folder}/{_MANIFEST}")
            self._read_newest()

    def publish(self, saved: Saved) -> None:
        if saved.state is None:
            self.final = saved
        elif self._folder and saved.iteration != self._newest_iteration:
            self._write(self._folder, saved, saved.state)

    def how_to_go_on(self) -> str:
        if self._folder:
            return "Fit again to go on."
        return "With a checkpointDir, it could go on later."

    def _write(self, folder: str, saved: Saved, state: bytes) -> None:
        subfolder = f"{_PREFIX}{saved.iteration}"
        files = {_WEIGHTS: saved.model, _STATE: state}
        for name, data in files.items():
            self._storage.publish(f"{folder}/{subfolder}/{name}", data)
        # The rows are copied at once, since another thread goes on adding to them.
        rows = [dict(row) for row in list(self.history) if row["iteration"] <= saved.iteration]
        manifest = {
            "version": CHECKPOINT_VERSION,
            "iteration": saved.iteration,
            "sha256": {name: _checksum(data) for name, data in files.items()},
            "history": rows,
        }
        self._storage.publish(f"{folder}/{_MANIFEST}", json.dumps(manifest).encode())
        self._newest_iteration = saved.iteration
        for name in self._storage.names(folder):
            if name.startswith(_PREFIX) and name != subfolder:
                self._storage.delete(f"{folder}/{name}")

    def _read_newest(self) -> None:
        path = f"{self._folder}/{_MANIFEST}"
        if not self._storage.exists(path):
            return
        try:
            manifest = json.loads(self._storage.read(path))
            if manifest["version"] > CHECKPOINT_VERSION:
                raise SparkdlError(
                    f"{display(path)} has format version {manifest['version']}, and this sparkdl "
                    f"reads up to {CHECKPOINT_VERSION}. Upgrade sparkdl, or delete its folder."
                )
            iteration = manifest["iteration"]
            weights = self._read_file(iteration, _WEIGHTS, manifest["sha256"][_WEIGHTS])
            state = self._read_file(iteration, _STATE, manifest["sha256"][_STATE])
            history = History.from_json({"rows": manifest["history"], "trainers": []})
        except (ValueError, KeyError, TypeError) as error:
            log.warning("the checkpoint %s is damaged (%s), so the fit starts afresh.", path, error)
            return
        self.history = history
        self.resumed = Saved(iteration, "safetensors", weights, state)
        self._newest_iteration = iteration

    def _read_file(self, iteration: int, name: str, checksum: str) -> bytes:
        path = f"{self._folder}/{_PREFIX}{iteration}/{name}"
        if not self._storage.exists(path):
            raise ValueError(f"{name} is missing")
        data = self._storage.read(path)
        if _checksum(data) != checksum:
            raise ValueError(f"{name} has changed")
        return data


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
