"""A run's models and snapshots on the disk: publishing, pruning, and finding the newest."""

import re
from collections.abc import Iterator

from sparkdl.data.labels import classes_beside, serialize_classes
from sparkdl.errors import SparkdlError
from sparkdl.launch.protocol import Saved
from sparkdl.logs import log
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.models import Weights, parse_model
from sparkdl.models.caffe.formats.states import parse_state
from sparkdl.models.caffe.jobs import OutputPaths, Resume, TrainingJob
from sparkdl.storage.drafts import clear_drafts
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import base_name, display, drafted_name, sibling

#: A snapshot's iteration, and whether it is HDF5.
Mark = tuple[int, bool]


class SnapshotStore:
    def __init__(
        self, outputs: OutputPaths, storage: Storage, resumed: Resume | None = None
    ) -> None:
        self._outputs = outputs
        self._storage = storage
        self._tell = log.debug if outputs.quiet else log.info
        self._folder, _, stem = outputs.snapshot_prefix.rpartition("/")
        self._own = re.compile(rf"{re.escape(stem)}_iter_(\d+)\.(solverstate|caffemodel)(\.h5)?")
        #: The state that was written last, and the snapshot that the next one replaces.
        self.newest: str | None = resumed.name if resumed else None
        self._temporary: Mark | None = None
        if resumed and resumed.state.resume and resumed.state.resume.temporary:
            mark = (resumed.state.iteration, resumed.name.endswith(".h5"))
            if display(outputs.snapshot_paths(*mark)[1]) == resumed.name:
                self._temporary = mark

    def prepare(self, job: TrainingJob) -> None:
        """Fail now if the run could not be saved, and clear away what a killed one has left."""
        if not job.solver.HasField("max_iter"):
            raise SparkdlError(f"{job.solver_name} sets no max_iter. Set how long to train.")
        target = self._outputs.model_path or self._outputs.snapshot_prefix
        self._storage.check_writable(target)
        names = self._storage.names(self._folder)
        for drafted in set(filter(None, map(drafted_name, names))):
            model_name = drafted.removesuffix(classes_beside(""))
            if self._own.fullmatch(model_name) or model_name == base_name(target):
                clear_drafts(self._storage, sibling(target, drafted))
        as_hdf5 = job.solver.snapshot_format == job.solver.HDF5
        start = job.resume.state.iteration if job.resume else 0
        for match in filter(None, map(self._own.fullmatch, names)):
            iteration = int(match[1])
            if iteration > start and _takes_snapshot(job.solver, iteration):
                model_path, _ = self._outputs.snapshot_paths(iteration, as_hdf5)
                self._refuse_starting_weights(model_path)

    def publish(self, saved: Saved) -> None:
        outputs = self._outputs
        mark = (saved.iteration, saved.format == "hdf5")
        model_path, state_path = outputs.snapshot_paths(*mark)
        if saved.state is None:
            assert outputs.model_path
            self._publish_model(saved, outputs.model_path)
            self._tell("Saved the model as %s.", display(outputs.model_path))
        else:
            # The next snapshot for recovery has another name, so this one can be left out.
            if saved.temporary and self._is_starting_weights(model_path):
                return
            self._refuse_starting_weights(model_path)
            # Delete the state file first and write it last, so that a state always has its model.
            self._storage.delete(state_path)
            self._publish_model(saved, model_path)
            self._storage.publish(state_path, saved.state)
            self.newest = state_path
            if not saved.temporary:
                self._tell("Saved the snapshot %s.", display(state_path))
        if self._temporary and (self._temporary != mark or saved.state is None):
            self._delete(self._temporary)
        self._temporary = mark if saved.temporary else None
        if outputs.keep and saved.state is not None and not saved.temporary:
            earlier = [each for each in self._marks() if each[0] <= saved.iteration]
            for old in earlier[outputs.keep :]:
                self._delete(old)

    def how_to_go_on(self) -> str:
        if not self.newest:
            return "There is no snapshot."
        return f"To go on from {display(self.newest)}, add -snapshot latest."

    def latest(self) -> tuple[Resume, Weights] | None:
        """The whole snapshot with the highest iteration."""
        for mark in self._marks():
            model_path, state_path = self._outputs.snapshot_paths(*mark)
            try:
                return as_resume(
                    self._storage.read(state_path),
                    self._storage.read(model_path),
                    state_path,
                    model_path,
                )
            except SparkdlError as error:
                log.warning("passing over a snapshot: %s", error)
        return None

    def _marks(self) -> Iterator[Mark]:
        """Of the snapshots that have a state, from the highest iteration down."""
        matches = filter(None, map(self._own.fullmatch, self._storage.names(self._folder)))
        marks = [(int(each[1]), bool(each[3])) for each in matches if each[2] == "solverstate"]
        return iter(sorted(marks, reverse=True))

    def _delete(self, mark: Mark) -> None:
        model_path, state_path = self._outputs.snapshot_paths(*mark)
        if self._is_starting_weights(model_path):
            return
        for path in (state_path, model_path, classes_beside(model_path)):
            if path != self._outputs.model_path:
                self._storage.delete(path)

    def _is_starting_weights(self, path: str) -> bool:
        return any(self._storage.contains(path, each) for each in self._outputs.starting_weights)

    def _refuse_starting_weights(self, snapshot_path: str) -> None:
        if self._is_starting_weights(snapshot_path):
            raise SparkdlError(
                f"a snapshot would replace {display(snapshot_path)}, the weights that this run "
                "starts from. Give the solver another snapshot_prefix, or -model another folder."
            )

    def _publish_model(self, saved: Saved, path: str) -> None:
        self._storage.publish(path, saved.model)
        if self._outputs.classes:
            self._storage.publish(classes_beside(path), serialize_classes(self._outputs.classes))
        else:  # Those of the model that this one replaces would mislabel its results.
            self._storage.delete(classes_beside(path))


def _takes_snapshot(solver: pb.SolverParameter, iteration: int) -> bool:
    if iteration == solver.max_iter and solver.snapshot_after_train:
        return True
    is_due = solver.snapshot > 0 and iteration % solver.snapshot == 0
    return is_due and 0 < iteration <= solver.max_iter


def as_resume(
    state: bytes, model: bytes, state_path: str, model_path: str
) -> tuple[Resume, Weights]:
    name = display(state_path)
    return Resume(name, parse_state(state, name)), parse_model(model, display(model_path))
