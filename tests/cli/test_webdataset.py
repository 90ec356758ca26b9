import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sparkdl.spark.storage import HadoopStorage
from tests.cli.test_tools import ORDER, write_odd_photos
from tests.models.caffe.inputs.test_sources import ANIMALS, IMAGES, LABELS, write_folders
from tests.support import float_datum, png, write_datums

pytestmark = pytest.mark.usefixtures("_on_spark")
TO_TARS = "-output tars -outputFormat webdataset"


def members(path="tars/shard-000000.tar"):
    with tarfile.open(path) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar}


def write_rows(ids, labels=None):
    columns = {"id": ids, "data": [png(image) for image in IMAGES[: len(ids)]]}
    if labels:
        columns["label"] = labels
    pq.write_table(pa.table(columns), "rows.parquet")


def test_the_webdataset_library_reads_the_images_and_their_classes(run):
    webdataset = pytest.importorskip("webdataset")
    write_folders()
    run(f"convert -input photos {TO_TARS} -shardSize 40k")
    shards = json.loads(Path("tars/index.json").read_text())["shards"]
    paths = [Path("tars", shard["name"]) for shard in shards]
    assert paths == sorted(Path("tars").glob("*.tar"))
    assert len(paths) > 2
    assert all(path.stat().st_size <= 40 << 10 for path in paths)
    assert sum(shard["samples"] for shard in shards) == len(IMAGES)
    found = list(webdataset.WebDataset(list(map(str, paths)), shardshuffle=False).decode("rgb8"))
    bgr = [each["png"][..., ::-1].transpose(2, 0, 1) for each in found]
    np.testing.assert_equal(bgr, list(IMAGES[ORDER]))
    assert [each["cls"] for each in found] == LABELS[ORDER].tolist()
    assert found[0]["json"] == {"id": f"cat/{ORDER[0]:02d} é.JPG"}
    assert Path("tars/_classes.txt").read_text().split() == ANIMALS


def test_any_id_is_kept_and_none_becomes_a_key(spark, run):
    ids = ["a.b.c", "../up/x.png", "same", "same", "", "é" * 300]
    write_rows(ids)
    told = run("convert -input rows.parquet -output viewfs://test/d/tars -outputFormat webdataset")
    assert "the output has none" in told.err
    found = members(HadoopStorage(spark).local_copy("viewfs://test/d/tars/shard-000000.tar"))
    assert list(found) == [f"{n:09d}.{ending}" for n in range(6) for ending in ("png", "json")]
    assert [json.loads(found[f"{n:09d}.json"])["id"] for n in range(6)] == ids


def test_all_images_get_the_kind_that_most_have(run):
    write_odd_photos()
    assert "stored as jpg" in run(f"convert -input photos {TO_TARS}").err
    files = [content for name, content in members().items() if name.endswith(".jpg")]
    images = [Image.open(io.BytesIO(each)) for each in files]
    assert [(each.format, each.mode, each.size) for each in images] == [("JPEG", "RGB", (8, 9))] * 5
    assert Path("photos/0/d.jpg").read_bytes() in files


@pytest.mark.slow
def test_a_failure_leaves_the_old_output(run):
    write_rows(["a", "b"], [0.0, 1.0])
    run(f"convert -input rows.parquet {TO_TARS}")
    before = members()
    write_rows(["a", "b"], [0.0, 0.5])
    command = f"convert {TO_TARS} -overwrite -input"
    assert "a .cls file holds whole numbers" in run(f"{command} rows.parquet", 1).err
    skipping = f"{command} rows.parquet -onBadRecord skip"
    assert "output's own files" in run(f"{skipping} -mean tars/index.json", 2).err
    write_datums("floats", [float_datum(IMAGES[0] / 7)])
    assert "Write parquet" in run(f"{command} floats", 1).err
    assert members() == before
