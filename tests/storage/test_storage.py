import os
from pathlib import Path

import pytest

from sparkdl.storage.files import Storage
from sparkdl.storage.paths import absolute, contains
from tests.support import refusal


@pytest.mark.parametrize(
    "form", ["{}/a b", "file:{}/a b", "file://{}/a b", "file://{}/a%20b", "file:a b"]
)
def test_forms_of_a_local_path(form):
    Path("a b").touch()
    assert absolute(form.format(os.getcwd())) == os.path.abspath("a b")


def test_other_uris():
    assert absolute("hdfs:///a/b/") == "hdfs:///a/b"
    assert "Give Config a SparkContext" in refusal(Storage().read, "hdfs:///a")
    assert "file:out/m for a relative one" in refusal(absolute, "file://out/m")


def test_the_working_directory_comes_before_the_naming_files_folder():
    Path("conf").mkdir()
    Path("conf/x").touch()
    assert Storage().find("x", "net", "conf/solver") == os.path.abspath("conf/x")
    Path("x").touch()
    assert Storage().find("x", "net", "conf/solver") == os.path.abspath("x")
    assert f"{os.path.abspath('y')} and {os.path.abspath('conf/y')}" in refusal(
        Storage().find, "y", "net", "conf/solver"
    )


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    Storage().publish("out/m", b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert "cannot write out/m: No space left" in refusal(Storage().publish, "out/m", b"new")
    assert [path.read_bytes() for path in Path("out").iterdir()] == [b"old"]


def test_unwritable_places():
    Path("file").touch()
    assert "cannot write file/m: a part of that path" in refusal(Storage().check_writable, "file/m")
    assert "it is a folder" in refusal(Storage().check_file_path, ".")


def test_a_check_for_writing_leaves_nothing_and_names_the_users_path(monkeypatch):
    Storage().check_writable("out/m")
    assert os.listdir("out") == []

    def denied(descriptor):
        raise OSError(13, "Permission denied")

    monkeypatch.setattr(os, "fsync", denied)
    assert refusal(Storage().check_writable, "out/m") == "cannot write out/m: Permission denied."
    assert os.listdir("out") == []


def test_contains_sees_through_links():
    Path("a").mkdir()
    Path("link").symlink_to("a")
    assert contains("link", "a/m")
    assert not contains("a", "ab")
