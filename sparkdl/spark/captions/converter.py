"""The job of `sparkdl captions`, which writes up to three folders."""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, SparkSession

from sparkdl.data.captions.embedding import Embedder
from sparkdl.data.captions.vocabulary import ALL_WORDS, Vocabulary
from sparkdl.data.captions.vocabulary_files import read_vocabulary, write_vocabulary
from sparkdl.errors import SettingError, format_count
from sparkdl.logs import log
from sparkdl.spark.arrow_batches import limit_session_batches
from sparkdl.spark.captions.arguments import find_input
from sparkdl.spark.captions.conversions import DFConversions
from sparkdl.spark.captions.embedding import embed, find_image_root
from sparkdl.spark.captions.vocab import count_vocabulary
from sparkdl.spark.outputs import OutputFolder, write_frame
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.drafts import clear_drafts
from sparkdl.storage.paths import display
from sparkdl.storage.protection import ReadPaths

_CAPTION_FLAGS = ("captionLength", "vocabDir", "vocabSize")


@dataclass(frozen=True, kw_only=True)
class CaptionRequest:
    caption_file: str
    image_root: str
    #: The path of "embeddingDFDir", and of "vocabDir" and "imageCaptionDFDir" if they are given.
    folders: Mapping[str, str]
    format: str
    caption_length: int
    vocabulary_size: int
    partitions: int | None
    overwrite: bool
    #: The names of the flags that the user has given.
    given: frozenset[str]


def convert_captions(session: SparkSession, request: CaptionRequest) -> None:
    storage = HadoopStorage(session)
    caption_file = find_input(storage, "captionFile", request.caption_file, "COCO file")
    image_root = find_image_root(storage, request.image_root)
    outputs = {
        flag: OutputFolder(session, path, request.overwrite and flag != "vocabDir")
        for flag, path in request.folders.items()
    }
    _refuse_overlap(storage, outputs)
    vocabulary_folder = outputs.pop("vocabDir", None)
    read = ReadPaths(paths=[caption_file, image_root])
    for output in outputs.values():
        output.check(read)

    partitions = request.partitions or session.sparkContext.defaultParallelism
    captions = DFConversions(session).Coco2ImageCaptionFile(caption_file, partitions)
    embedder = Embedder(image_root=image_root, lists_bytes=request.format.lower() == "json")
    if "caption" not in captions.columns:
        _warn_of_unused_flags(request)
    elif vocabulary_folder is None:
        raise SettingError("-vocabDir is missing. Name the vocabulary's folder under -output.")
    else:
        vocabulary = _saved_vocabulary(storage, vocabulary_folder.path, request)
        if vocabulary is None:
            vocabulary_folder.check(read)
            vocabulary = count_vocabulary(captions, "caption", request.vocabulary_size)
            outputs["vocabDir"] = vocabulary_folder
        embedder = replace(embedder, vocabulary=vocabulary, caption_length=request.caption_length)
    _write(outputs, captions, embedder, request.format)


def _refuse_overlap(storage: HadoopStorage, outputs: Mapping[str, OutputFolder]) -> None:
    for outer, inner in itertools.permutations(outputs, 2):
        if storage.contains(outputs[outer].path, outputs[inner].path):
            raise SettingError(
                f"-{inner} names the folder of -{outer}, or one inside it. Give each its own."
            )


def _warn_of_unused_flags(request: CaptionRequest) -> None:
    """They are not refused, since one command line often serves all parts of a data set."""
    if unused := [f"-{flag}" for flag in _CAPTION_FLAGS if flag in request.given]:
        log.warning(
            "%s has no captions, so the output has only images, and there is no use for %s.",
            request.caption_file,
            " or ".join(unused),
        )


def _saved_vocabulary(
    storage: HadoopStorage, path: str, request: CaptionRequest
) -> Vocabulary | None:
    """Returns the vocabulary of an earlier run, so that a test set gets the ids of training."""
    clear_drafts(storage, path)
    if not storage.exists(path):
        return None
    vocabulary = read_vocabulary(storage, path)
    size = len(vocabulary.words) - 1
    found = f"{display(path)}, which has UNK and {format_count(size, 'word')}"
    fix = "To make a new one, delete it or give another -vocabDir."
    if request.vocabulary_size != ALL_WORDS and size > request.vocabulary_size:
        raise SettingError(
            f"-vocabSize is {request.vocabulary_size}, but the vocabulary is {found}. {fix}"
        )
    if "vocabSize" in request.given and size != request.vocabulary_size:
        log.warning("-vocabSize adds no words to the vocabulary in %s. %s", found, fix)
    else:
        log.info("Using the vocabulary in %s.", found)
    return vocabulary


def _write(
    outputs: Mapping[str, OutputFolder], captions: DataFrame, embedder: Embedder, format: str
) -> None:
    embedded = embed(captions, embedder)
    outputs["embeddingDFDir"].check_format(format, embedded.schema)
    limit_session_batches(embedded)
    # No folder appears until all are written. They then appear in reverse order, so that the ids
    # are never there without their vocabulary.
    with ExitStack() as stack:
        drafts = {flag: stack.enter_context(each.drafting()) for flag, each in outputs.items()}
        if "vocabDir" in drafts:
            assert embedder.vocabulary is not None
            storage = HadoopStorage(captions.sparkSession)
            write_vocabulary(storage, drafts["vocabDir"], embedder.vocabulary)
        if "imageCaptionDFDir" in drafts:
            write_frame(captions, "json", drafts["imageCaptionDFDir"])
        write_frame(embedded, format, drafts["embeddingDFDir"])
        rows = format_count(captions.count(), "row")
    paths = ", ".join(display(each.path) for each in outputs.values())
    log.info("Converted %s, and wrote %s.", rows, paths)
