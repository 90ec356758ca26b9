import datetime
import json
import pickle
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from sparkdl import Shards
from sparkdl.data.arrow_types import is_vector
from sparkdl.data.streams import tar_counts
from sparkdl.data.streams.column_types import plain_array, plain_type
from sparkdl.data.streams.stored_files import RetryingFile
from sparkdl.data.streams.streamed_rows import OpenedShards
from sparkdl.data.streams.vectors import STORED_VECTOR, with_dense_vectors
from sparkdl.errors import SparkdlError
from tests.data.streams.files import (
    all_rows,
    index_of,
    numbered_members,
    write_numbered,
    write_parquet,
    write_tar,
)

SAVED = Path(__file__).parents[2] / "fixtures" / "version_1.shards"


def read(path, format="parquet", columns=None):
    return all_rows(index_of(path, format, columns)).to_pydict()


def test_a_file_a_folder_a_pattern_and_a_list(tmp_path):
    for name, number in [("a/00", 0), ("a/01", 1), ("b/02", 2), ("b/c/03", 3)]:
        write_parquet(tmp_path / f"{name}.parquet", {"id": [number]})
    for name in ("_SUCCESS", "a/.00.parquet.crc", "README.md", "_temporary/0.parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not parquet")
    (tmp_path / "a/empty.parquet").touch()
    cases = {
        "": [0, 1, 2, 3],
        "a/01.parquet": [1],
        "*/0?.parquet": [0, 1, 2],
        "**/*.parquet": [0, 1, 2, 3],
        "[b]": [2, 3],
        "a/{00..01}.parquet": [0, 1],
        "{b/c,a}": [3, 0, 1],
    }
    for pattern, expected in cases.items():
        assert read(tmp_path / pattern)["id"] == expected, pattern
    assert read([tmp_path / "b", f"file://{tmp_path}/a"])["id"] == [2, 3, 0, 1]


def test_paths_that_cannot_be_read_are_refused(tmp_path):
    write_parquet(tmp_path / "good/0.parquet", {"id": [0]})
    write_parquet(tmp_path / "empty/0.parquet", {"id": pa.array([], pa.int64())})
    write_parquet(tmp_path / "delta/0.parquet", {"id": [0]})
    write_parquet(tmp_path / "delta/_delta_log/0.checkpoint.parquet", {"id": [0]})
    (tmp_path / "table.csv").write_text("id\n1\n2\n3\n4\n")
    cases = {
        "there is no file or folder": tmp_path / "none",
        "has no parquet files": tmp_path / "good/*.pq",
        "empty has no rows": tmp_path / "empty",
        "holds a Delta table": tmp_path / "delta",
        "table.csv is damaged, or is no parquet file": tmp_path / "table.csv",
        "0.parquet is named twice": [tmp_path / "good", tmp_path / "good/0.parquet"],
        "gs: cannot be streamed": "gs://bucket/data",
    }
    for message, path in cases.items():
        with pytest.raises(SparkdlError, match=message):
            index_of(path)
    with pytest.raises(SparkdlError, match=r'no column "Id". Did you mean "id"'):
        index_of(tmp_path / "good", columns=["Id"])


def test_a_folder_with_training_and_test_files_earns_a_warning(tmp_path, caplog):
    for name in ("train-00000-of-00002", "test-00000-of-00001"):
        write_parquet(tmp_path / f"{name}.parquet", {"id": [0]})
    index_of(tmp_path / "train-*")
    assert not caplog.text
    index_of(tmp_path)
    assert "has both train-00000-of-00002.parquet and test-00000-of-00001" in caplog.text


