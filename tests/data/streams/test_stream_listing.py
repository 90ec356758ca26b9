import pytest
from pyarrow import fs

from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.data.streams.formats import own_access
from sparkdl.data.streams.listing import list_files
from sparkdl.data.streams.parquet import is_parquet_name
from sparkdl.errors import SparkdlError


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("data")


def listed(path, access_of=own_access):
    return [file.name for file in list_files([str(path)], access_of, is_parquet_name, "files")]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("_delta_log/0.json", "a Delta table"),
        (".hoodie/hoodie.properties", "a Hudi table"),
        ("_spark_metadata/0", "the output of Structured Streaming"),
    ],
)
def test_no_path_reaches_the_files_of_a_table_with_a_log(tmp_path, log, message):
    write(tmp_path, f"all/t/{log}", "all/t/day=1/h=2/0.parquet", "all/plain/1.parquet")
    (tmp_path / "link").symlink_to(tmp_path / "all/t/day=1")
    inside = ["", "day=1", "day=1/h=2", "day=*", "day=1/*/*", "**/*.parquet", "day=1/h=2/0.parquet"]
    outside = ["all", "all/*/day=1", "all/**/0.parquet", "link"]
    for path in [*(f"all/t/{each}" for each in inside), *outside]:
        with pytest.raises(SparkdlError, match=f"all/t holds {message}"):
            listed(tmp_path / path)
    assert listed(tmp_path / "all/**/1.parquet") == ["plain/1.parquet"]


def test_a_hudi_partition_is_refused_whatever_its_name(tmp_path):
    write(tmp_path, "2020/01/.hoodie_partition_metadata", "2020/01/0.parquet")
    with pytest.raises(SparkdlError, match="holds a partition of a Hudi table"):
        listed(tmp_path / "2020/01/*.parquet")


def test_the_folder_above_a_partition_need_not_be_readable(tmp_path):
    class OnlyThePartition(FileAccess):
        def resolve(self, uri):
            return self, uri

        def get_file_info(self, place):
            if "day=1" not in getattr(place, "base_dir", place):
                raise OSError("ACCESS_DENIED")
            return fs.LocalFileSystem().get_file_info(place)

    write(tmp_path, "day=1/0.parquet")
    assert listed(tmp_path / "day=1", lambda uri: OnlyThePartition()) == ["0.parquet"]


def test_a_file_that_is_being_copied_is_left_out(tmp_path):
    write(tmp_path, "0.parquet", "1.parquet._COPYING_")
    assert listed(tmp_path) == listed(tmp_path / "*") == ["0.parquet"]


def test_an_empty_file_is_refused_if_named_and_else_earns_a_warning(tmp_path, caplog):
    write(tmp_path, "0.parquet")
    (tmp_path / "_SUCCESS").touch()
    listed(tmp_path)
    assert not caplog.text
    (tmp_path / "1.parquet").touch()
    assert listed(tmp_path) == ["0.parquet"]
    assert "1 file of no bytes, which the fit leaves out: 1.parquet" in caplog.text
    with pytest.raises(SparkdlError, match=r"1.parquet has no bytes"):
        listed(tmp_path / "{0..1}.parquet")


def test_a_dangling_link_is_refused_where_it_would_be_read(tmp_path):
    write(tmp_path, "a/0.parquet")
    for name in ("a/1.parquet", "a/README.md", "a/.lock"):
        (tmp_path / name).symlink_to("gone")
    for path in ("", "a", "a/*.parquet", "**/*.parquet", "a/1.parquet", "a/*/2.parquet"):
        with pytest.raises(SparkdlError, match=r"1.parquet is a link to gone"):
            listed(tmp_path / path)
    (tmp_path / "a/1.parquet").unlink()
    assert listed(tmp_path) == ["a/0.parquet"]


def test_patterns_mean_what_they_do_in_hadoop(tmp_path):
    write(tmp_path, "p0", "p1", "p^", "p*")
    assert listed(tmp_path / "p[^0]") == listed(tmp_path / "p[!0]") == ["p*", "p1", "p^"]
    assert listed(tmp_path / "p[0^]") == ["p0", "p^"]
    assert listed(tmp_path / r"p\*") == ["p*"]
