import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from pyarrow import fs

from sparkdl.data.streams import stored_files
from sparkdl.data.streams.filesystems import FileAccess
from sparkdl.data.streams.order import StreamOrder
from sparkdl.data.streams.reader import StreamReader
from sparkdl.errors import SparkdlError
from sparkdl.gang.failures import error_report
from tests.data.streams.files import (
    all_rows,
    index_of,
    numbered_members,
    payload,
    write_numbered,
    write_tar,
)

SIZES = [0, 900, 1, 0, 37, 262]
CACHE = 40_000


@pytest.fixture(params=["parquet", "webdataset"])
def index(request, tmp_path):
    folder = tmp_path / "data"
    if request.param == "parquet":
        write_numbered(folder, SIZES)
        return index_of(folder)
    for number, size in enumerate(SIZES):
        start = sum(SIZES[:number])
        write_tar(folder / f"{number}.tar", numbered_members(range(start, start + size)))
    index = index_of(folder, "webdataset", ["cls", "bin"])
    # As in the parquet files, so that both have windows of many rows.
    return replace(index, groups=replace(index.groups, nbytes=index.groups.rows * 112))


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def reader_of(index, cache, rank=0, ranks=1, seed=5, limit=CACHE, **options):
    order = StreamOrder(index.groups, ranks, seed, CACHE, bucket_bytes=4_000)
    return closing(StreamReader(index, order, rank, str(cache), limit, **options))


def ids(reader, start, stop, batch=16):
    found = []
    for position in range(start, stop, batch):
        rows = reader.read(position, min(batch, stop - position))
        found += rows.column(0).to_pylist()
        assert rows.column(1).to_pylist() == [payload(each) for each in found[-len(rows) :]]
    return found


@pytest.mark.parametrize("seed", [None, 5])
def test_the_ranks_read_each_row_once_in_each_epoch(index, cache, seed):
    epochs = [[], []]
    for rank in range(7):
        with reader_of(index, cache, rank, 7, seed) as reader:
            rows = ids(reader, 0, 2 * len(reader))
        epochs[0] += rows[: len(reader)]
        epochs[1] += rows[len(reader) :]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(1200))
    assert (epochs[0] == epochs[1] == list(range(1200))) == (seed is None)


@pytest.mark.parametrize("seed", [None, 5])
def test_a_position_gives_the_same_rows_however_it_is_reached(index, cache, seed):
    with reader_of(index, cache, 1, 2, seed) as reader:
        unbroken = ids(reader, 0, 1400)
        assert ids(reader, 100, 150) == unbroken[100:150]
    for start in (1, 333, 599, 600, 1111):
        with reader_of(index, cache, 1, 2, seed) as reader:
            assert ids(reader, start, start + 200, batch=7) == unbroken[start : start + 200]


def test_no_window_is_fetched_ahead_beyond_the_end_but_reading_may_go_on(index, cache):
    def arrivals_in_one_epoch(end):
        calls = []
        options = {"limit": 10**9, "on_progress": lambda: calls.append(1), "end": end}
        with reader_of(index, cache, **options) as reader:
            # The last buckets are left, since handing those out begins the next window.
            rows = ids(reader, 0, 1050)
            time.sleep(0.3)
            return len(calls), rows + ids(reader, 1050, 2500)

    endless, expected = arrivals_in_one_epoch(None)
    ending, found = arrivals_in_one_epoch(1200)
    assert ending < endless
    assert found == expected


