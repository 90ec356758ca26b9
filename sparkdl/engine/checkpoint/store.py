"""A fit's two newest checkpoints, in its own folder of checkpointDir."""

import re

from sparkdl.engine.checkpoint.assembly import FinalModel
from sparkdl.engine.checkpoint.files import Checkpoint, from_version_2
from sparkdl.engine.checkpoint.folder import (
    MANIFEST,
    DamagedCheckpoint,
    Manifest,
    read_file,
    read_manifest,
)
from sparkdl.logs import log
from sparkdl.report.history import History
from sparkdl.storage.checksums import sha256
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display, drafted_name

_SUBFOLDER = re.compile(r"iteration-(\d+)")
#: The older one is there in case the newer one is found to be damaged.
_KEPT = 2


class TaskCheckpointStore:
    def __init__(self, storage: Storage, folder: str | None, trainers: int) -> None:
        """With no folder, nothing is written."""
        self._storage = storage
        self._folder = folder
        #: The trainers among which the rows are shared out. A checkpoint keeps those of its run.
        self.trainers = trainers
        #: The run so far, which each manifest records, and the checkpoint that it goes on from.
        self.history = History()
        self.resumed: Checkpoint | None = None
        #: The model that the run has ended with.
        self.final: FinalModel | None = None
        #: The iterations of the checkpoints that stay, with the newest first.
        self._kept: list[int] = []
        if folder:
            storage.check_writable(f"{folder}/{MANIFEST}")
            self._read_newest(folder)

    def publish(self, saved: Checkpoint | FinalModel) -> None:
        if isinstance(saved, FinalModel):
            self.final = saved
        if not self._folder:
            return
        if isinstance(saved, Checkpoint) and saved.iteration not in self._kept:
            self._write(saved)
        # A run that had only its last steps left writes nothing, but still clears up.
        self._prune(self._folder)

    def how_to_go_on(self) -> str:
        if not self._folder:
            return "With a checkpointDir, it could go on later."
        if not self._kept:
            return "There is no checkpoint yet."
        return f"Fit again to go on from {display(self._subfolder(self._kept[0]))}."

    def _subfolder(self, iteration: int) -> str:
        return f"{self._folder}/iteration-{iteration}"

    def _write(self, saved: Checkpoint) -> None:
        subfolder = self._subfolder(saved.iteration)
        # An earlier run may have left it unfinished or damaged.
        self._storage.delete(subfolder)
        for name, data in saved.files.items():
            self._storage.publish(f"{subfolder}/{name}", data)
        # The rows are copied at once, since another thread goes on adding to them.
        rows = [dict(row) for row in list(self.history) if row["iteration"] <= saved.iteration]
        checksums = {name: sha256(data) for name, data in saved.files.items()}
        manifest = Manifest(saved.iteration, checksums, rows, self.trainers)
        self._storage.publish(f"{subfolder}/{MANIFEST}", manifest.serialize())
        self._kept = [saved.iteration, *self._kept][:_KEPT]

    def _prune(self, folder: str) -> None:
        for name in self._storage.names(folder):
            subfolder = _SUBFOLDER.fullmatch(name)
            is_old = subfolder is not None and int(subfolder[1]) not in self._kept
            if is_old or drafted_name(name):
                self._storage.delete(f"{folder}/{name}")
        # A checkpoint of version 1 has its manifest beside its subfolder, and needs it while kept.
        manifests = [f"{self._subfolder(each)}/{MANIFEST}" for each in self._kept]
        if manifests and all(map(self._storage.exists, manifests)):
            self._storage.delete(f"{folder}/{MANIFEST}")

    def _read_newest(self, folder: str) -> None:
        subfolders = filter(None, map(_SUBFOLDER.fullmatch, self._storage.names(folder)))
        iterations = sorted((int(each[1]) for each in subfolders), reverse=True)
        finished = [
            each
            for each in iterations
            if self._storage.exists(f"{self._subfolder(each)}/{MANIFEST}")
        ]
        places = [self._subfolder(each) for each in finished]
        # Version 1 kept one checkpoint, with its manifest beside its subfolder.
        if self._storage.exists(f"{folder}/{MANIFEST}"):
            places.append(folder)
        for place in places:
            try:
                newest = self._read(f"{place}/{MANIFEST}")
            except DamagedCheckpoint as damage:
                outcome = "the fit starts afresh" if place == places[-1] else "it is passed over"
                log.warning(
                    "the checkpoint %s is damaged (%s), so %s.", display(place), damage, outcome
                )
                continue
            older = [each for each in finished if each < newest]
            self._kept = [newest, *older][:_KEPT]
            return

    def _read(self, manifest_path: str) -> int:
        """Takes up that checkpoint, and returns its iteration."""
        manifest = read_manifest(self._storage, manifest_path)
        subfolder = self._subfolder(manifest.iteration)
        files = {
            name: read_file(self._storage, subfolder, name, manifest) for name in manifest.sha256
        }
        if manifest.version <= 2:
            files = from_version_2(files)
        self.trainers = manifest.trainers or self.trainers
        self.history = History.from_json({"rows": manifest.history, "trainers": []})
        self.resumed = Checkpoint(manifest.iteration, files)
        return manifest.iteration
