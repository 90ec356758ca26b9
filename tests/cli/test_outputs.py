"""No command replaces what it reads, and a failed one leaves nothing behind."""

import os
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkdl.spark import outputs
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import temporary_sibling
from tests.models.caffe.inputs.test_sources import IMAGES, LABELS, hdf5_layer, write_folders
from tests.models.caffe.test_protection import contents
from tests.support import (
    data_layer,
    make_solver,
    memory_layer,
    png,
    write_blob,
    write_lmdb,
    write_project,
)

FEATURES = "-conf solver.prototxt -model m -features ip -outputFormat parquet -overwrite"
PREDICT = "predict -net net.prototxt -model m -overwrite"


@pytest.fixture(autouse=True)
def _trained():
    write_project(max_iter=1, snapshot_after_train="false")
    make_solver(modelPath="m").solve()


def write_rows(folder):
    Path(folder).mkdir(parents=True)
    table = pa.table({"data": list(map(png, IMAGES)), "label": LABELS})
    pq.write_table(table, f"{folder}/rows.parquet")


def read_from(source):
    write_project(memory_layer(source, reader="com.yahoo.ml.caffe.ImageDataFrame"))


def assert_refused(run, line):
    before = contents()
    (message,) = run(line, 1).err.splitlines()[-1:]
    assert "would replace" in message
    assert contents() == before


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("rows/day*", "rows/day=2"),
        ("rows/day=[12]", "rows"),
        ("rows/{day=1,day=2}/*.parquet", "rows/day=2"),
        ("rows/day*", "rows/day=2/features"),
        ("rows", "rows/day=2"),
        ("rows", "rows/new"),
        ("rows/day*", "link/day=3"),
        ("rows/day*", "rows/day=3/features"),
        ("rows/*/*.parquet", "rows/day=2/more.parquet"),
        ("rows", "link/day=2"),
        ("link/day=2", "rows"),
        ("rows/day=2", "file://{}/rows/./day=1/../day=2/"),
        ("farm", "rows/day=2"),
        ("farm/linked", "farm"),
    ],
)
def test_features_never_replace_a_part_of_their_source(run, source, output):
    write_rows("rows/day=1")
    write_rows("rows/day=2")
    os.symlink("rows", "link")
    Path("farm/linked").mkdir(parents=True)
    os.symlink("../../rows/day=2/rows.parquet", "farm/linked/rows.parquet")
    read_from("farm/*" if source == "farm" else source)
    assert_refused(run, f"{FEATURES} -output {output.format(os.getcwd())}")


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.slow
def test_an_output_beside_the_source_is_written_and_replaced(run):
    write_rows("rows/day1")
    read_from("rows/day*")
    for _ in range(2):
        assert "features of 29 records" in run(f"{FEATURES} -output rows/features").err


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.slow
def test_the_tools_read_patterns_of_tables(run):
    for name in ("day1", "day2", "other"):
        write_rows(f"rows/{name}")
    assert "Wrote 58 records" in run("convert -input rows/day* -output o -outputFormat lmdb").err
    assert "classes of 58 images" in run(f"{PREDICT} -input rows/day*/* -output o.csv").err
    assert_refused(run, "convert -input rows/day* -output rows/day2 -outputFormat lmdb -overwrite")
    write_folders()
    assert "Name the folder of the images" in run(f"{PREDICT} -input photos/*/*", 1).err


@pytest.mark.usefixtures("_on_spark")
def test_a_folder_with_brackets_in_its_name_is_no_pattern(run):
    write_rows("set[1]")
    write_rows("set1/more")
    write_rows("set1/still more")
    read_from("set[1]")
    assert "features of 29 records" in run(f"{FEATURES} -output out").err


@pytest.fixture
def default_file_system(spark):
    settings = spark.sparkContext._jsc.hadoopConfiguration()
    before = settings.get("fs.defaultFS")
    settings.set("fs.defaultFS", "viewfs://test/")
    yield HadoopStorage(spark)
    settings.set("fs.defaultFS", before)


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize("output", ["/d/job", "viewfs://test/d//job/", "viewfs:/d/x/../job", None])
def test_any_form_of_a_uri_names_the_same_folder(run, default_file_system, output):
    storage = default_file_system
    storage.publish("viewfs:///d/job/m", Path("m").read_bytes())
    system, path = storage._open("viewfs:///d/job")
    behind_the_mount = system.resolvePath(path).toString()
    line = FEATURES.replace("-model m", "-model viewfs:///d/job/m")
    assert_refused(run, f"{line} -output {output or behind_the_mount}")
    assert storage.exists("viewfs:///d/job/m")


