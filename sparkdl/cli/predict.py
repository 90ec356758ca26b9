"""`sparkdl predict`: gives images' classes, boxes or masks, from a trained net.

torch and Spark are imported late, so that -help and a bad flag are answered at once.
"""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from sparkdl.cli.mask_folder import check_mask_folder, protect_input_images, write_mask_folder
from sparkdl.cli.predict_flags import SPARK_FORMATS, Flags
from sparkdl.cli.prediction_table import Prediction, ranked, write_located_table, write_table
from sparkdl.cli.stages import open_fitted_stage, stage_as_net
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display, local_path
from sparkdl.storage.protection import ReadPaths, prepare_output_file
from sparkdl.storage.stages import SavedStage

if TYPE_CHECKING:
    from sparkdl.data.labels import Classes
    from sparkdl.data.sources.origin import Origin
    from sparkdl.models.caffe.inference import Predictor
    from sparkdl.models.caffe.inputs.opening import Opener
    from sparkdl.models.caffe.locating.locator import Locator, Row
    from sparkdl.models.caffe.prediction import PredictionPlan

T = TypeVar("T")


def run(args: Sequence[str]) -> None:
    """Local files are classified in this process, with no Java, unless Spark is asked for."""
    from sparkdl.models.caffe.inputs.opening import detect_origin

    flags = Flags(args)
    local_model = local_path(flags.model)
    if not flags.net and local_model and not os.path.isdir(local_model):
        raise SettingError("-net is missing. Name the model's prototxt.")
    if (flags.minScore or 0) > 1:
        log.warning(
            "-minScore is %g, but a detector's scores are most often 0 to 1.", flags.minScore
        )
    if flags.outputFormat and not flags.output:
        raise SettingError("-outputFormat needs an -output.")
    if (flags.output or "").lower().endswith((".xlsx", ".xls", ".ods")):
        raise SettingError(
            "predict writes no workbooks. End -output in .csv, which spreadsheets open."
        )
    storage = Storage()
    # Spark takes a while to start, so a local stage is checked first.
    saved = _open_classifier(flags, storage) if local_model else None
    if not _needs_spark(flags):
        origin = detect_origin(storage, flags.input)
        if origin.kind in ("images", "lmdb"):
            _check_output(flags, saved, storage, origin)
            if saved and _has_transform(saved):
                found = _predict_with_stage(flags, saved, storage, origin)
                write_table(flags.output, storage, found)
            else:
                _run_locally(flags, saved, storage, origin)
            return
    _check_can_run_on_spark(flags, saved)
    _run_on_spark(flags, saved)


def _needs_spark(flags: Flags) -> bool:
    """Returns whether the flags call for Spark, whatever kind of source the input is."""
    is_local = all(local_path(path) for path in (*flags.files, flags.output or "."))
    is_pattern = glob.escape(flags.input) != flags.input and not os.path.exists(flags.input)
    is_asked_for = bool(flags.master) or "PYSPARK_GATEWAY_PORT" in os.environ
    return not is_local or is_pattern or flags.format in SPARK_FORMATS or is_asked_for


def _plan(
    flags: Flags, saved: SavedStage | None, storage: Storage, opener: "Opener"
) -> "PredictionPlan":
    from sparkdl.models.caffe.locating.masks import MaskLocator
    from sparkdl.models.caffe.prediction import PredictRequest, plan_prediction
    from sparkdl.models.vision.saving import decoding_options, rounds_crop

    stage = stage_as_net(saved) if saved else None
    request = PredictRequest(
        net=flags.net,
        model=flags.model,
        mean=flags.mean,
        scale=flags.scale,
        blob=flags.blob,
        task=flags.task,
        count=flags.topK,
        min_score=flags.minScore,
        classes=_class_names(flags, storage, stage.classes if stage else ()),
        accelerator=flags.accelerator,
        skips_bad_records=flags.onBadRecord == "skip",
        size=flags.resize,
        stage=stage,
        rounds_crop=saved is not None and rounds_crop(saved),
        decoding=decoding_options(saved) if saved else {},
    )
    plan = plan_prediction(request, storage, opener)
    flags.check_format(gives_masks=isinstance(plan.locator, MaskLocator))
    if flags.output and flags.format == "png":
        protect_input_images(storage, flags.output, plan.job.net_with_inputs.inputs[0].dataset)
    return plan