def test_partition_folders_are_columns(tmp_path):
    write_parquet(tmp_path / "label=3/kind=a%2Fb/day=2020-01-02/w=1/0.parquet", {"id": [0, 1]})
    null = "__HIVE_DEFAULT_PARTITION__"
    write_parquet(tmp_path / f"label={null}/kind=7/day=2020-01-03/w=.5/000000_0", {"id": [2]})
    assert read(tmp_path) == {
        "id": [0, 1, 2],
        "label": [3, 3, None],
        "kind": ["a/b", "a/b", "7"],
        "day": [datetime.date(2020, 1, day) for day in (2, 2, 3)],
        "w": [1.0, 1.0, 0.5],
    }
    assert read(tmp_path / "label=*", columns=["label"]) == {"label": [3, 3, None]}
    write_parquet(tmp_path / "stray.parquet", {"id": [3]})
    with pytest.raises(SparkdlError, match=r"stray.parquet give the columns none"):
        index_of(tmp_path)


def test_validation_files_may_store_the_whole_numbers_of_partition_folders(tmp_path):
    def validation_of(labels):
        write_parquet(tmp_path / "val.parquet", {"id": [1], "label": labels})
        shards = Shards(tmp_path / "train", validation=tmp_path / "val.parquet")
        return all_rows(OpenedShards(shards).columns(None).validation)

    write_parquet(tmp_path / "train/label=3/0.parquet", {"id": [0]})
    assert validation_of([4]).column("label") == pa.array([4], pa.int32())
    with pytest.raises(SparkdlError, match="a number that does not fit int32"):
        validation_of([2**40])
    with pytest.raises(SparkdlError, match=r"val.parquet, but int32 in the training files"):
        validation_of(["a"])


def test_only_the_chosen_columns_are_fetched(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).random(200_000)
    table = {"a.b": np.arange(200_000) % 2, "a": pa.StructArray.from_arrays([noise], ["b"])}
    write_parquet(tmp_path / "0.parquet", table)
    index = index_of(tmp_path, columns=["a.b"])
    sizes = []
    read_bytes = RetryingFile.read
    monkeypatch.setattr(RetryingFile, "read", lambda *a: sizes.append(a[1]) or read_bytes(*a))
    assert all_rows(index).column("a.b").to_pylist() == table["a.b"].tolist()
    assert 0 < sum(sizes) < 200_000


def test_types_that_differ_only_in_their_storage_are_unified(tmp_path):
    required = pa.large_list(pa.field("item", pa.int64(), nullable=False))
    write_parquet(tmp_path / "0.parquet", {"name": ["a"], "tokens": [[1]], "other": [1]})
    names = pa.array(["b"]).dictionary_encode()
    write_parquet(tmp_path / "1.parquet", {"tokens": pa.array([[2]], required), "name": names})
    write_parquet(tmp_path / "2.parquet", {"name": pa.array(["c"], "large_utf8"), "tokens": [None]})
    found = read(tmp_path, columns=["name", "tokens"])
    assert found == {"name": ["a", "b", "c"], "tokens": [[1], [2], None]}
    with pytest.raises(SparkdlError, match=r'1.parquet has no column "other"'):
        index_of(tmp_path)
    write_parquet(tmp_path / "3.parquet", {"name": [1]})
    with pytest.raises(
        SparkdlError, match=r'"name" is int64 in .*3.parquet, but string in .*0.parq'
    ):
        index_of(tmp_path, columns=["name"])


def test_unusual_types_keep_their_values(tmp_path):
    table = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(2, 2, 3)),
        "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32())),
        "words": pa.array([["a", "b"], []], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        "null": pa.nulls(2),
    }
    write_parquet(tmp_path / "0.parquet", table)
    assert read(tmp_path) == pa.table(table).to_pydict()


def test_a_view_of_lists_is_not_cast():
    view = pa.array([[1], [], [2, 3]], pa.list_view(pa.int32()))
    plain = plain_array(view, plain_type(view.type))
    plain.validate(full=True)
    assert plain.to_pylist() == view.to_pylist()


def test_the_size_of_rows_is_estimated_even_where_the_files_are_far_smaller(tmp_path):
    table = {"image": [bytes(5_000)] * 1_000, "pixels": [[0] * 100] * 1_000}
    write_parquet(tmp_path / "0.parquet", table)
    for column in table:
        index = index_of(tmp_path, columns=[column])
        assert 0.7 < index.groups.nbytes.sum() / all_rows(index).nbytes < 1.5


