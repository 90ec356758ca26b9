"""`sparkdl convert`."""

from collections.abc import Sequence
from contextlib import nullcontext

from sparkdl.cli.options import ToolFlags
from sparkdl.config import Config, given_settings
from sparkdl.config.settings import Setting, boolean, choice, image_size, text, whole
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.storage.files import Storage


class Flags(ToolFlags):
    """sparkdl convert -input X [-labelFile F] -output Y -outputFormat lmdb|parquet|sequence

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
        "outputFormat", choice("lmdb", "parquet", "sequence"), None, "What to write.", "FORMAT")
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
            "give both -output and -outputFormat, which is lmdb, parquet or sequence."
        )
    if "seed" in given_settings(flags) and not flags.shuffle:
        raise SettingError("-seed fixes the order of -shuffle. Add that, or remove -seed.")
    _convert(flags, source)


def _convert(flags: Flags, source: str) -> None:
    from sparkdl.data.images.folders import split_folders
    from sparkdl.data.labels import read_classes
    from sparkdl.data.summary import summarize
    from sparkdl.models.caffe.formats.blobs import serialize_image_blob
    from sparkdl.models.caffe.inputs.opening import detect_origin
    from sparkdl.models.caffe.inputs.read_paths import add_source
    from sparkdl.spark.conversion import Converter, Request
    from sparkdl.spark.outputs import OutputFolder
    from sparkdl.spark.startup import command_session
    from sparkdl.spark.storage import HadoopStorage
    from sparkdl.storage.files import absolute, display
    from sparkdl.storage.protection import ReadPaths, prepare_output_file

    with command_session(flags.master, 1, flags.verbose) as session:
        storage, mean = HadoopStorage(session), flags.mean and absolute(flags.mean)
        origin = detect_origin(storage, source, flags.labelFile)
        read = ReadPaths()
        read.add(flags.classes)
        add_source(read, origin, storage)
        output = flags.output and OutputFolder(
            session, flags.output, flags.overwrite, flags.outputFormat != "lmdb"
        )
        if output:
            output.check(read)
        if output and mean and storage.contains(mean, output.path):
            raise SettingError(
                "-mean names the folder of -output. Name a file inside or beside it."
            )
        inside = bool(mean and output and storage.contains(output.path, mean))
        if mean and not inside:
            prepare_output_file(storage, mean, read, "-mean", flags.overwrite)
        is_folder = origin.kind == "images" and not origin.label_file
        if is_folder and (split := split_folders(storage, origin.path)):
            raise SparkdlError(
                f"{source} has the folders {split.training} and {split.test}, which are not "
                "classes. Convert each by itself."
            )
        request = Request(
            origin=origin,
            label_column=flags.labelColumn,
            format=flags.outputFormat,
            encoding=flags.encoding,
            size=flags.resize,
            grey=flags.gray,
            seed=flags.seed if flags.shuffle else None,
            wants_mean=bool(mean),
            skips_bad_records=flags.onBadRecord == "skip",
            classes=read_classes(storage, flags.classes) if flags.classes else (),
        )
        converter = Converter(session, request)
        log.info("%s", summarize("Converting", converter.dataset))
        with output.drafting() if output else nullcontext() as draft:
            converter.write(draft)
            if mean:
                target = mean
                if output and inside:
                    target = f"{draft}/{_path_within(storage, output.path, mean)}"
                    if storage.exists(target):
                        raise SettingError(
                            "-mean names one of the output's own files. Give another."
                        )
                storage.publish(target, serialize_image_blob(converter.mean))
    if output:
        named = f", with {len(converter.classes):,} class names" * bool(converter.classes)
        log.info(
            "Wrote %s to %s%s.",
            format_count(converter.count, "record"),
            display(output.path),
            named,
        )
    if mean:
        values = ", ".join(f"{each:.4g}" for each in converter.mean[0].mean((1, 2))[:4])
        log.info("Wrote the mean to %s. By channel it is %s.", display(mean), values)


def _path_within(storage: Storage, folder: str, path: str) -> str:
    """The part of `path` below `folder`, which it may spell otherwise."""
    parent, _, name = path.rpartition("/")
    if storage.contains(parent or "/", folder):
        return name
    return f"{_path_within(storage, folder, parent)}/{name}"
