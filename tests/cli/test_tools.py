import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sparkdl import Net
from sparkdl.models.caffe.formats.blobs import parse_blob_file
from sparkdl.models.caffe.inputs.lmdb import index_database
from tests.models.caffe.inputs.test_batches import read
from tests.models.caffe.inputs.test_sources import ANIMALS, IMAGES, LABELS, write_folders
from tests.parity.solvers import train_with_caffe
from tests.support import (
    BODY,
    data_layer,
    input_layer,
    make_solver,
    write_blob,
    write_images,
    write_project,
)

ORDER = LABELS.argsort(kind="stable")
DEPLOY = input_layer("data", 1, 3, 8, 8) + BODY.partition('layer { name: "loss"')[0]


def stored(path):
    return read(data_layer(path, transform=""))


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.slow
def test_records_survive_a_trip_through_every_format(run):
    write_folders()
    run("convert -imageRoot photos -output viewfs://test/d/trip -outputFormat parquet -mean mean")
    run("convert -input viewfs://test/d/trip -output seq -outputFormat sequence -encoding raw")
    run("convert -input seq -output viewfs://test/d/trip_db -outputFormat lmdb")
    run("convert -input viewfs://test/d/trip_db -output db -outputFormat lmdb -encoding png")
    np.testing.assert_equal(stored("db"), [IMAGES[ORDER], LABELS[ORDER]])
    assert Path("db/_classes.txt").read_text().split() == ANIMALS
    assert index_database("db").sample().id_of(0) == f"00000000_cat/{ORDER[0]:02d} é.JPG"
    np.testing.assert_allclose(
        parse_blob_file(Path("mean").read_bytes(), "")[0], IMAGES.mean(0), 1e-6
    )


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.slow
def test_shuffling_resizing_and_failures(run):
    write_folders()
    Path("photos/cat/broken.jpg").write_text("junk")
    write_images("photos", [IMAGES[0, :, :5]], ["dog/small.png"])
    command = "convert -input photos -output db -outputFormat lmdb -shuffle -mean db/mean"
    assert 'record "cat/broken.jpg"' in run(command + " -resize 4", 1).err
    assert "Add -resize" in run(command + " -onBadRecord skip", 1).err
    assert [path.name for path in Path().iterdir()] == ["photos"]
    assert "skipped 1 bad record" in run(command + " -onBadRecord skip -resize 4x6 -gray").err
    data, labels = stored("db")
    assert data.shape == (30, 1, 4, 6)
    assert labels.tolist() != sorted(labels) == sorted([*LABELS, 1])
    np.testing.assert_allclose(
        parse_blob_file(Path("db/mean").read_bytes(), "")[0], data.mean(0), 1e-6
    )
    assert "exists already" in run(command, 1).err
    assert "replace images" in run(command.replace(" db", " photos/cat") + " -overwrite", 1).err
    assert "cat/broken.jpg" in run("convert -input photos -output x -outputFormat lmdb", 1).err
    assert (
        "would replace photos"
        in run("convert -input photos -output photos -outputFormat lmdb -overwrite", 1).err
    )


def write_odd_photos():
    Path("photos/0").mkdir(parents=True)
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (9, 8)).save("photos/0/turned.jpg", exif=exif)
    for mode, name in (("L", "a.jpg"), ("RGBA", "b.png"), ("P", "c.gif"), ("RGB", "d.jpg")):
        Image.new(mode, (8, 9)).save(f"photos/0/{name}")


@pytest.mark.usefixtures("_on_spark")
def test_an_lmdb_gets_upright_colour_images(run):
    write_odd_photos()
    run("convert -input photos -output db -outputFormat lmdb")
    assert stored("db")[0].shape == (5, 3, 9, 8)


