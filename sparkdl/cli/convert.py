"""`sparkdl convert`: converts images between formats, and computes their mean.

Spark and Caffe's formats are imported late, so that -help and a bad flag are answered at once.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from sparkdl.cli.options import ToolFlags
from sparkdl.config import Config, given_settings
from sparkdl.config.settings import Setting, boolean, byte_size, choice, image_size, text, whole
from sparkdl.data.sources.origin import Origin
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, display
from sparkdl.storage.protection import ReadPaths, prepare_output_file

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from sparkdl.spark.conversion import Converter, ConvertRequest


class Flags(ToolFlags):
    """sparkdl convert -input X [-labelFile F] -output Y -outputFormat FORMAT

    Converts an image folder, an LMDB, SequenceFiles or parquet. With -mean and no -output, it only
    computes the mean.
    """

    # fmt: off
    input = Setting[str | None]("input", text, None, "What to read. Its kind is detected.", "PATH")
    imageRoot = Setting[str | None]("imageRoot", text, None, "The same as -input.", "PATH")
    labelFile = Config.labelFile
    labelColumn = Config.labelColumn
    classes = Config.classes
    onBadRecord = Config.onBadRecord
    output = Setting[str | None]("output", text, None, "The folder to write.", "PATH")
    outputFormat = Setting[str | None](
        "outputFormat", choice("lmdb", "parquet", "sequence", "webdataset"), None,
        "What to write: lmdb, parquet, sequence or webdataset.", "FORMAT")
    shardSize = Setting(
        "shardSize", byte_size, 256 << 20, "webdataset: the largest tar file, as in 1g.", "SIZE")
    encoding = Setting(
        "encoding", choice("keep", "raw", "png", "jpg"), "keep",
        "How to store the images. Resized ones are raw under keep.", "keep|raw|png|jpg")
    resize = Setting[tuple[int, int] | None](
        "resize", image_size, None, "Resize every image, as in 256 or 240x320.", "SIZE")
    gray = Setting("gray", boolean, False, "One channel. Image files otherwise become colour.")
    shuffle = Setting("shuffle", boolean, False, "Write the records in a random order.")
    seed = Setting("seed", whole, 0, "Fixes that order.", "N")
    mean = Setting[str | None]("mean", text, None, "Write the mean image here too.", "FILE")
    overwrite = Setting("overwrite", boolean, False, "Replace an output or a mean that exists.")
    # fmt: on


def run(args: Sequence[str]) -> None:
    flags = Flags(args)
    if flags.input and flags.imageRoot:
        raise SettingError("-input and -imageRoot are the same flag. Give one.")
    source = flags.input or flags.imageRoot or ""
    if not (source or flags.labelFile):
        raise SettingError("-input is missing. Name a folder, an LMDB, SequenceFiles or parquet.")
    if not (flags.output or flags.mean):
        raise SettingError("there is nothing to write. Give -output, or -mean.")
    if bool(flags.output) != bool(flags.outputFormat):
        raise SettingError(
            "give both -output and -outputFormat, which is lmdb, parquet, sequence or webdataset."
        )
    if "shardSize" in given_settings(flags) and flags.outputFormat != "webdataset":
        raise SettingError("-shardSize is for -outputFormat webdataset. Give that, or remove it.")
    if flags.outputFormat == "webdataset" and flags.encoding == "raw":
        raise SettingError("webdataset holds image files, not raw pixels. Use -encoding png.")
    if "seed" in given_settings(flags) and not flags.shuffle:
        raise SettingError("-seed fixes the order of -shuffle. Add that, or remove -seed.")
    from sparkdl.spark.startup import command_session

    with command_session(flags.master, 1, flags.verbose) as session:
        _convert(session, flags, source)


def _convert(session: "SparkSession", flags: Flags, source: str) -> None:
    from sparkdl.data.streams.tar_counts import INDEX_NAME
    from sparkdl.data.summary import summarize
    from sparkdl.models.caffe.formats.blobs import serialize_image_blob
    from sparkdl.models.caffe.inputs.opening import detect_origin
    from sparkdl.spark.conversion import DRIVER_FORMATS, Converter
    from sparkdl.spark.outputs import OutputFolder
    from sparkdl.spark.storage import HadoopStorage

    storage = HadoopStorage(session)
    mean = absolute(flags.mean) if flags.mean else None
    origin = detect_origin(storage, source, flags.labelFile)
    read = _paths_read(flags, storage, origin)
    output = None
    if flags.output:
        by_spark = flags.outputFormat not in DRIVER_FORMATS
        output = OutputFolder(session, flags.output, flags.overwrite, by_spark=by_spark)
        output.check(read)
    # A mean inside the output's folder is written into the draft, and appears with the rest.
    mean_in_output = None
    if output and mean:
        mean_in_output = _mean_in_output(storage, output.path, mean)
    if mean and not mean_in_output:
        prepare_output_file(storage, mean, read, "-mean", flags.overwrite)
    _refuse_split_folders(storage, origin, source)

    converter = Converter(session, _request(flags, storage, origin))
    log.info("%s", summarize("Converting", converter.dataset))
    with output.drafting() if output else nullcontext() as draft:
        converter.write(draft)
        if mean_in_output:
            target = f"{draft}/{mean_in_output}"
            if storage.exists(target) or (converter.tar_shards and mean_in_output == INDEX_NAME):
                raise SettingError("-mean names one of the output's own files. Give another.")
            storage.publish(target, serialize_image_blob(converter.mean))
        elif mean:
            storage.publish(mean, serialize_image_blob(converter.mean))
        if draft:
            converter.write_index(draft)
    if output:
        _log_records(converter, output.path)
    if mean:
        _log_mean(converter, mean)


def _paths_read(flags: Flags, storage: Storage, origin: Origin) -> ReadPaths:
    from sparkdl.models.caffe.inputs.read_paths import add_source

    read = ReadPaths()
    read.add(flags.classes)
    add_source(read, origin, storage)
    return read


def _refuse_split_folders(storage: Storage, origin: Origin, source: str) -> None:
    from sparkdl.data.images.folders import split_folders

    if origin.kind != "images" or origin.label_file:
        return
    if split := split_folders(storage, origin.path):
        raise SparkdlError(
            f"{source} has the folders {split.training} and {split.test}, which are not classes. "
            "Convert each by itself."
        )


def _request(flags: Flags, storage: Storage, origin: Origin) -> "ConvertRequest":
    from sparkdl.data.labels import read_classes
    from sparkdl.spark.conversion import ConvertRequest

    return ConvertRequest(
        origin=origin,
        label_column=flags.labelColumn,
        format=flags.outputFormat,
        encoding=flags.encoding,
        size=flags.resize,
        grey=flags.gray,
        seed=flags.seed if flags.shuffle else None,
        wants_mean=bool(flags.mean),
        shard_bytes=flags.shardSize,
        skips_bad_records=flags.onBadRecord == "skip",
        classes=read_classes(storage, flags.classes) if flags.classes else (),
    )


def _log_records(converter: "Converter", path: str) -> None:
    records = format_count(converter.count, "record")
    classes = f", with {len(converter.classes):,} class names" if converter.classes else ""
    log.info("Wrote %s to %s%s.", records, display(path), classes)


def _log_mean(converter: "Converter", path: str) -> None:
    by_channel = converter.mean[0].mean(axis=(1, 2))
    values = ", ".join(f"{value:.4g}" for value in by_channel[:4])
    log.info("Wrote the mean to %s. By channel it is %s.", display(path), values)


def _mean_in_output(storage: Storage, output: str, mean: str) -> str | None:
    """Returns the mean's path relative to the output's folder, or None if it lies outside."""
    if storage.contains(mean, output):
        raise SettingError("-mean names the folder of -output. Name a file inside or beside it.")
    if not storage.contains(output, mean):
        return None
    return _path_within(storage, output, mean)


def _path_within(storage: Storage, folder: str, path: str) -> str:
    """Returns the part of `path` below `folder`, even if it spells that folder differently."""
    parent, _, name = path.rpartition("/")
    if storage.contains(parent or "/", folder):
        return name
    return f"{_path_within(storage, folder, parent)}/{name}"
