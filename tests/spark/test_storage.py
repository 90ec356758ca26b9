"""Hadoop's storage, without servers. scripts/check-hadoop runs it on HDFS, S3 and YARN."""

import os
from pathlib import Path
from unittest import mock

import pytest

from sparkdl.spark import storage as hadoop
from sparkdl.spark.deployment import IS_COMMAND, warn_of_repeated_training
from sparkdl.spark.storage import HadoopStorage
from sparkdl.storage.moving import INCOMPLETE
from tests.support import refusal


@pytest.fixture
def storage(spark):
    return HadoopStorage(spark)


@pytest.fixture
def folder(tmp_path):
    return f"viewfs://test/d/{tmp_path.name}"


@pytest.fixture
def set_conf(spark):
    conf = spark.sparkContext._conf
    before = dict(conf.getAll())
    yield conf.set
    for name in dict(conf.getAll()).keys() - before:
        conf._jconf.remove(name)
    conf.setAll(before.items())


def test_a_file_is_read_in_chunks(storage, folder, monkeypatch):
    monkeypatch.setattr(hadoop, "_CHUNK_BYTES", 100)
    data = bytes(range(256))
    storage.publish(f"{folder}/file", data)
    assert storage.read(f"{folder}/file") == data
    assert storage.head(f"{folder}/file", 16) == data[:16]
    assert storage.head(f"{folder}/file", 1000) == data


def test_a_folder_is_copied_again_only_when_a_file_in_it_has_changed(storage, folder):
    storage.publish(f"{folder}/a/b/file", b"one")
    first = storage.local_copy(folder)
    # This changes the folder's own time, which on S3 changes all the time.
    storage.check_writable(f"{folder}/probe")
    assert storage.local_copy(folder) == first
    storage.publish(f"{folder}/a/b/file", b"two")
    assert Path(storage.local_copy(folder), "a/b/file").read_bytes() == b"two"


def test_an_incomplete_folder_is_not_read(spark, storage, folder):
    storage.publish(f"{folder}/part-0.json", b'{"a": 1}')
    storage.publish(f"{folder}/{INCOMPLETE}", b'{"version": 1}')
    assert "is incomplete" in refusal(lambda: storage.local_copy(folder))
    with pytest.raises(Exception, match=INCOMPLETE):
        spark.read.schema("a int").json(folder).collect()


def test_a_client_of_yarn_finds_its_submitted_files_by_name(storage, set_conf):
    Path("my data").mkdir()
    paths = [Path("my data", name).absolute() for name in ("solver.prototxt", "v2.prototxt")]
    for path in paths:
        path.touch()
    set_conf("spark.yarn.dist.files", f"{paths[0].as_uri()},{paths[1].as_uri()}#net.prototxt")
    assert storage.find("solver.prototxt", "solver") == str(paths[0])
    assert storage.find("net.prototxt", "net") == str(paths[1])


@pytest.mark.parametrize(
    "setting",
    [("spark.submit.deployMode", "cluster"), ("spark.kubernetes.submitInDriver", "true")],
)
def test_in_cluster_mode_no_local_output_is_lost_in_silence(
    storage, folder, set_conf, setting, caplog
):
    Path("container").mkdir()
    os.chdir("container")
    storage.check_writable("model")
    set_conf(*setting)
    storage.check_writable(f"{folder}/model")
    assert not caplog.text
    storage.check_writable("model")
    assert "model would be lost" in caplog.text
    set_conf(IS_COMMAND, "true")
    assert "model would be lost" in refusal(lambda: storage.check_writable("model"))
    storage.check_writable("../mounted/model")
    assert "Unless that folder is shared" in caplog.text


def test_only_a_later_attempt_says_that_it_repeats_the_training(spark, caplog):
    context = mock.Mock()
    attempt_id = context._jsc.sc().applicationAttemptId
    attempt_id.return_value = spark._jvm.scala.Some("1")
    warn_of_repeated_training(context)
    warn_of_repeated_training(spark.sparkContext)
    assert not caplog.text
    attempt_id.return_value = spark._jvm.scala.Some("2")
    warn_of_repeated_training(context)
    assert "attempt 2" in caplog.text
