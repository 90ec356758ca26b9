import itertools
import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from sparkdl.errors import SparkdlError
from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.moving import INCOMPLETE
from sparkdl.storage.stages import SavedStage
from tests.support import refusal

OLD = {"_SUCCESS": b"old", "part-0": b"old", "part-9": b"old", "sub/a": b"old"}
NEW = {"_SUCCESS": b"new", "part-0": b"new", "part-1": b"new", "sub/b": b"new"}


class ObjectStore(Storage):
    """As on S3, a rename is a copy and then a deletion. The writes numbered in `failing` fail."""

    def __init__(self, failing=()):
        self._failing = failing
        self._lock = threading.RLock()
        self.writes = 0
        self.copies = 0

    def renames_folders_whole(self, path):
        return False

    def publish(self, path, data):
        self._count_write()
        assert not self.exists(path), "some stores cannot replace a file in one step"
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)

    def rename(self, source, target):
        self._count_write()
        assert not self.exists(target)
        self.copies += 1
        shutil.copyfile(source, target)
        self.delete(source)

    def delete(self, path):
        if self.is_folder(path):
            for name in list(self.walk(path)):
                self.delete(f"{path}/{name}")
        self._count_write()
        super().delete(path)

    def _count_write(self):
        with self._lock:
            self.writes += 1
            if self.writes in self._failing:
                raise SparkdlError("the store is gone.")


def write(storage, files):
    with drafting(storage, str(Path("out").absolute())) as draft:
        for name, data in files.items():
            storage.publish(f"{draft}/{name}", data)


def content():
    if Path("out").is_file():
        return Path("out").read_bytes()
    files = (path for path in Path("out").rglob("*") if path.is_file())
    return {str(path.relative_to("out")): path.read_bytes() for path in files}


def start_with(old):
    Storage().delete("out")
    if isinstance(old, bytes):
        Path("out").write_bytes(old)
    elif old:
        write(ObjectStore(), old)


def cut_short_in_the_move():
    for first in itertools.count(1):
        start_with(OLD)
        with suppress(SparkdlError):
            write(ObjectStore(range(first, 1000)), NEW)
        if b"new" in content().values():
            return
        clear_drafts(ObjectStore(), "out")


@pytest.mark.parametrize("old", [OLD, {}, b"a file"], ids=["folder", "nothing", "file"])
@pytest.mark.parametrize("failures", [1, 1000], ids=["error", "killed"])
def test_an_output_is_old_or_new_or_marked_wherever_its_writer_fails(old, failures):
    start_with(old)
    unbroken = ObjectStore()
    write(unbroken, NEW)
    assert content() == NEW
    marked = 0
    for first in range(1, unbroken.writes + 1):
        start_with(old)
        with pytest.raises(SparkdlError, match="the store is gone"):
            write(ObjectStore(range(first, first + failures)), NEW)
        left = content()
        is_marked = isinstance(left, dict) and left.pop(INCOMPLETE, None)
        if not is_marked or "_SUCCESS" in left:
            assert left in (old, NEW, {} if old == b"a file" else old)
        clear_drafts(ObjectStore(), "out")
        assert content() in ([NEW] if is_marked else [old, NEW])
        assert {path.name for path in Path().iterdir()} <= {"out"}
        marked += bool(is_marked)
    assert marked > len(NEW)


def test_each_new_file_is_copied_once_and_no_old_one():
    start_with(OLD)
    storage = ObjectStore()
    write(storage, NEW)
    assert storage.copies == len(NEW)


def test_what_someone_has_written_in_place_of_an_incomplete_output_stays():
    cut_short_in_the_move()
    Storage().delete("out")
    Storage().publish("out/theirs", b"theirs")
    clear_drafts(ObjectStore(), "out")
    assert content() == {"theirs": b"theirs"}


def test_an_output_whose_draft_is_gone_stays_marked():
    cut_short_in_the_move()
    for hidden in Path().glob(".sparkdl-*"):
        shutil.rmtree(hidden)
    assert "cannot be completed" in refusal(lambda: clear_drafts(ObjectStore(), "out"))
    assert INCOMPLETE in content()
    assert "out is incomplete" in refusal(lambda: SavedStage.open(ObjectStore(), "out"))


def test_a_record_of_version_1_is_carried_out_and_a_newer_one_is_not():
    record = {"version": 1, "draft": "d/draft", "files": ["a", "b"]}
    Storage().publish("d/draft.cleared", b"")
    Storage().publish("out/a", b"moved")
    Storage().publish("d/draft/b", b"waiting")
    Path("out", INCOMPLETE).write_text(json.dumps({**record, "version": 2}))
    assert "newer sparkdl" in refusal(lambda: clear_drafts(ObjectStore(), "out"))
    Path("out", INCOMPLETE).write_text(json.dumps(record))
    clear_drafts(ObjectStore(), "out")
    assert content() == {"a": b"moved", "b": b"waiting"}
