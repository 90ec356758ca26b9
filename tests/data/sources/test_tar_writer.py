import json
import tarfile
from pathlib import Path

import pytest

from sparkdl.data.sources.tar_writer import serialize_index, write_tars
from sparkdl.data.streams import tar_counts
from sparkdl.data.streams.formats import open_files


def samples(sizes):
    return [{"bin": bytes([n % 256]) * size, "cls": b"%d" % n} for n, size in enumerate(sizes)]


def members(name, offset=0):
    with open(name, "rb") as file:
        file.seek(offset)
        with tarfile.open(fileobj=file, mode="r|") as tar:
            return [(each.name, tar.extractfile(each).read()) for each in tar]


@pytest.mark.parametrize("size", [0, 511, 512, 513, 7680, 7681])
def test_files_are_as_full_as_their_limit_allows(size):
    given = samples([size] * 50)
    shards = list(write_tars(given, ".", 20_480))
    assert [shard.bytes for shard in shards] == [Path(s.name).stat().st_size for s in shards]
    assert max(shard.bytes for shard in shards) <= 20_480
    assert [each for shard in shards for each in members(shard.name)] == [
        (f"{number:09d}.{ending}", content)
        for number, sample in enumerate(given)
        for ending, content in sample.items()
    ]
    (with_one_more,) = write_tars(given[: shards[0].samples + 1], ".", 10**9)
    assert with_one_more.bytes > 20_480


def test_a_sample_above_the_limit_gets_a_file_of_its_own():
    shards = write_tars(samples([10, 50_000, 10, 10]), ".", 20_000)
    assert [shard.samples for shard in shards] == [1, 1, 2]
    assert not list(write_tars([], ".", 20_000))


def test_a_file_can_be_entered_at_each_start():
    shards = list(write_tars(samples([9000] * 60), ".", 400_000))
    first = 0
    for shard in shards:
        assert len(shard.starts) > 2
        for number, offset in shard.starts:
            rest = members(shard.name, offset)
            assert rest[0][0] == f"{first + number:09d}.bin"
            assert len(rest) == 2 * (shard.samples - number)
        first += shard.samples


def test_a_stream_plans_from_the_index_alone(monkeypatch):
    Path("tars").mkdir()
    Path("tars/index.json").write_bytes(
        serialize_index(write_tars(samples([9000] * 60), "tars", 400_000))
    )
    monkeypatch.delattr(tar_counts, "_scan")
    index = open_files(["tars"], "webdataset").index(["cls"])
    assert len(index.groups) > 2 * len(index.files)
    assert index.first_rows(100)["cls"].to_pylist() == list(range(60))


def test_the_index_keeps_its_first_version():
    index = serialize_index(write_tars(samples([70_000, 10, 70_000]), ".", 100_000))
    assert json.loads(index) == {
        "version": 1,
        "shards": [
            {
                "name": "shard-000000.tar",
                "bytes": 81920,
                "samples": 2,
                "starts": [[0, 0], [1, 71680]],
            },
            {"name": "shard-000001.tar", "bytes": 81920, "samples": 1, "starts": [[0, 0]]},
        ],
    }
