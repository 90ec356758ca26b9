import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest
from PIL import Image

from sparkdl import Config
from sparkdl.data.prefetch import Prefetcher
from sparkdl.engine.accelerator import CPU
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.lmdb_file import open_database
from sparkdl.models.caffe.inputs.loader import BatchSource
from sparkdl.models.caffe.inputs.transform import Transform, parts_of
from sparkdl.models.caffe.job_inputs import Inputs
from tests.support import (
    data_layer,
    encoded_datum,
    float_datum,
    images_and_labels,
    memory_layer,
    raw_datum,
    refusal,
    write_blob,
    write_datums,
    write_lmdb,
    write_project,
)

IMAGES, LABELS = images_and_labels(6, (3, 8, 8))
PLAIN = data_layer(transform="")


def open_input(layer, **settings):
    write_project(layer, records=0)
    conf = Config(protoFile="solver.prototxt", **settings)
    return Inputs(conf).open(files_of(conf).train_net(), True).inputs[0]


def read(layer=PLAIN, positions=None, threads=1, **settings):
    """The data and the labels at these positions, or of all the records."""
    net_input = open_input(layer, **settings)
    with closing(BatchSource(net_input, {}, threads)) as source:
        batch = source.batch(positions or range(len(net_input.dataset)))
    return [top.numpy() for top in Transform(net_input.spec, CPU)(parts_of(batch)).values()]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kinds", ["r", "f", "e", "rfe", "er"])
def test_raw_float_and_encoded_records_give_the_same_batch(kinds, threads):
    makers = [{"r": raw_datum, "f": float_datum, "e": encoded_datum}[kind] for kind in kinds] * 6
    write_datums(
        "db", [make(*pair) for make, *pair in zip(makers, IMAGES, LABELS - 1, strict=False)]
    )
    np.testing.assert_equal(read(threads=threads), [IMAGES, LABELS - 1])


@pytest.mark.parametrize("make", [raw_datum, encoded_datum])
def test_random_crops_and_mirrors_follow_the_mean(make):
    mean = np.random.RandomState(0).rand(3, 8, 8).astype(np.float32)
    write_blob("mean", mean[None])
    write_datums("db", [make(IMAGES[0])])
    layer = data_layer(transform='crop_size: 6 mirror: true mean_file: "mean" scale: 0.5')
    data, _ = read(layer, range(400))
    whole = (IMAGES[0] - mean) * 0.5
    crops = [whole[:, y : y + 6, x : x + 6] for y in range(3) for x in range(3)]
    expected = {each.tobytes() for crop in crops for each in (crop, crop[..., ::-1])}
    assert {each.tobytes() for each in data} == expected
    np.testing.assert_array_equal(data, read(layer, range(400))[0])


def test_images_of_mixed_sizes():
    small, large = IMAGES[0], images_and_labels(1, (3, 11, 14))[0][0]
    write_datums("db", [encoded_datum(small), raw_datum(large)])
    message = refusal(read)
    assert 'record "00000001": it is 3 x 11 x 14, but the data layer takes 3 x 8 x 8' in message
    assert "-resize" in message
    cropped, _ = read(data_layer(transform="crop_size: 6", extra="phase: TEST"))
    np.testing.assert_array_equal(cropped, [small[:, 1:7, 1:7], large[:, 2:8, 4:10]])
    resized, _ = read(memory_layer(shape=(3, 5, 4)), resize=True)
    expected = [cv2.resize(each.transpose(1, 2, 0), (4, 5)) for each in (small, large)]
    np.testing.assert_array_equal(resized.transpose(0, 2, 3, 1), expected)
    assert read(resize=True)[0].shape == (2, 3, 8, 8)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_batch_spans_blocks_of_other_shapes_and_kinds(shuffled):
    """All records have as many pixels. The second block's shape differs, and one record's kind."""
    images, labels = images_and_labels(512, (3, 8, 8))
    images = [*images[:128], *images[128:256].reshape(-1, 3, 4, 16), *images[256:]]
    datums = list(map(raw_datum, images, labels))
    datums[260] = float_datum(images[260], labels[260])
    write_datums("db", datums)
    dataset = open_input(PLAIN).dataset
    assert dataset.blocks.records_per_block == 128
    read_records = dataset.open(shuffled)
    for indices in ([500, 3, 127, 384], [127, 128], [5, 259, 261], [400, 260]):
        records = read_records(indices)
        for place, index in enumerate(indices):
            np.testing.assert_array_equal(records.value(0, place), images[index])
            assert records.value(1, place) == labels[index]
            assert records.id_of(place) == f"{index:08d}"