@pytest.mark.usefixtures("_on_spark")
def test_real_caffe_trains_on_the_lmdb_and_the_mean(caffe, run):
    write_odd_photos()
    run("convert -input photos -output db -outputFormat lmdb -mean mean")
    write_project(data_layer(transform='mean_file: "mean"'))
    assert "Optimization Done" in train_with_caffe(caffe)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("convert -output x -outputFormat lmdb", "-input is missing"),
        ("convert -input x -output y", "give both -output and -outputFormat"),
        ("convert -input x -output y -outputFormat lmbd", 'Did you mean "lmdb"?'),
        ("convert -input x -output y -outputFormat lmdb -shardSize 9m", "-shardSize is for"),
        ("convert -input x -output y -outputFormat webdataset -encoding raw", "-encoding png"),
        ("convert -input x -output y -outputFormat webdataset -shardSize 9", "with its unit"),
        ("convert -input x -mean m -resize big", "a size such as 256"),
        ("predict -net n -input x", "-model is missing"),
        ("predict -net n -model m -input x -topk 1", 'Did you mean "-topK"?'),
    ],
)
def test_bad_flags(run, line, expected):
    assert expected in run(line, 2).err


@pytest.fixture
def trained():
    write_folders()
    write_project(records=0, max_iter=40, base_lr=0.02)
    make_solver(imageRoot="photos", modelPath="m").solve()
    Path("deploy.prototxt").write_text(DEPLOY)
    return Net("deploy.prototxt", "m")({"data": (IMAGES[ORDER] - 100.0) * 0.01})["ip"].detach()


PREDICT = "predict -net deploy.prototxt -model m -mean 100 -scale 1/100 -topK 2"


def test_predict_prints_a_table_or_writes_csv(run, trained):
    header, *rows = run(f"{PREDICT} -input photos").out.splitlines()
    assert header.split() == ["path", "class1", "score1", "class2", "score2"]
    assert [row.split()[2] for row in rows] == [ANIMALS[label] for label in LABELS[ORDER]]
    Path("names.txt").write_bytes("=cat\r\n007\r\nému\r\n".encode("utf-16"))
    run(f"{PREDICT} -input photos -classes names.txt -output out/o.csv")
    table = list(csv.DictReader(io.StringIO(Path("out/o.csv").read_text("utf-8-sig"))))
    assert {row["class1"] for row in table} == {"'=cat", "'007", "ému"}
    np.testing.assert_allclose([float(row["score1"]) for row in table], trained.max(1)[0], 1e-4)
    assert "exists already" in run(f"{PREDICT} -input photos -output out/o.csv", 1).err
    Path("names.txt").write_text("a\nb")
    assert (
        "2 class names, but the net gives 3"
        in run(f"{PREDICT} -input photos -classes names.txt", 1).err
    )


def test_predict_takes_one_photo_a_training_net_and_a_larger_mean(run, trained):
    photo = min(Path("photos/cat").iterdir())
    write_project(data_layer("gone"), records=0)
    assert "Give a deploy net" in run(f"predict -net net.prototxt -model m -input '{photo}'", 1).err
    write_project()
    shown = run(f"predict -net net.prototxt -model m -input '{photo}' -topK 1").out
    assert shown.split()[-2:] == ["cat", f"{trained[0].softmax(0).max():.4f}"]
    write_blob("mean", np.full((1, 3, 10, 10), 100))
    assert run(f"{PREDICT} -mean mean -input '{photo}'").out.split()[-4] == "cat"
    write_blob("mean", np.full((1, 3, 4, 4), 100))
    assert (
        "is 3 x 4 x 4, but the images are 3 x 8 x 8"
        in run(f"{PREDICT} -mean mean -input photos", 1).err
    )


@pytest.mark.usefixtures("_on_spark")
def test_predict_on_spark(spark, run, trained):
    run("convert -input photos -output rows -outputFormat parquet")
    run(f"{PREDICT} -input rows -output o.parquet")
    rows = sorted(spark.read.parquet(str(Path("o.parquet").absolute())).collect())
    assert [row.classes[0] for row in rows] == [ANIMALS[label] for label in LABELS[ORDER]]
    np.testing.assert_allclose([row.scores for row in rows], trained.topk(2)[0], atol=1e-4)
