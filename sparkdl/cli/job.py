"""CaffeOnSpark's job: train, then test or extract features."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sparkdl.config import Config
from sparkdl.config.storage import storage_of_config
from sparkdl.errors import SettingError, format_count
from sparkdl.logs import log
from sparkdl.models.caffe.inputs.read_paths import add_model
from sparkdl.models.caffe.planning import feature_blobs, plan_inference, validates
from sparkdl.models.caffe.protection import add_starting_point, paths_read
from sparkdl.spark.deployment import warn_of_repeated_training
from sparkdl.spark.driver import CaffeOnSpark
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference, feature_schema
from sparkdl.spark.outputs import OutputFolder
from sparkdl.spark.sources import Source
from sparkdl.storage.paths import display
from sparkdl.storage.protection import prepare_output_file

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def run_job(session: "SparkSession", conf: Config) -> None:
    driver = CaffeOnSpark(session)
    training = Source(conf, isTraining=True)
    testing = Source(conf, isTraining=False)
    output = OutputFolder(session, conf.outputPath, conf.overwrite)
    # What follows training is checked first: no one should train for hours and then hear of a typo.
    blobs: Sequence[str] = ()
    if conf.isTest or conf.isFeature:
        blobs = _check_inference(session, testing, output)
    if conf.isTraining and conf.snapshotStateFile != "latest":
        warn_of_repeated_training(session.sparkContext)
    if conf.isTraining and validates(conf):
        driver.trainWithValidation(training, testing)
    elif conf.isTraining:
        driver.train(training)
    if conf.isTest:
        _test(driver, testing)
    elif conf.isFeature:
        _extract(driver, testing, blobs, output)


def _test(driver: CaffeOnSpark, source: Source) -> None:
    conf = source.conf
    lines = []
    for name, mean in driver.test(source).items():
        values = ",".join(f"{value:.7g}" for value in mean)
        lines.append(f"{name}: {values}\n")
    text = "".join(lines)
    print(text, end="", flush=True)
    storage_of_config(conf).publish(conf.outputPath, text.encode())
    log.info("Wrote the results to %s.", display(conf.outputPath))


def _extract(
    driver: CaffeOnSpark, source: Source, blobs: Sequence[str], output: OutputFolder
) -> None:
    inference = driver._inference(source, blobs)
    log.info("Extracting %s.", ", ".join(inference.blobs))
    output.write(inference.features(), source.conf.outputFormat)
    inference.skips.summarize()
    records = format_count(inference.records_read, "record")
    log.info("Wrote the features of %s to %s.", records, display(output.path))


def _check_inference(
    session: "SparkSession", source: Source, output: OutputFolder
) -> Sequence[str]:
    """Checks the test net and the output without a model, and returns the blobs to compute."""
    conf = source.conf
    frames = Frames(session, counted=False)
    if conf.isTraining and not conf.modelPath:
        raise SettingError("-test and -features read the model that -train writes. Give -model.")
    blobs = feature_blobs(conf) if conf.isFeature else None
    job = plan_inference(source._inputs(frames), False, blobs, with_model=False)
    inference = Inference(job, frames, conf.lmdb_partitions)
    read = paths_read(conf)
    add_starting_point(read, conf)
    add_model(read, conf.modelPath)
    read.add(conf.reportPath, conf.logDir)
    if blobs:
        output.check(read)
        output.check_format(conf.outputFormat, feature_schema(blobs))
    else:
        prepare_output_file(storage_of_config(conf), conf.outputPath, read, "-output")
    return inference.blobs