def _class_names(flags: Flags, storage: Storage, own: "Classes") -> "Classes":
    from sparkdl.data.labels import classes_beside, read_classes
    from sparkdl.models.caffe.formats.label_maps import is_label_map, read_label_map

    path = flags.classes or classes_beside(flags.model)
    if is_label_map(path):
        return read_label_map(storage, path)
    return read_classes(storage, path) if flags.classes or storage.exists(path) else own


def _has_transform(saved: SavedStage) -> bool:
    from sparkdl.models.vision.saving import has_transform

    return has_transform(saved)


def _check_can_run_on_spark(flags: Flags, saved: SavedStage | None) -> None:
    if saved and _has_transform(saved):
        raise SparkdlError(
            f"{flags.model} prepares images with a transform or a processor, which predict runs "
            "only without Spark: on local images or an LMDB, to a table or a CSV file. For other "
            "inputs and outputs, load the stage in Python and call transform."
        )


def _open_classifier(flags: Flags, storage: Storage) -> SavedStage | None:
    """Returns None if -model names no folder, but a .caffemodel."""
    if not storage.is_folder(flags.model):
        return None
    from sparkdl.models.targets.labels import REGRESSION
    from sparkdl.models.vision.saving import saved_targets

    saved = open_fitted_stage(storage, flags.model, flags.net)
    if saved.class_name != "ImageClassifierModel":
        raise SparkdlError(
            f"{flags.model} holds a {saved.class_name}, but predict takes an ImageClassifierModel."
        )
    targets = saved_targets(saved)
    if targets and targets.kind == REGRESSION:
        raise SparkdlError(
            f"{flags.model} holds a regression, which has no classes for predict to rank. Load it "
            "in Python and call transform."
        )
    return saved


def _run_locally(
    flags: Flags, saved: SavedStage | None, storage: Storage, origin: "Origin"
) -> None:
    import torch

    from sparkdl.engine.devices import local_devices, place
    from sparkdl.models.caffe.inference import Predictor
    from sparkdl.models.caffe.inputs.opening import Replacement

    job, locator = _plan(flags, saved, storage, Replacement(origin))
    (device,) = place(job.devices, [local_devices(job.devices)]).devices
    predictor = Predictor(job, torch.device(device))
    records = range(predictor.count)
    names = job.net_with_inputs.classes
    if locator:
        rows = _with_progress(locator.activity, predictor, locator.rows(predictor, records))
        _write_located(flags, storage, locator, rows)
    else:
        batches = (
            list(ranked(found.ids, found.blobs[0], flags.class_count, names))
            for found in predictor.features(records)
        )
        write_table(flags.output, storage, _with_progress("Classifying", predictor, batches))


def _with_progress(
    activity: str, predictor: "Predictor", batches: Iterable[list[T]]
) -> Iterator[T]:
    """Yields each image's answer while it shows progress, and then reports the skipped images."""
    from sparkdl.report.progress import RecordCounter
    from sparkdl.report.skips import SkipLog

    with closing(RecordCounter(activity, predictor.count)) as counter:
        for batch in batches:
            counter.add(len(batch))
            yield from batch
    skips = SkipLog()
    skips.add(predictor.skipped)
    skips.summarize()


def _write_located(
    flags: Flags, storage: Storage, locator: "Locator", rows: Iterable["Row"]
) -> None:
    if flags.output and flags.format == "png":
        write_mask_folder(flags.output, storage, locator, rows, flags.overwrite)
    else:
        write_located_table(flags.output, storage, locator, rows)