def disk_use(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


@pytest.mark.parametrize("limit", [0, 20_000, CACHE])
def test_the_cache_keeps_its_limit_which_does_not_change_the_order(index, cache, limit):
    with reader_of(index, cache, limit=10**9) as reader:
        expected = ids(reader, 0, 1500)
    found = []
    used = []
    with reader_of(index, cache, limit=limit) as reader:
        for position in range(0, 1500, 100):
            found += ids(reader, position, position + 100)
            # The threads run ahead until they have to wait.
            time.sleep(0.03)
            used.append(disk_use(cache))
    assert found == expected
    assert limit / 2 <= max(used) <= limit
    assert not os.listdir(cache)


class Unreliable:
    """Stands for the local file system and for its files. `fault` runs before each read."""

    def __init__(self, fault, file=None):
        self._fault = fault
        self._file = file

    def get_file_info(self, path):
        return fs.LocalFileSystem().get_file_info(path)

    def open_input_file(self, path):
        return Unreliable(self._fault, fs.LocalFileSystem().open_input_file(path))

    def read_at(self, count, offset):
        self._fault()
        return self._file.read_at(count, offset)

    def close(self):
        self._file.close()


def inject(monkeypatch, fault, delay_s=0.001):
    monkeypatch.setattr(FileAccess, "resolve", lambda self, uri: (Unreliable(fault), uri))
    monkeypatch.setattr(stored_files, "RETRY_DELAYS_S", (delay_s,) * 3)


def reset_connection():
    raise OSError("Connection reset by peer")


def test_a_passing_error_is_retried(index, cache, monkeypatch):
    with reader_of(index, cache) as reader:
        expected = ids(reader, 0, 1200)
    thread = threading.local()

    def fail_two_of_three():
        thread.reads = getattr(thread, "reads", 0) + 1
        if thread.reads % 3:
            reset_connection()

    inject(monkeypatch, fail_two_of_three)
    with reader_of(index, cache) as reader:
        assert ids(reader, 0, 1200) == expected


def test_a_lasting_error_names_the_file_and_lets_the_gang_start_again(index, cache, monkeypatch):
    inject(monkeypatch, reset_connection)
    message = r"cannot read .*data/.*, in 4 attempts: Connection reset by peer"
    with reader_of(index, cache) as reader, pytest.raises(SparkdlError, match=message) as raised:
        reader.read(0, 1)
    assert error_report(raised.value, 0).kind == "RetryableError"


def test_closing_ends_a_read_that_waits(index, cache, monkeypatch):
    inject(monkeypatch, reset_connection, delay_s=100)
    with ThreadPoolExecutor(1) as thread:
        with reader_of(index, cache) as reader:
            read = thread.submit(reader.read, 0, 1)
            time.sleep(0.1)
        assert isinstance(read.exception(5), stored_files.Cancelled)
    assert not [each for each in threading.enumerate() if each.name.startswith("sparkdl-fetch")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 100), "has changed since the fit began: it had"),
        (lambda path: os.utime(path, (1, 1)), "has changed .* another modification time"),
        (os.remove, "was there when the fit began, .* every executor must see a local path"),
    ],
)
def test_a_changed_file_is_named(index, change, message):
    change(index.files[2].uri)
    with pytest.raises(SparkdlError, match=f"{index.files[2].uri} {message}"):
        all_rows(index)


def test_a_damaged_file_is_named_and_not_retried(index, cache):
    path = index.files[1].uri
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(before.st_size // 4)
        file.write(b"\xff" * (before.st_size // 4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    message = f"{path} is damaged"
    with reader_of(index, cache) as reader, pytest.raises(SparkdlError, match=message) as raised:
        ids(reader, 0, 1200)
    assert error_report(raised.value, 0).kind == "SparkdlError"


def test_rows_that_are_far_larger_than_planned_earn_one_warning(tmp_path, cache, caplog):
    write_numbered(tmp_path / "data", [1000])
    index = index_of(tmp_path / "data")
    with reader_of(index, cache) as reader:
        reader.read(0, 2000)
    assert not caplog.text
    underestimated = replace(index, groups=replace(index.groups, nbytes=index.groups.rows))
    with reader_of(underestimated, cache) as reader:
        reader.read(0, 2000)
    assert caplog.text.count('The values of the column "data" are far larger') == 1
