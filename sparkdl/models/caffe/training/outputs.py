"""The outputs of a Caffe job: snapshots, HDF5Output's files, and a report with its solver."""

from collections.abc import Callable

from sparkdl.config import Config, given_settings
from sparkdl.engine.outputs import RunOutputs, describe_settings
from sparkdl.engine.stopping import StopRequests
from sparkdl.gang.protocol import Event, Rows
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.formats.row_files import RowFiles
from sparkdl.models.caffe.jobs import InferenceJob, TrainingJob
from sparkdl.models.caffe.training.reviewing import plan_review
from sparkdl.models.caffe.training.store import SnapshotStore
from sparkdl.report.progress import Reporter
from sparkdl.report.run_report import Review
from sparkdl.storage.files import Storage


class SolverOutputs(RunOutputs):
    store: SnapshotStore

    def __init__(self, conf: Config, job: TrainingJob, storage: Storage) -> None:
        super().__init__(conf, storage, SnapshotStore(job.outputs, storage, job.resume), Reporter())
        self._job = job
        self._row_files = RowFiles(storage)
        self._settings = describe_settings(given_settings(conf))

    def stop_requests(self) -> StopRequests:
        paths = self._job.outputs
        return StopRequests(self.storage, f"{paths.model_path or paths.snapshot_prefix}.stop")

    def take(self, event: Event) -> None:
        if isinstance(event, Rows):
            self._row_files.append(event.path, event.arrays())
        super().take(event)

    def close(self) -> None:
        self._row_files.close()
        super().close()

    def write_report(
        self, model: Callable[[], Weights], review: Callable[[InferenceJob], Review]
    ) -> None:
        if not self.report_path:
            return
        job = self._job
        net = job.train.net.definition
        review_job = plan_review(job, model())
        solver = pb.SolverParameter()
        solver.CopyFrom(job.solver)
        for name in ("net_param", "train_net_param", "test_net_param"):
            solver.ClearField(name)
        self.publish_report(
            title=net.proto.name or net.title,
            settings={"Settings": self._settings, "Solver": str(solver)},
            review=review(review_job) if review_job else None,
            classes=job.train.classes,
        )
