"""`sparkdl captions`: makes the DataFrame and the vocabulary of an LRCN net from a COCO file.

Spark is imported late, so that -help and a bad flag are answered at once.
"""

import posixpath
from collections.abc import Sequence

from sparkdl.cli.options import ToolFlags
from sparkdl.config import given_settings
from sparkdl.config.settings import Setting, boolean, positive, text
from sparkdl.data.captions.settings import caption_length, vocabulary_size
from sparkdl.data.captions.vocabulary import ALL_WORDS
from sparkdl.errors import SettingError


class Flags(ToolFlags):
    """sparkdl captions -captionFile JSON -imageRoot DIR -output DIR -vocabDir A -embeddingDFDir B

    Writes the images of a COCO file with their captions as words' ids, for an LRCN net.
    """

    required = ("captionFile", "imageRoot", "embeddingDFDir")

    # fmt: off
    captionFile = Setting("captionFile", text, "", "The JSON file, in COCO's format.", "FILE")
    imageRoot = Setting("imageRoot", text, "", "The folder that holds its images.", "DIR")
    output = Setting("output", text, "output", "The folder that holds the next three.", "DIR")
    embeddingDFDir = Setting(
        "embeddingDFDir", text, "", "The folder to write the images and their ids to.", "NAME")
    vocabDir = Setting(
        "vocabDir", text, "", "The vocabulary's folder. One that exists is used.", "NAME")
    imageCaptionDFDir = Setting(
        "imageCaptionDFDir", text, "", "Also write the files and captions here, as JSON.", "NAME")
    outputFormat = Setting(
        "outputFormat", text, "",
        "The Spark format of -embeddingDFDir. By default: parquet if it ends so, or json.",
        "FORMAT")
    captionLength = Setting(
        "captionLength", caption_length, 20,
        "The ids in a sentence, which is one more than its words. The default is 20.", "N")
    vocabSize = Setting(
        "vocabSize", vocabulary_size, ALL_WORDS,
        "The most words to keep, beside UNK. The default is -1, which keeps all.", "N")
    clusterSize = Setting[int | None](
        "clusterSize", positive, None,
        "The fewest partitions. The default is one for each of Spark's cores.", "N")
    overwrite = Setting(
        "overwrite", boolean, False, "Replace the DataFrames' folders, but never -vocabDir.")
    # fmt: on

    @property
    def format(self) -> str:
        ends_in_parquet = self.embeddingDFDir.rstrip("/").lower().endswith(".parquet")
        return self.outputFormat or ("parquet" if ends_in_parquet else "json")


def run(args: Sequence[str]) -> None:
    flags = Flags(args)
    names = ("embeddingDFDir", "vocabDir", "imageCaptionDFDir")
    folders = {name: _folder(flags, name) for name in names if getattr(flags, name)}
    from sparkdl.spark.captions.converter import CaptionRequest, convert_captions
    from sparkdl.spark.startup import command_session

    request = CaptionRequest(
        caption_file=flags.captionFile,
        image_root=flags.imageRoot,
        folders=folders,
        format=flags.format,
        caption_length=flags.captionLength,
        vocabulary_size=flags.vocabSize,
        partitions=flags.clusterSize,
        overwrite=flags.overwrite,
        given=frozenset(given_settings(flags)),
    )
    with command_session(flags.master, 1, flags.verbose) as session:
        convert_captions(session, request)


def _folder(flags: Flags, flag: str) -> str:
    """CaffeOnSpark joins the two as text, so the slash between them may be on either."""
    given = getattr(flags, flag)
    name = posixpath.normpath(given.lstrip("/"))
    if name.split("/")[0] in (".", "..") or ":/" in given:
        raise SettingError(f'-{flag} must name a folder under -output, not "{given}".')
    return posixpath.join(flags.output, name)