def test_a_memory_layers_channels_convert_encoded_images():
    write_datums("db", [encoded_datum(IMAGES[0, :1]), encoded_datum(IMAGES[1])])
    np.testing.assert_array_equal(read(memory_layer())[0], [IMAGES[0, [0, 0, 0]], IMAGES[1]])
    assert "force_color" in refusal(read)


def test_exif_rotation_applies_only_under_force_color():
    saved, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(saved, "JPEG", exif=exif)
    write_datums("db", [pb.Datum(data=saved.getvalue(), encoded=True)])
    assert read()[0].shape == (1, 3, 4, 8)
    assert read(data_layer(transform="force_color: true"))[0].shape == (1, 3, 8, 4)


def test_pillow_reads_what_opencv_cannot():
    saved = io.BytesIO()
    Image.new("RGB", (2, 2), (1, 2, 3)).save(saved, "TGA")
    write_datums("db", [pb.Datum(data=saved.getvalue())])
    data, _ = read(memory_layer(shape=(3, 2, 2), options="image_encoded: true"))
    assert data[0, :, 0, 0].tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\xff\xd8\xff\xe0 a bare JPEG", "it is not a Caffe Datum"),
        (pb.Datum(data=b"junk", encoded=True), "its bytes are not a whole image file"),
        (pb.Datum(channels=3, height=8, width=8, data=b"x"), "it declares 3 x 8 x 8 but holds 1"),
        (raw_datum(IMAGES[0]).SerializeToString()[:50], "it is not a Caffe Datum"),
    ],
)
def test_a_bad_record_is_named(record, message):
    write_datums("db", [raw_datum(IMAGES[0]), record])
    assert f'db, record "00000001": {message}' in refusal(read, threads=2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (data_layer("gone"), 'the LMDB "gone" does not exist'),
        (data_layer("."), "has no data.mdb"),
        (data_layer("solver.prototxt"), "is not a readable LMDB"),
        (data_layer(batch=0), "batch_size must be 1 or more"),
        (PLAIN.replace("LMDB", "LEVELDB"), "LevelDB is not supported"),
        (data_layer(transform="crop_size: 9"), "smaller than crop_size 9"),
        (data_layer(transform="mean_value: [1, 2]"), "it has 2 mean_value"),
        (data_layer(transform='mean_file: "mean"'), "is 3 x 4 x 4, but the images are 3 x 8 x 8"),
        (data_layer(transform='mean_file: "solver.prototxt"'), "is not a whole .binaryproto"),
        (memory_layer(shape=(1, 8, 8)), "the data layer takes 1 channel"),
        (memory_layer(shape=(3, 9, 9)), "it is 3 x 8 x 8, but the data layer takes 3 x 9 x 9"),
        (memory_layer(options='dataframe_format: "json"'), "applies only to a DataFrame"),
        (memory_layer().replace(".LMDB", ".LMBD"), 'Did you mean "com.yahoo.ml.caffe.LMDB"?'),
        (memory_layer().replace(".LMDB", ".ImageDataFrame"), "only Spark can read DataFrames"),
    ],
)
def test_bad_data_layer(layer, message):
    write_lmdb("db")
    write_blob("mean", np.zeros((1, 3, 4, 4)))
    assert refusal(open_input, layer).startswith('net.prototxt, line 1, layer "data": ')
    assert message in refusal(open_input, layer)


@pytest.mark.skipif(lmdb.__version__.startswith("1."), reason="lmdb 1 opens a database twice")
def test_a_busy_database():
    write_lmdb("db")
    with lmdb.open("db"):
        assert "Call close() on yours" in refusal(open_input, PLAIN)


def test_empty_and_truncated_databases():
    write_datums("empty", [])
    assert "the LMDB empty is empty" in refusal(open_input, data_layer("empty"))
    write_lmdb("db", 200)
    os.truncate("db/data.mdb", Path("db/data.mdb").stat().st_size // 2)
    assert "is truncated" in refusal(open_input, PLAIN)


def test_threads_open_a_database_while_others_let_go_of_it():
    write_lmdb("db", 4)

    def count(_):
        database = open_database("db")
        return database.env.stat()["entries"]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(count, range(4000))) == {4}
    lmdb.open("db").close()


def test_prefetch_is_bounded_and_ends_its_threads(loader_threads):
    write_lmdb("db")
    asked = []
    positions = (asked.append(at) or range(at, at + 2) for at in range(0, 100, 2))
    source = BatchSource(open_input(PLAIN), {}, 2)
    prefetcher = Prefetcher((source.batch(each) for each in positions), depth=3)
    with closing(source), closing(prefetcher) as batches:
        assert next(batches).ids == ["00000000", "00000001"]
        time.sleep(0.1)
        assert len(asked) == 4
    assert loader_threads() == 0
