"""A run's models and snapshots on the disk: publishing, pruning, and finding the newest."""

import re
from collections.abc import Iterable, Iterator

from sparkdl.data.labels import classes_beside, serialize_classes
from sparkdl.errors import SparkdlError
from sparkdl.gang.protocol import Saved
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
#: An empty file ".STATE.temporary" lies beside a snapshot that is to be deleted, from before its
#: first file is written until its last is gone. What a killed run has left is known by that.
_TEMPORARY = re.compile(r"\.(.*)\.temporary", re.DOTALL)


class SnapshotStore:
    def __init__(
        self, outputs: OutputPaths, storage: Storage, resumed: Resume | None = None
    ) -> None:
        self._outputs = outputs
        self._storage = storage
        self._tell = log.debug if outputs.quiet else log.info
        self._folder, _, stem = outputs.snapshot_prefix.rpartition("/")
        self._own = re.compile(rf"{re.escape(stem)}_iter_(\d+)\.(solverstate|caffemodel)(\.h5)?")
        #: The state that was written last, and the snapshots that the next one replaces.
        self.newest: str | None = resumed.name if resumed else None
        self._temporary: set[Mark] = set()
        #: The iteration that the run goes on from, if that snapshot is one of its own.
        self._resumed_at = -1
        if resumed:
            mark = (resumed.state.iteration, resumed.name.endswith(".h5"))
            if display(outputs.snapshot_paths(*mark)[1]) == resumed.name:
                self._resumed_at = resumed.state.iteration
                if _is_temporary(resumed):
                    self._temporary.add(mark)

    def prepare(self, job: TrainingJob) -> None:
        """Fail now if the run could not be saved, and clear away what a killed one has left."""
        if not job.solver.HasField("max_iter"):
            raise SparkdlError(f"{job.solver_name} sets no max_iter. Set how long to train.")
        target = self._outputs.model_path or self._outputs.snapshot_prefix
        self._storage.check_writable(target)
        names = self._storage.names(self._folder)
        for drafted in set(filter(None, map(drafted_name, names))):
            model_name = _flagged_name(drafted) or drafted.removesuffix(classes_beside(""))
            if self._own.fullmatch(model_name) or model_name == base_name(target):
                clear_drafts(self._storage, sibling(target, drafted))
        for mark in self._marks_among(filter(None, map(_flagged_name, names))):
            self._take_over(mark)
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
            if saved.temporary:
                self._storage.publish(_flag_of(state_path), b"")
            else:
                self._storage.delete(_flag_of(state_path))
            self._temporary.discard(mark)
            self._publish_model(saved, model_path)
            self._storage.publish(state_path, saved.state)
            self.newest = state_path
            if not saved.temporary:
                self._tell("Saved the snapshot %s.", display(state_path))
        for old in self._temporary:
            self._delete(old)
        self._temporary = {mark} if saved.temporary else set()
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
        return self._marks_among(self._storage.names(self._folder))

    def _marks_among(self, names: Iterable[str]) -> Iterator[Mark]:
        matches = filter(None, map(self._own.fullmatch, names))
        marks = [(int(each[1]), bool(each[3])) for each in matches if each[2] == "solverstate"]
        return iter(sorted(marks, reverse=True))

    def _take_over(self, mark: Mark) -> None:
        """Has the next snapshot replace a killed run's flagged one, unless it is still of use."""
        if mark in self._temporary:
            return
        model_path, state_path = self._outputs.snapshot_paths(*mark)
        if not (self._storage.exists(state_path) and self._storage.exists(model_path)):
            self._temporary.add(mark)
            return
        state = self._storage.read(state_path)
        model = self._storage.read(model_path)
        try:
            resume, _ = as_resume(state, model, state_path, model_path)
        except SparkdlError:
            self._temporary.add(mark)
            return
        if not _is_temporary(resume):
            self._storage.delete(_flag_of(state_path))
        elif resume.state.iteration <= self._resumed_at:
            self._temporary.add(mark)

    def _delete(self, mark: Mark) -> None:
        model_path, state_path = self._outputs.snapshot_paths(*mark)
        flag = _flag_of(state_path)
        if not self._is_starting_weights(model_path):
            if not self._storage.exists(flag):
                self._storage.publish(flag, b"")
            for path in (state_path, model_path, classes_beside(model_path)):
                if path != self._outputs.model_path:
                    self._storage.delete(path)
        self._storage.delete(flag)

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


def _flag_of(state_path: str) -> str:
    return sibling(state_path, f".{base_name(state_path)}.temporary")


def _flagged_name(name: str) -> str | None:
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else None


def _is_temporary(resume: Resume) -> bool:
    return bool(resume.state.resume and resume.state.resume.temporary)


def _takes_snapshot(solver: pb.SolverParameter, iteration: int) -> bool:
    if iteration == solver.max_iter and solver.snapshot_after_train:
        return True
    is_due = solver.snapshot > 0 and iteration % solver.snapshot == 0
    return is_due and 0 < iteration <= solver.max_iter


def as_resume(
    state: bytes, model: bytes, state_path: str, model_path: str
) -> tuple[Resume, Weights]:
    name = display(state_path)
    resume = Resume(name, parse_state(state, name))
    check_model(resume, model, model_path)
    return resume, parse_model(model, display(model_path))


def check_model(resume: Resume, model: bytes, model_path: str) -> None:
    if not resume.state.fits(model):
        raise SparkdlError(
            f"{display(model_path)} is damaged or has been replaced: it does not match the "
            f"checksum in {resume.name}. Copy it again, or resume from an earlier .solverstate. "
            "If you have changed it on purpose, give it as -weights without -snapshot."
        )
