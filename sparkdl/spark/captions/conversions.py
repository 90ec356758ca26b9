"""`DFConversions`: from COCO's JSON to the rows of an LRCN net, and from ids back to captions."""

import math
import os
from functools import partial
from typing import Any

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkdl.config.settings import positive, text
from sparkdl.data.captions.coco import read_coco
from sparkdl.data.captions.embedding import Embedder
from sparkdl.data.captions.settings import caption_length
from sparkdl.data.captions.vocabulary import Vocabulary
from sparkdl.errors import SettingError, SparkdlError, located
from sparkdl.spark.captions.arguments import check_frame, checked, classic_session, find_input
from sparkdl.spark.captions.embedding import embed, find_image_root
from sparkdl.spark.captions.vocab import Vocab, vocabulary_of
from sparkdl.spark.fields import Field, is_vector_type, look_up, require_column
from sparkdl.spark.storage import HadoopStorage

_COCO_SCHEMA = "id long, height int, width int, file string, url string, caption string"
#: A partition travels inside its task, whose size Spark limits.
_MOST_PARTITION_ROWS = 4000


class DFConversions:
    """Prepares images and their captions for LRCN nets."""

    def __init__(self, sc: SparkContext | SparkSession) -> None:
        self._session = classic_session(sc, "DFConversions")
        self._storage = HadoopStorage(self._session)

    def Coco2ImageCaptionFile(self, src: str | os.PathLike[str], clusterSize: int) -> DataFrame:
        """Reads COCO's JSON as id, height, width, file, url and, if it has any, caption.

        With captions, each is a row and has its own id. There are `clusterSize` partitions or more.
        """
        least_partitions = checked("clusterSize", clusterSize, positive)
        rows = read_coco(self._storage, find_input(self._storage, "src", src, "COCO file"))
        partitions = max(least_partitions, math.ceil(len(rows) / _MOST_PARTITION_ROWS))
        values = self._session.sparkContext.parallelize(list(map(tuple, rows)), partitions)
        frame = self._session.createDataFrame(values, _COCO_SCHEMA, verifySchema=False)
        return frame.drop("caption") if rows[0].caption is None else frame

    def Image2Embedding(
        self, imageRootFolder: str | os.PathLike[str], imageCaptionDF: DataFrame
    ) -> DataFrame:
        """Returns id, data and label. `data` is a struct of height, width and the image's file."""
        check_frame("imageCaptionDF", imageCaptionDF)
        embedder = Embedder(image_root=find_image_root(self._storage, imageRootFolder))
        return embed(imageCaptionDF, embedder)

    def ImageCaption2Embedding(
        self,
        imageRootFolder: str | os.PathLike[str],
        imageCaptionDF: DataFrame,
        vocab: Vocab,
        captionLength: int,
    ) -> DataFrame:
        """Adds input_sentence, cont_sentence and target_sentence to what Image2Embedding gives.

        Each has `captionLength` ids, so a caption keeps one word fewer than that.
        """
        check_frame("imageCaptionDF", imageCaptionDF)
        embedder = Embedder(
            image_root=find_image_root(self._storage, imageRootFolder),
            vocabulary=vocabulary_of(vocab),
            caption_length=checked("captionLength", captionLength, caption_length),
        )
        return embed(imageCaptionDF, embedder)

    def Embedding2Caption(
        self, embeddingDF: DataFrame, vocab: Vocab, embeddingColumn: str, captionColumn: str
    ) -> DataFrame:
        """Returns id, and the words of the ids in `embeddingColumn` as `captionColumn`."""
        check_frame("embeddingDF", embeddingDF)
        if checked("captionColumn", captionColumn, text).lower() in ("", "id"):
            raise SettingError('captionColumn needs a name other than "id", such as "prediction".')
        word_ids = _word_ids(embeddingDF.schema, checked("embeddingColumn", embeddingColumn, text))
        row_id = _row_id(embeddingDF.schema)
        decode = partial(_decode, vocabulary_of(vocab), word_ids.name)
        caption = F.udf(decode, T.StringType(), useArrow=False)(row_id.values, word_ids.values)
        return embeddingDF.select(row_id.values.alias("id"), caption.alias(captionColumn))


def _row_id(schema: T.StructType) -> Field:
    """Features have the rows' ids under another name."""
    return look_up(schema, "id") or look_up(schema, "SampleID") or require_column(schema, "id")


def _word_ids(schema: T.StructType, name: str) -> Field:
    found = require_column(schema, name)
    kind = found.dataType
    is_numbers = isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.NumericType)
    if not (is_numbers or is_vector_type(kind)):
        raise SparkdlError(
            f'the column "{found.name}" holds {kind.simpleString()}, but embeddingColumn must name '
            'an array of words\' ids, such as "target_sentence".'
        )
    return found


def _decode(vocabulary: Vocabulary, column_name: str, row_id: object, ids: Any) -> str | None:
    if ids is None:
        return None
    with located(f'the column "{column_name}", in the row of {row_id}'):
        return vocabulary.caption_of(ids if isinstance(ids, list) else ids.toArray())
