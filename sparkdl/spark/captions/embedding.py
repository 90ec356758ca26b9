"""Joins rows of files and captions with their images, as the DataFrame that an LRCN net reads."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.data.captions.embedding import Embedder, SourceRow, Survey
from sparkdl.data.captions.vocabulary import Sentences
from sparkdl.errors import SparkdlError, format_count
from sparkdl.logs import log
from sparkdl.spark.captions.arguments import find_input, text_column
from sparkdl.spark.failures import explained
from sparkdl.spark.fields import require_column
from sparkdl.spark.storage import HadoopStorage, escape_pattern
from sparkdl.storage.paths import display, local_path


def find_image_root(storage: HadoopStorage, path: object) -> str:
    root = find_input(storage, "imageRootFolder", path, "folder of images")
    if not storage.is_folder(root):
        raise SparkdlError(f"{display(root)} is a file. Name the folder that holds the images.")
    return root


def embed(frame: DataFrame, embedder: Embedder) -> DataFrame:
    """Checks the rows now. The executors read the images whenever the result is evaluated."""
    with explained("check the images and their captions"):
        rows = _source_rows(frame, embedder)
        survey = _survey(rows, embedder)
        embedded = _with_content(rows, embedder.image_root, F.col("content"))
        values = embedded.rdd.mapPartitions(embedder.embed)
    _report(survey, embedder.caption_length)
    return frame.sparkSession.createDataFrame(
        values, embedding_schema(embedder), verifySchema=False
    )


def embedding_schema(embedder: Embedder) -> T.StructType:
    image = T.ArrayType(T.ByteType()) if embedder.lists_bytes else T.BinaryType()
    data = T.StructType().add("height", "integer").add("width", "integer").add("image", image)
    schema = T.StructType().add("id", "string").add("data", data).add("label", "integer")
    if embedder.vocabulary:
        for name in Sentences._fields:
            schema.add(name, T.ArrayType(T.IntegerType()))
    return schema


def _source_rows(frame: DataFrame, embedder: Embedder) -> DataFrame:
    """Returns the columns of a SourceRow, but for its content."""
    caption = text_column(frame, "caption").values if embedder.vocabulary else F.lit(None)
    return frame.select(
        require_column(frame.schema, "id").values.cast("string").alias("id"),
        text_column(frame, "file").values.alias("file"),
        require_column(frame.schema, "height").try_cast("int").alias("height"),
        require_column(frame.schema, "width").try_cast("int").alias("width"),
        caption.cast("string").alias("caption"),
    )


def _survey(rows: DataFrame, embedder: Embedder) -> Survey:
    # Empty bytes stand for a file's content, so that Spark only lists the files.
    listed = _with_content(rows, embedder.image_root, F.lit(b""))
    return listed.rdd.mapPartitions(embedder.survey).fold(Survey(), Survey.add)


def _with_content(rows: DataFrame, root: str, content: Column) -> DataFrame:
    """Adds the `content` of each row's file, if only Spark can reach it.

    Python reads local files by their names, which needs no listing and no shuffle.
    """
    if local_path(root) is not None:
        return rows.withColumn("content", F.lit(None).cast("binary"))
    session = rows.sparkSession
    folder = HadoopStorage(session).qualified(root).rstrip("/")
    reader = session.read.format("binaryFile").option("recursiveFileLookup", True)
    files = reader.load(escape_pattern(root)).select("path", content.alias("content"))
    # Hadoop's paths have no "./" and no repeated slashes.
    name = F.regexp_replace(F.concat(F.lit("/"), "file"), r"/(\.?/)+", "/")
    placed = rows.withColumn("path", F.concat(F.lit(folder), name))
    return placed.join(files, "path", "left").select(*SourceRow._fields)


def _report(survey: Survey, caption_length: int) -> None:
    counts = survey.counts
    if counts["missing"]:
        rows = format_count(counts["rows"], "row")
        raise SparkdlError(
            f"no image is found for {counts['missing']:,} of {rows}: {survey.missing_example}"
        )
    captions = format_count(counts["rows"], "caption")
    if counts["cut"]:
        log.warning(
            "cut %s of %s to %s. A captionLength of %d would keep them all whole.",
            f"{counts['cut']:,}",
            captions,
            format_count(caption_length - 1, "word"),
            survey.most_words + 1,
        )
    if counts["wordless"]:
        log.warning(
            "there are no words in %s of %s, so their sentences end at once.",
            f"{counts['wordless']:,}",
            captions,
        )
    if counts["unknown"]:
        log.info(
            "The vocabulary lacks %s of the captions' %s, which become UNK.",
            f"{counts['unknown']:,}",
            format_count(counts["words"], "word"),
        )
