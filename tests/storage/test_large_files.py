"""Contents on the disk, and the checksums of saved stages."""

import copy
import hashlib
import os
import pickle
from pathlib import Path

import pytest

from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import LARGE_BYTES, ContentsWriter, LargeFile, joined, mapped
from sparkdl.storage.stages import METADATA, SavedStage, write_stage
from tests.support import refusal

DATA = os.urandom(1000) * (LARGE_BYTES // 1000 + 1)


def test_only_large_contents_go_to_the_disk_and_they_read_like_bytes():
    assert joined([b"ab", b"c"]) == b"abc"
    file = joined([DATA[:5], DATA[5:]])
    assert isinstance(file, LargeFile)
    assert (len(file), file[3:9_000_000], file[-4:]) == (len(DATA), DATA[3:9_000_000], DATA[-4:])
    assert file.sha256 == hashlib.sha256(DATA).hexdigest()
    assert copy.deepcopy(file) is file
    assert pickle.loads(pickle.dumps(file)) == DATA
    mapped(file)[:4] = b"mine"
    assert file[:4] == DATA[:4]


def test_pieces_may_come_in_any_order_and_beyond_4_gib():
    writer = ContentsWriter()
    writer.write_at(2, b"cd")
    writer.write_at(5 << 30, b"end")
    writer.write_at(0, b"ab")
    file = writer.finish()
    assert (file[:5], file[5 << 30 :], mapped(file)[-3:]) == (b"abcd\0", b"end", b"end")


def test_the_disk_is_freed_with_the_object():
    file = joined([DATA])
    path = Path(file.path)
    inode = path.stat().st_ino
    assert path.stat().st_nlink == 0
    del file
    assert not path.exists() or path.stat().st_ino != inode


def test_a_folder_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", "/no/such/folder")
    assert "in /no/such/folder: No such file" in refusal(joined, [DATA])


@pytest.mark.parametrize("data", [b"small", DATA], ids=["small", "large"])
def test_a_stage_whose_file_has_changed_is_refused(data):
    write_stage(Storage(), "stage", {"weights": joined([data]), METADATA: b"{}"}, None, [])
    saved = SavedStage.open(Storage(), "stage")
    assert bytes(saved.read_large("weights")) == data
    with open("stage/weights", "r+b") as file:
        file.write(bytes([data[0] ^ 1]))
    assert "weights has changed since it was saved" in refusal(saved.read_large, "weights")
