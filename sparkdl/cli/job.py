"""CaffeOnSpark's job: train, then test or extract features."""

from typing import TYPE_CHECKING

from sparkdl.config import Config
from sparkdl.config.storage import storage_of_config
from sparkdl.errors import SettingError, format_count
from sparkdl.logs import log
from sparkdl.models.caffe.inputs.read_paths import add_model
from sparkdl.models.caffe.planning import feature_blobs, plan_inference, validates
from sparkdl.models.caffe.protection import add_starting_point, paths_read
from sparkdl.spark.driver import CaffeOnSpark
from sparkdl.spark.frames import Frames
from sparkdl.spark.inference import Inference, feature_schema
from sparkdl.spark.outputs import OutputFolder
from sparkdl.spark.sources import Source
from sparkdl.storage.files import display
from sparkdl.storage.protection import prepare_output_file

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def run_job(session: "SparkSession", conf: Config) -> None:
    driver, storage = CaffeOnSpark(session), storage_of_config(conf)
    training, testing = Source(conf, True), Source(conf, False)
    output = OutputFolder(session, conf.outputPath, conf.overwrite)
    # What follows training is checked first: no one should train for hours and then hear of a typo.
    rehearsal = _rehearse(session, testing, output) if conf.isTest or conf.isFeature else None
    if conf.isTraining and validates(conf):
        driver.trainWithValidation(training, testing)
    elif conf.isTraining:
        driver.train(training)
    if rehearsal is None:
        return
    if conf.isTest:
        scores = driver.test(testing)
        lines = [f"{name}: {','.join(f'{x:.7g}' for x in mean)}\n" for name, mean in scores.items()]
        print("".join(lines), end="", flush=True)
        storage.publish(conf.outputPath, "".join(lines).encode())
        log.info("Wrote the results to %s.", display(conf.outputPath))
    else:
        inference = driver._inference(testing, rehearsal.blobs)
        log.info("Extracting %s.", ", ".join(inference.blobs))
        output.write(inference.features(), conf.outputFormat)
        inference.skips.summarize()
        records = format_count(inference.records_read, "record")
        log.info("Wrote the features of %s to %s.", records, display(output.path))


def _rehearse(session: "SparkSession", source: Source, output: OutputFolder) -> Inference:
    conf, frames = source.conf, Frames(session, counted=False)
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
    return inference
