"""What libhdfs is started with. scripts/check-hadoop runs the real library."""

import os
from pathlib import Path

import pytest

from sparkdl.data.streams import libhdfs
from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.data.streams.libhdfs import libhdfs_environment
from tests.support import refusal


def made(path, text=""):
    (file := Path(path).absolute()).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)
    return file


@pytest.fixture(autouse=True)
def _node(monkeypatch, tmp_path):
    """A host whose PATH has Java, and whose HADOOP_HOME has the library."""
    for name in list(os.environ):
        if name.startswith(("HADOOP_", "ARROW_", "LIBHDFS_", "CLASSPATH", "JAVA_HOME", "LD_LIB")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(libhdfs, "_SYSTEM_FOLDERS", ())
    monkeypatch.setattr(libhdfs, "_connections", {})
    monkeypatch.setattr(libhdfs, "_java_process", None)
    made(f"hadoop/lib/native/{libhdfs._LIBRARY}")
    monkeypatch.setenv("PATH", str(made("jdk/bin/java").parent))
    monkeypatch.setenv("HADOOP_HOME", str(tmp_path / "hadoop"))


def class_path():
    return [os.path.relpath(each) for each in libhdfs_environment()["CLASSPATH"].split(os.pathsep)]


def test_a_container_keeps_its_own_class_path(monkeypatch):
    made("libs[1]/hadoop-client-api-3.jar")
    made("libs[1]/notes.txt")
    monkeypatch.setenv("CLASSPATH", "conf:libs[1]/*")
    assert class_path() == ["conf", "libs[1]/hadoop-client-api-3.jar"]


def test_an_installed_hadoop_is_found_by_its_command(monkeypatch):
    made("share/hadoop-hdfs-client-3.jar")
    command = made("hadoop/bin/hadoop", "#!/bin/sh\necho A warning.\necho 'etc:share/*'\n")
    monkeypatch.delenv("HADOOP_HOME")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{command.parent}")
    assert class_path() == ["etc", "share/hadoop-hdfs-client-3.jar"]
    assert libhdfs_environment()["ARROW_LIBHDFS_DIR"] == os.path.abspath("hadoop/lib/native")


def test_sparks_jars_serve_where_hadoop_has_none(monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", "conf")
    first, *jars = class_path()
    assert first == "conf"
    assert any("hadoop-client-api" in jar for jar in jars)


def test_what_is_missing_is_named(monkeypatch):
    assert libhdfs_environment()["JAVA_HOME"] == os.path.abspath("jdk")
    monkeypatch.setenv("PATH", "")
    assert "Set JAVA_HOME" in refusal(FileAccess().resolve, "hdfs:///x")
    monkeypatch.delenv("HADOOP_HOME")
    message = refusal(FileAccess().resolve, "hdfs:///x")
    assert "Set HADOOP_HOME" in message
    assert "as a DataFrame" in message


def test_only_the_jvm_sees_its_variables_and_a_forked_child_is_refused(monkeypatch):
    calls = []

    def connect(host, port, extra_conf):
        calls.append((host, extra_conf, os.environ["LIBHDFS_OPTS"].split()))

    monkeypatch.setattr(libhdfs.fs, "HadoopFileSystem", connect)
    monkeypatch.setenv("LIBHDFS_OPTS", "-Xmx1g")
    before = dict(os.environ)
    access = FileAccess(hdfs_settings=(("dfs.nameservices", "pair"),))
    assert access.resolve("hdfs://pair/a")[1] == "/a"
    access.resolve("hdfs://pair/b")
    assert calls == [("hdfs://pair", {"dfs.nameservices": "pair"}, ["-Xrs", "-Xmx256m", "-Xmx1g"])]
    assert dict(os.environ) == before
    monkeypatch.setattr(libhdfs, "_java_process", os.getppid())
    assert "forked" in refusal(access.resolve, "hdfs://pair/a")