@pytest.mark.parametrize("empty_rows", [16, 10_000])
@pytest.mark.parametrize("store_schema", [False, True])
def test_long_values_that_repeat_count_even_after_short_ones(tmp_path, empty_rows, store_schema):
    codes = pa.array([0] * empty_rows + [1] * 1_000, pa.int32())
    texts = pa.DictionaryArray.from_arrays(codes, ["", "x" * 20_000])
    noise = [np.random.default_rng(row).bytes(200) for row in range(len(texts))]
    write_parquet(tmp_path / "0.parquet", {"a": noise, "b": texts}, store_schema=store_schema)
    index = index_of(tmp_path)
    assert 0.7 < index.groups.nbytes.sum() / all_rows(index).nbytes < 1.5


def test_the_index_is_small_and_its_digest_follows_the_files(tmp_path):
    write_numbered(tmp_path, [1000, 1000], group_rows=2)
    index = index_of(tmp_path)
    assert len(pickle.dumps(index)) < 40 * len(index.groups)
    assert index.digest() == index_of(tmp_path).digest()
    assert index.digest() != index_of(tmp_path, columns=["id"]).digest()
    write_numbered(tmp_path, [1000], group_rows=2)
    assert index.digest() != index_of(tmp_path).digest()


def test_vectors_become_dense_at_any_depth():
    dense = {"type": 1, "values": [1.0, 2.0]}
    sparse = {"type": 0, "size": 3, "indices": [0, 2], "values": [4.0, 5.0]}
    zeros = {"type": 0, "size": 2, "indices": [], "values": []}
    vectors = with_dense_vectors(pa.array([dense, sparse, None, dense, zeros], STORED_VECTOR)[1:])
    assert is_vector(vectors.type)
    assert vectors.to_pylist() == [[4, 0, 5], None, [1, 2], [0, 0]]
    kind = pa.struct({"all": pa.list_(STORED_VECTOR), "named": pa.map_("string", STORED_VECTOR)})
    rows = [{"all": [dense]}, None, {"all": [sparse, dense], "named": [("a", zeros)]}]
    assert with_dense_vectors(pa.array(rows, kind)[1:]).to_pylist() == [
        None,
        {"all": [[4, 0, 5], [1, 2]], "named": [("a", [0, 0])]},
    ]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tars_members_are_grouped_by_key(tmp_path, format, caplog):
    long = "v1.0/" + "é" * 120
    members = [
        ("__meta__/a.txt", b""),
        ("a.JPG", b"\xff"),
        ("._a.JPG", b"of macOS"),
        ("a.cls", "3\r\n".encode("utf-8-sig")),
        ("a.left.txt", "é".encode()),
        ("LICENSE", b""),
        (f"{long}.jpg", b""),
        (f"{long}.json", b'{"x": 1}'),
    ]
    write_tar(tmp_path / "0.tar", members, format=format)
    assert read(tmp_path, "webdataset") == {
        "__key__": ["a", long],
        "jpg": [b"\xff", b""],
        "cls": [3, None],
        "left.txt": ["é", None],
        "json": [None, '{"x": 1}'],
        "image": [b"\xff", b""],
    }
    assert "Reading the headers of 1 tar file" in caplog.text


def test_a_tar_of_the_tar_command(tmp_path):
    (tmp_path / "in").mkdir()
    for name, data in numbered_members(range(3)):
        (tmp_path / "in" / name).write_bytes(data)
    subprocess.run(["tar", "--sort=name", "-cf", "0.tar", "in"], cwd=tmp_path, check=True)
    found = read(tmp_path, "webdataset", ["__key__", "cls"])
    assert found == {"__key__": ["in/000000", "in/000001", "in/000002"], "cls": [0, 1, 2]}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["a.jpg", "b.jpg", "a.txt", "b.txt"], r'"a" are not next to each other .* --sort=name'),
        (["a.jpg", "a.JPG"], 'has the member "a.JPG" twice'),
        (["nothing"], "has no samples"),
    ],
)
def test_a_tar_that_would_be_misread_is_refused(tmp_path, members, message):
    write_tar(tmp_path / "0.tar", [(name, b"\xff") for name in members])
    with pytest.raises(SparkdlError, match=message):
        read(tmp_path, "webdataset")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:4096],
        lambda data: data[: 4096 + 600],
        lambda data: data[:4096] + b"x" * 512 + data[4608:],
        lambda data: data[:4096] + bytes(1024) + data[5120:],
    ],
    ids=["cut at a header", "cut in a member", "overwritten", "zeroed"],
)
def test_damage_in_a_tar_is_not_taken_for_its_end(tmp_path, damage):
    path = tmp_path / "0.tar"
    write_tar(path, numbered_members(range(10)))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SparkdlError, match=r"0.tar is damaged"):
        index_of(tmp_path, "webdataset")


