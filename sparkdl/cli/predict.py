"""`sparkdl predict`."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from sparkdl.cli.options import ToolFlags
from sparkdl.config import Config
from sparkdl.config.settings import Setting, boolean, choice, image_size, number, positive, text
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.storage.files import Storage, display, local_path
from sparkdl.storage.protection import ReadPaths, prepare_output_file

if TYPE_CHECKING:
    from sparkdl.data.sources.origin import Origin
    from sparkdl.models.caffe.inputs.opening import Opener
    from sparkdl.models.caffe.jobs import InferenceJob

#: An image's path, its best classes, and their scores.
Answer = tuple[str, Sequence[str | int], Sequence[float]]


class Flags(ToolFlags):
    """sparkdl predict -net deploy.prototxt -model M -input DIR [-output O]

    Gives each image's best classes and their scores. Images are prepared as the net's own input is.
    """

    required = ("net", "model", "input")
    # fmt: off
    net = Setting("net", text, "", "The prototxt of a deploy net, or of a training net.", "FILE")
    model = Setting("model", text, "", "The .caffemodel.", "FILE")
    input = Setting(
        "input", text, "", "An image, a folder, a list of images, an LMDB or parquet.", "PATH")
    output = Setting[str | None]("output", text, None, "Without it, a table is printed.", "PATH")
    outputFormat = Setting[str | None](
        "outputFormat", choice("csv", "json", "parquet"), None,
        "One csv file, or a folder. By default: what -output ends with, or csv.", "FORMAT")
    mean = Setting[str | None](
        "mean", text, None, "The mean that training used: a file, or as in 104,117,123.", "MEAN")
    scale = Setting[float | None](
        "scale", number, None, "The scale that training used, as in 1/256.", "S")
    resize = Setting[tuple[int, int] | None](
        "resize", image_size, None,
        "The size of training's images before the crop, as in 256 or 240x320.", "SIZE")
    topK = Setting("topK", positive, 5, "How many classes to give.", "K")
    blob = Setting[str | None]("blob", text, None, "The scores, if not the last output.", "BLOB")
    classes, onBadRecord, accelerator = Config.classes, Config.onBadRecord, Config.accelerator
    overwrite = Setting("overwrite", boolean, False, "Replace an output that exists.")
    # fmt: on

    @property
    def format(self) -> str:
        ending = os.path.splitext(self.output or "")[1][1:].lower()
        return self.outputFormat or (ending if ending in ("json", "parquet") else "csv")

    @property
    def files(self) -> list[str]:
        return list(filter(None, (self.net, self.model, self.input, self.mean, self.classes)))


def run(args: Sequence[str]) -> None:
    """Local files are classified in this process, with no Java, unless Spark is asked for."""
    from sparkdl.models.caffe.inputs.opening import detect_origin

    flags = Flags(args)
    if flags.outputFormat and not flags.output:
        raise SettingError("-outputFormat needs an -output.")
    if (flags.output or "").lower().endswith((".xlsx", ".xls", ".ods")):
        raise SettingError(
            "predict writes no workbooks. End -output in .csv, which spreadsheets open."
        )
    local = all(local_path(path) for path in (*flags.files, flags.output or "."))
    is_pattern = glob.escape(flags.input) != flags.input and not os.path.exists(flags.input)
    if (
        local
        and not is_pattern
        and flags.format == "csv"
        and not (flags.master or "PYSPARK_GATEWAY_PORT" in os.environ)
    ):
        origin = detect_origin(storage := Storage(), flags.input)
        if origin.kind in ("images", "lmdb"):
            _check_file(flags, storage, origin)
            _deliver(flags, storage, _answer_here(flags, storage, origin))
            return
    _run_on_spark(flags)


def _plan(flags: Flags, storage: Storage, opener: "Opener") -> "InferenceJob":
    from sparkdl.data.labels import classes_beside, read_classes
    from sparkdl.models.caffe.prediction import PredictRequest, plan_prediction

    names = flags.classes or classes_beside(flags.model)
    classes = read_classes(storage, names) if flags.classes or storage.exists(names) else ()
    question = PredictRequest(
        net=flags.net,
        model=flags.model,
        mean=flags.mean,
        scale=flags.scale,
        blob=flags.blob,
        classes=classes,
        accelerator=flags.accelerator,
        skips_bad_records=flags.onBadRecord == "skip",
        size=flags.resize,
    )
    return plan_prediction(question, storage, opener)


def _answer_here(flags: Flags, storage: Storage, origin: "Origin") -> Iterator[Answer]:
    import torch

    from sparkdl.engine.devices import local_devices, place
    from sparkdl.models.caffe.inference import Predictor
    from sparkdl.models.caffe.inputs.opening import Replacement
    from sparkdl.models.caffe.prediction import best_classes
    from sparkdl.report.progress import RecordCounter
    from sparkdl.report.skips import SkipLog

    job = _plan(flags, storage, Replacement(origin))
    (device,) = place(job.devices, [local_devices(job.devices)]).devices
    predictor, names, skips = Predictor(job, torch.device(device)), job.fed.classes, SkipLog()
    with closing(RecordCounter("Classifying", predictor.count)) as counter:
        for found in predictor.features(range(predictor.count)):
            counter.add(len(found.ids))
            ranked = best_classes(found.blobs[0], flags.topK, names)
            for path, (best, scores) in zip(found.ids, ranked, strict=True):
                yield path, [names[each] if names else each for each in best], scores
    skips.add(predictor.skipped)
    skips.summarize()


def _run_on_spark(flags: Flags) -> None:
    from sparkdl.models.caffe.inputs.opening import Replacement, detect_origin
    from sparkdl.spark.failures import explained
    from sparkdl.spark.frames import Frames
    from sparkdl.spark.inference import Inference
    from sparkdl.spark.outputs import OutputFolder
    from sparkdl.spark.prediction import predictions
    from sparkdl.spark.startup import command_session
    from sparkdl.spark.storage import HadoopStorage

    with command_session(flags.master, 1, flags.verbose) as session:
        storage, frames = HadoopStorage(session), Frames(session, counted=False)
        folder = (
            OutputFolder(session, flags.output, flags.overwrite)
            if flags.output and flags.format != "csv"
            else None
        )
        origin = detect_origin(storage, flags.input)
        if folder:
            folder.check(_paths_read(flags, storage, origin))
        else:
            _check_file(flags, storage, origin)
        job = _plan(flags, storage, frames.opener(Replacement(origin)))
        inference = Inference(job, frames, session.sparkContext.defaultParallelism)
        frame = predictions(inference, flags.topK)
        if folder:
            folder.write(frame, flags.format)
            images = format_count(inference.records_read, "image")
            log.info("Wrote the classes of %s to %s.", images, display(folder.path))
        else:
            with explained("classify the images"):
                rows = frame.collect()
            kind = str if job.fed.classes else int
            _deliver(
                flags,
                storage,
                [(path, list(map(kind, best)), scores) for path, best, scores in rows],
            )
        inference.skips.summarize()


def _check_file(flags: Flags, storage: Storage, origin: "Origin") -> None:
    if flags.output:
        read = _paths_read(flags, storage, origin)
        prepare_output_file(storage, flags.output, read, "-output", flags.overwrite)


def _paths_read(flags: Flags, storage: Storage, origin: "Origin") -> ReadPaths:
    from sparkdl.models.caffe.formats.definitions import parse_net
    from sparkdl.models.caffe.inputs.read_paths import add_model, add_net, add_source

    read = ReadPaths(flags.files)
    add_model(read, storage.find(flags.model, "model"))
    add_source(read, origin, storage)
    net_path = storage.find(flags.net, "net")
    add_net(read, parse_net(storage.read(net_path), net_path), storage)
    return read


def _deliver(flags: Flags, storage: Storage, answers: Iterable[Answer]) -> None:
    from sparkdl.storage.spreadsheets import to_csv

    rows: list[list[object]] = [
        [path, *(cell for pair in zip(best, scores, strict=True) for cell in pair)]
        for path, best, scores in answers
    ]
    if not rows:
        raise SparkdlError("there is no image that could be read.")
    header = [
        "path",
        *(f"{name}{rank + 1}" for rank in range(len(rows[0]) // 2) for name in ("class", "score")),
    ]
    if flags.output:
        storage.publish(flags.output, to_csv(header, rows))
        log.info(
            "Wrote the classes of %s to %s.",
            format_count(len(rows), "image"),
            display(flags.output),
        )
        return
    cells = [header, *([_shown(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _shown(cell: object) -> str:
    """A file's name may hold characters that a terminal would act on."""
    if isinstance(cell, float):
        return f"{cell:.4f}"
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(cell))
