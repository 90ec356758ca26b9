import psutil
import pytest

from sparkdl.engine.capacity import own_memory
from sparkdl.gang import host_memory


@pytest.mark.parametrize(
    ("text", "limit"),
    # The last two are how versions 2 and 1 of cgroups say that there is no limit.
    [("1000000\n", 1_000_000), ("max\n", None), ("9223372036854771712\n", None)],
)
def test_memory_is_that_of_the_host_within_a_containers_limit(tmp_path, monkeypatch, text, limit):
    (tmp_path / "limit").write_text(text)
    monkeypatch.setattr(host_memory, "_LIMIT_FILES", [tmp_path / "absent", tmp_path / "limit"])
    expected = limit or psutil.virtual_memory().total
    assert host_memory.usable_memory() == expected
    assert own_memory() == expected + psutil.swap_memory().total