def test_a_member_of_another_type_is_null(tmp_path, caplog):
    write_tar(tmp_path / "0.tar", [("a.cls", b"1"), ("b.cls", b"shirt"), ("b.txt", b"\xff")])
    assert read(tmp_path, "webdataset", ["cls", "txt"]) == {"cls": [1, None], "txt": [None, None]}
    assert 'the ending "cls" that is not a whole number' in caplog.text
    assert 'the ending "txt" that is not UTF-8' in caplog.text


def test_a_tar_whose_tail_is_zeros_earns_a_warning(tmp_path, caplog):
    path = tmp_path / "0.tar"
    write_tar(path, numbered_members(range(20)))
    read(path, "webdataset")
    assert "zeros" not in caplog.text.replace(str(path), "")
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0"))
    index_of(path, "webdataset")
    assert "0.tar ends with 47,104 bytes of zeros" in caplog.text


def test_tars_that_are_taken_for_parquet_suggest_their_format():
    with pytest.raises(SparkdlError, match='format="webdataset"'):
        index_of(SAVED)


def test_a_compressed_tar_is_refused(tmp_path):
    (tmp_path / "0.tar.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(SparkdlError, match=r"0.tar.gz is compressed"):
        index_of(tmp_path, "webdataset")


def saved_with(tmp_path, change):
    folder = shutil.copytree(SAVED, tmp_path / "copy")
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def test_an_index_of_version_1_spares_the_scan(monkeypatch):
    monkeypatch.delattr(tar_counts, "_scan")
    assert read(SAVED, "webdataset")["cls"] == [0, 1, 2, 3, 4]
    assert index_of(SAVED, "webdataset").groups.rows.tolist() == [2, 1, 2]


def test_an_index_of_other_tars_or_of_another_tool_is_passed_over(tmp_path):
    folder = saved_with(tmp_path, lambda index: index["shards"][1].update(bytes=5, samples=1))
    assert read(folder, "webdataset")["cls"] == [0, 1, 2, 3, 4]
    (folder / "index.json").write_text('{"version": 2, "shards": [{"samples": 1}]}')
    assert read(folder, "webdataset")["cls"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("samples", [1, 3])
def test_an_index_that_miscounts_is_refused(tmp_path, samples):
    folder = saved_with(tmp_path, lambda index: index["shards"][1].update(samples=samples))
    with pytest.raises(SparkdlError, match=r"000001.tar has other samples than the index.json"):
        read(folder, "webdataset")


def test_a_folder_must_have_the_tars_of_its_index(tmp_path):
    folder = saved_with(tmp_path, lambda index: None)
    next(folder.glob("*000001.tar")).unlink()
    for path in (folder, tmp_path):
        with pytest.raises(SparkdlError, match=r"000001.tar should be there by the index.json"):
            index_of(path, "webdataset")
    for path in (folder / "*.tar", sorted(folder.glob("*.tar"))):
        assert read(path, "webdataset")["cls"] == [0, 1, 2]


def test_a_newer_index_is_refused(tmp_path):
    folder = saved_with(tmp_path, lambda index: index.update(version=2))
    with pytest.raises(SparkdlError, match=r"index.json has version 2.*Upgrade sparkdl"):
        index_of(folder, "webdataset")
