from pathlib import Path

import numpy as np
import pytest

from sparkdl.errors import SparkdlError
from sparkdl.gang.failures import RetryableError
from sparkdl.models.caffe.formats.sequence_keys import Key, serialize_key
from sparkdl.spark.failures import explained
from sparkdl.spark.sequence_files import SequenceFiles
from tests.support import refusal

IO = "org.apache.hadoop.io."
OUTPUT = "mapreduce.output.fileoutputformat.compress"


def write(spark, name, pairs, settings=None, key_class="BytesWritable"):
    path = str(Path(name).absolute())
    spark.sparkContext.parallelize(pairs, 1).saveAsHadoopFile(
        path,
        "org.apache.hadoop.mapred.SequenceFileOutputFormat",
        keyClass=IO + key_class,
        valueClass=IO + "BytesWritable",
        conf=settings,
    )
    return path


def as_tuples(frame):
    rows = frame.collect()
    return [(*row[:-1], None if row.data is None else bytes(row.data)) for row in rows]


@pytest.mark.parametrize(
    ("form", "codec"),
    [
        ("NONE", None),
        ("RECORD", "DefaultCodec"),
        ("RECORD", "SnappyCodec"),
        ("RECORD", "BZip2Codec"),
        ("BLOCK", "DefaultCodec"),
        ("BLOCK", "BZip2Codec"),
    ],
)
def test_each_record_is_read_once_in_any_compression(spark, form, codec):
    random = np.random.default_rng(0)
    sizes = [20_000, 0, *random.integers(1, 5000, 118)]
    records = [
        (*Key(f"é{row}", str(row % 3), 3, row % 5, 2, row % 2 == 0), random.bytes(size))
        for row, size in enumerate(sizes)
    ]
    pairs = [(bytearray(serialize_key(Key(*key))), bytearray(data)) for *key, data in records]
    settings = {f"{OUTPUT}.type": form, "io.seqfile.compress.blocksize": "30000"}
    if codec:
        settings |= {OUTPUT: "true", f"{OUTPUT}.codec": f"{IO}compress.{codec}"}
    path = write(spark, "records", pairs, settings)
    assert (codec or "").encode() in Path(path, "part-00000").read_bytes()[:200]
    Path(path, "part-00001").touch()
    files = SequenceFiles(spark, f"file:{path}", skips_bad_records=False)
    assert files.records().rdd.getNumPartitions() == 2
    assert as_tuples(files.records()) == records
    assert as_tuples(files.first(3)) == records[:3]


def test_a_key_of_another_kind_makes_a_bad_record(spark):
    good = (bytearray(serialize_key(Key("a", "1"))), bytearray(b"image"))
    write(spark, "all/1", [good, (bytearray(b"junk"), bytearray(b"image"))])
    uri = f"file:{Path('all').absolute()}/*"
    found = as_tuples(SequenceFiles(spark, uri, skips_bad_records=True).records())
    assert found == [(*Key("a", "1"), b"image"), (*Key("2 of split 1", "0"), None)]

    strict = SequenceFiles(spark, uri, skips_bad_records=False)

    def read():
        with explained("read"):
            strict.records().coalesce(1).collect()

    assert "its key is not one of CaffeOnSpark's" in refusal(read)
    assert "record 2 of split 1: its key is not" in refusal(strict.first, 2)


@pytest.mark.parametrize("form", ["NONE", "BLOCK"])
def test_a_file_that_has_been_cut_short_is_not_taken_for_a_lost_worker(spark, form):
    image = bytearray(np.random.default_rng(0).bytes(3000))
    pairs = [(bytearray(serialize_key(Key(str(row), "1"))), image) for row in range(10)]
    settings = {f"{OUTPUT}.type": form, OUTPUT: str(form != "NONE").lower()}
    path = write(spark, "records", pairs, settings)
    Path(path, ".part-00000.crc").unlink()
    part = Path(path, "part-00000")
    part.write_bytes(part.read_bytes()[:-1000])

    with pytest.raises(SparkdlError, match="has been cut short") as raised, explained("read"):
        SequenceFiles(spark, f"file:{path}", skips_bad_records=True).records().collect()
    assert not isinstance(raised.value, RetryableError)


def test_a_file_of_other_classes_is_refused(spark):
    path = write(spark, "numbered", [(7, bytearray(b"image"))], key_class="IntWritable")
    message = refusal(SequenceFiles(spark, f"file:{path}", skips_bad_records=False).first, 2)
    assert "numbered" in message
    assert "is not one of CaffeOnSpark's" in message
