"""CaffeOnSpark: train, test and extract features on a Spark cluster."""

from collections.abc import Sequence
from contextlib import closing

from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from sparkdl.errors import SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.models.caffe.planning import feature_blobs, plan_inference, plan_training, validates
from sparkdl.report.events import Validation
from sparkdl.report.history import History
from sparkdl.report.skips import SkipLog
from sparkdl.spark.coordinator import SolverCoordinator
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference, float_columns
from sparkdl.spark.session import context_of, prepare_workers, session_of
from sparkdl.spark.sources import Source


class CaffeOnSpark:
    """Trains, tests and extracts features on Spark.

    Each call checks all that it can on the driver before it starts a Spark job.
    """

    def __init__(self, sc: object) -> None:
        self._session = session_of(sc)
        self._context = context_of(self._session, "CaffeOnSpark")
        #: The latest training run, as far as it got.
        self.history = History()
        self._skips = SkipLog()

    @property
    def skippedRecords(self) -> dict[str, str]:
        """Under onBadRecord="skip": each record that the latest job has left out, and why."""
        return self._skips.records

    def train(self, source: Source) -> None:
        """Trains without validation, and writes the snapshots and the model."""
        self._train(source, None)

    def trainWithValidation(self, source: Source, validationSource: Source) -> DataFrame:
        """Trains, and returns a row for each validation, with an array<float> for each output."""
        _check_source(validationSource)
        if validationSource.isTraining:
            raise SparkdlError("the validation source must come from getSource(conf, False).")
        _check_source(source)
        if not validates(source.conf):
            raise SparkdlError(
                f"{source.conf.protoFile} asks for no validation. Set test_interval and test_iter "
                "above 0, or call train()."
            )
        names, rows = self._train(source, validationSource)
        prepare_workers(self._context)
        table = [[row.scores[name] for name in names] for row in rows]
        frame = self._context.parallelize(table, 1)
        return self._session.createDataFrame(frame, StructType(float_columns(names)))

    def test(self, source: Source) -> dict[str, list[float]]:
        """Returns the mean of each of the test net's outputs, over every record once."""
        inference = self._inference(source, None)
        scores = inference.scores()
        log.info("Tested on %s.", format_count(inference.records_read, "record"))
        return scores

    def features(self, source: Source) -> DataFrame:
        """Returns a row for each record: `SampleID`, then an array<float> for each blob.

        The DataFrame is lazy, but its weights and settings are fixed by this call.
        """
        _check_source(source)
        inference = self._inference(source, feature_blobs(source.conf))
        frame = inference.features(source._kept)
        return frame.persist(StorageLevel.DISK_ONLY) if source.conf.isRddPersistent else frame

    def _train(
        self, source: Source, validation: Source | None
    ) -> tuple[list[str], list[Validation]]:
        """Returns the outputs of the first test net, and its validations."""
        _check_source(source)
        if not source.isTraining:
            raise SparkdlError("the training source must come from getSource(conf, True).")
        with closing(Frames(self._session, counted=True)) as frames:
            validation_inputs = validation._inputs(frames) if validation else None
            job = plan_training(source._inputs(frames), validation_inputs)
            if not (job.outputs.model_path or job.solver.snapshot_after_train):
                raise SparkdlError(
                    "the trained model would not be saved. "
                    "Give -model, or set snapshot_after_train."
                )
            coordinator = SolverCoordinator(source.conf, job, frames)
            self.history = coordinator.outputs.reporter.history
            self._skips = coordinator.outputs.reporter.skips
            coordinator.train()
            coordinator.write_report()
            return coordinator.score_names, coordinator.validations

    def _inference(self, source: Source, blobs: Sequence[str] | None) -> Inference:
        _check_source(source)
        conf = source.conf
        frames = Frames(self._session, counted=False)
        job = plan_inference(source._inputs(frames), source.isTraining, blobs)
        inference = Inference(job, frames, conf.lmdb_partitions, conf.timeout)
        self._skips = inference.skips
        for text in inference.summaries:
            log.info("%s", text)
        return inference


def _check_source(source: object) -> None:
    if not isinstance(source, Source):
        raise SparkdlError(f"expected a source from DataSource(sc).getSource(...), not {source!r}.")
