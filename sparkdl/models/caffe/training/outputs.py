"""Where a run's events end up, in the process that the user started."""

from collections.abc import Callable

from sparkdl.config import Config, given_settings
from sparkdl.errors import SparkdlError
from sparkdl.extras import require_extra
from sparkdl.launch.protocol import Event, Rows, Saved
from sparkdl.logs import log
from sparkdl.models.caffe.formats.models import Weights
from sparkdl.models.caffe.formats.row_files import RowFiles
from sparkdl.models.caffe.jobs import InferenceJob, TrainingJob
from sparkdl.models.caffe.training.reviewing import plan_review
from sparkdl.models.caffe.training.store import SnapshotStore
from sparkdl.report.events import Progress, Validation
from sparkdl.report.progress import Reporter
from sparkdl.report.run_report import Review, render_report
from sparkdl.report.tensorboard import Board
from sparkdl.storage.files import Storage, absolute, display


class RunOutputs:
    def __init__(self, conf: Config, job: TrainingJob, storage: Storage) -> None:
        self._job, self._storage = job, storage
        self.reporter, self._rows = Reporter(), RowFiles(storage)
        self.shelf = SnapshotStore(job.outputs, storage, job.resume)
        self._board = Board(absolute(conf.logDir), storage) if conf.logDir else None
        self.report_path = conf.reportPath and absolute(conf.reportPath)
        self._settings = "\n".join(
            f"{name}: {value}" for name, value in given_settings(conf).items()
        )
        if self.report_path:
            require_extra("matplotlib", "plots", "The report")
            if not self.report_path.lower().endswith((".html", ".htm")):
                raise SparkdlError(f"the report is a web page, so end {conf.reportPath} in .html.")
            storage.check_file_path(self.report_path)
            storage.check_writable(self.report_path)

    def take(self, event: Event) -> None:
        """A Saved may come from another thread than the rest."""
        if isinstance(event, Saved):
            self.shelf.publish(event)
        elif isinstance(event, Rows):
            self._rows.append(event.path, event.arrays())
        else:
            self.reporter.report(event)
        if self._board and isinstance(event, Progress | Validation):
            self._board.add(event)

    def close(self) -> None:
        self._rows.close()
        if self._board:
            self._board.close()

    def write_report(
        self, model: Callable[[], Weights], review: Callable[[InferenceJob], Review]
    ) -> None:
        if not self.report_path:
            return
        job, net = self._job, self._job.train.net.definition
        planned = plan_review(job, model())
        solver = type(job.solver)()
        solver.CopyFrom(job.solver)
        for name in ("net_param", "train_net_param", "test_net_param"):
            solver.ClearField(name)
        page = render_report(
            title=net.proto.name or net.title,
            plan=self.reporter.summary,
            history=self.reporter.history,
            settings={"Settings": self._settings, "Solver": str(solver)},
            review=review(planned) if planned else None,
            classes=job.train.classes,
        )
        self._storage.publish(self.report_path, page)
        log.info("Wrote the report to %s.", display(self.report_path))