def test_ports_and_other_names_of_a_host_do_not_hide_a_folder(spark):
    """Comparing these makes no connection."""
    storage = HadoopStorage(spark)
    assert storage.contains("hdfs://LOCALHOST/job", "hdfs://127.0.0.1:8020/job/m")
    assert not storage.contains("hdfs://127.0.0.2/job", "hdfs://127.0.0.1/job/m")
    assert not storage.contains("hdfs://localhost/job", "hdfs://localhost/jobs")
    assert not storage.contains("hdfs://localhost/job", "/job/m")


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize(
    "line",
    [
        "convert -input rows -output rows/day=2 -outputFormat parquet -overwrite",
        "convert -input rows -mean rows/day=2/rows.parquet -overwrite",
        "convert -input db -mean db/data.mdb -overwrite",
        "convert -input db/data.mdb -output link -outputFormat lmdb -overwrite",
        f"{PREDICT} -input rows -output rows/day=2 -outputFormat parquet",
        f"{PREDICT} -input db -output link/data.mdb",
        f"{PREDICT} -input db -output means/mean",
        f"{PREDICT} -input db -output means -outputFormat json",
        f"{PREDICT} -input db -output m.classes.txt",
        "export -net net.prototxt -model m -output link/../m -outputFormat torch -overwrite",
        "export -net net.prototxt -model m -output alias.pt2 -overwrite",
        "-conf solver.prototxt -model m -test -output db/data.mdb",
        "-conf solver.prototxt -model m -test -output m.classes.txt",
    ],
)
def test_no_tool_replaces_what_it_reads(run, line):
    write_rows("rows/day=2")
    os.symlink("db", "link")
    os.symlink("m", "alias.pt2")
    Path("m.classes.txt").write_text("a\nb\nc\n")
    Path("means").mkdir()
    write_blob("means/mean", IMAGES[:1])
    write_project(data_layer(transform='mean_file: "means/mean"'))
    assert_refused(run, line)


@pytest.mark.usefixtures("_on_spark")
def test_the_files_in_an_hdf5_list_are_inputs(run):
    write_project(hdf5_layer())
    Path("store").mkdir()
    Path("a.h5").rename("store/a.h5")
    Path("files.txt").write_text("store/a.h5\n")
    assert_refused(run, f"{FEATURES} -output store")


@pytest.mark.usefixtures("_on_spark")
def test_outputs_may_lie_among_images_and_in_an_lmdbs_folder(run):
    write_folders()
    for _ in range(2):
        run(f"{PREDICT} -input photos -output photos/classes.csv")
        run("convert -input db -mean db/mean -overwrite")
    assert len(Path("photos/classes.csv").read_text().splitlines()) == 30
    assert Path("db/mean").exists()


@pytest.mark.usefixtures("_on_spark")
@pytest.mark.parametrize(
    "line",
    [
        f"{FEATURES} -output out",
        "convert -input db -output out -outputFormat lmdb",
        f"{PREDICT} -input db -output out",
    ],
)
def test_a_rerun_clears_the_drafts_of_a_killed_run(run, line):
    Storage().publish(f"{temporary_sibling('out')}/draft/_temporary/part", b"partial")
    run(line)
    assert not list(Path().glob(".sparkdl-*"))


@pytest.fixture
def _small_disk():
    """The folder `small`, which holds 256 KiB."""
    small = Path("small").absolute()
    small.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "none", small]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("only root can mount a small disk")
    yield
    subprocess.run(["umount", "--lazy", small], check=True)


@pytest.mark.usefixtures("_on_spark", "_small_disk")
@pytest.mark.parametrize(
    ("line", "executors_write"),
    [
        ("convert -input large -outputFormat lmdb", True),
        ("convert -input large -outputFormat parquet", True),
        ("convert -input large -outputFormat sequence", True),
        ("-conf solver.prototxt -model m -features conv -outputFormat json", True),
        ("-conf solver.prototxt -model m -features conv -outputFormat parquet", True),
        ("-conf solver.prototxt -model m -features conv -outputFormat json", False),
        ("-conf solver.prototxt -model m -features conv -outputFormat parquet", False),
    ],
)
def test_a_full_disk_gets_one_message(run, monkeypatch, line, executors_write):
    write_lmdb("large", 100, (3, 48, 48))
    write_project(data_layer("large", batch=20))
    if "-features" in line:
        Path("net.prototxt").write_text(
            Path("net.prototxt").read_text().partition('layer { name: "relu"')[0]
        )
    monkeypatch.setattr(outputs, "shares_folder", lambda *_: executors_write)
    Storage().publish("small/out/old", b"old")
    shown = run(f"{line} -output small/out -overwrite", 1).err
    (error,) = shown[shown.index("Error") :].splitlines()
    assert error.startswith("Error: cannot write small/out: No space left on device.")
    assert sorted(map(str, Path("small").rglob("*"))) == ["small/out", "small/out/old"]