def _predict_with_stage(
    flags: Flags, saved: SavedStage, storage: Storage, origin: "Origin"
) -> Iterator[Prediction]:
    from sparkdl.models.vision.saving import ImageModel, decoding_options
    from sparkdl.models.vision.stage_prediction import score_images

    flags.check_format(gives_masks=False)
    if flags.task not in (None, "classify"):
        raise SettingError(f"{flags.model} holds a classifier. Remove -task.")
    for name in ("mean", "scale", "resize", "blob", "minScore"):
        if getattr(flags, name) is not None:
            raise SettingError(
                f"{flags.model} prepares and scores images in its own way. Remove -{name}."
            )
    model = ImageModel.load(saved)
    if decoding_options(saved)["reduces"]:
        model.backbone.require_known_size()
    names = _class_names(flags, storage, model.targets.names if model.targets else ())
    skips = flags.onBadRecord == "skip"
    for ids, scores in score_images(model.backbone, storage, origin, flags.accelerator, skips):
        yield from ranked(ids, scores, flags.class_count, names)


def _run_on_spark(flags: Flags, saved: SavedStage | None) -> None:
    """`saved` is the stage of a local -model. A remote one is opened here."""
    from sparkdl.models.caffe.inputs.opening import Replacement, detect_origin
    from sparkdl.spark.failures import explained
    from sparkdl.spark.frames import Frames
    from sparkdl.spark.inference import Inference
    from sparkdl.spark.outputs import OutputFolder
    from sparkdl.spark.prediction import located_rows, predictions
    from sparkdl.spark.startup import command_session
    from sparkdl.spark.storage import HadoopStorage

    with command_session(flags.master, 1, flags.verbose) as session:
        storage = HadoopStorage(session)
        if not local_path(flags.model):
            saved = _open_classifier(flags, storage)
            _check_can_run_on_spark(flags, saved)
        frames = Frames(session, counted=False)
        folder = None
        if flags.output and flags.format in SPARK_FORMATS:
            folder = OutputFolder(session, flags.output, flags.overwrite)
        origin = detect_origin(storage, flags.input)
        if folder:
            folder.check(_paths_read(flags, saved, storage, origin))
        else:
            _check_output(flags, saved, storage, origin)
        job, locator = _plan(flags, saved, storage, frames.opener(Replacement(origin)))
        inference = Inference(job, frames, session.sparkContext.defaultParallelism)
        frame = inference.located(locator) if locator else predictions(inference, flags.class_count)
        if folder:
            folder.write(frame, flags.format)
            images = format_count(inference.records_read - len(inference.skips.records), "image")
            answers = locator.noun if locator else "classes"
            log.info("Wrote the %s of %s to %s.", answers, images, display(folder.path))
        elif locator:
            with explained(f"find the {locator.noun}"):
                _write_located(flags, storage, locator, located_rows(frame, flags.format == "png"))
        else:
            with explained("classify the images"):
                rows = frame.collect()
            # The DataFrame holds a class as text even where it is only a number.
            as_class = str if job.net_with_inputs.classes else int
            found = [
                Prediction(path, list(map(as_class, best)), scores) for path, best, scores in rows
            ]
            write_table(flags.output, storage, found)
        inference.skips.summarize()


def _check_output(
    flags: Flags, saved: SavedStage | None, storage: Storage, origin: "Origin"
) -> None:
    if not flags.output:
        return
    read = _paths_read(flags, saved, storage, origin)
    if flags.format == "png":
        check_mask_folder(storage, flags.output, read, flags.input, flags.overwrite)
    else:
        prepare_output_file(storage, flags.output, read, "-output", flags.overwrite)


def _paths_read(
    flags: Flags, saved: SavedStage | None, storage: Storage, origin: "Origin"
) -> ReadPaths:
    from sparkdl.models.caffe.formats.definitions import parse_net
    from sparkdl.models.caffe.inputs.read_paths import add_model, add_net, add_source

    read = ReadPaths(flags.files)
    add_model(read, storage.find(flags.model, "model"))
    add_source(read, origin, storage)
    if saved:
        read.add(*saved.paths())
        return read
    net_path = storage.find(flags.net, "net")
    add_net(read, parse_net(storage.read(net_path), net_path), storage)
    return read
