from pathlib import Path

import pytest

from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import PREVIOUS_ENDING, temporary_sibling
from tests.support import refusal


def leave(path, text="partial"):
    Storage().publish(f"{path}/part", text.encode())


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("name", ["out", "out.tmp", "é" * 120])
def test_only_the_outputs_own_drafts_are_cleared(name):
    leave(temporary_sibling(name))
    other = temporary_sibling(f"other{name}")
    leave(other)
    with drafting(Storage(), name) as draft:
        leave(draft, "whole")
    assert names() == [Path(other).name, name]
    assert Path(name, "part").read_text() == "whole"
    Storage().delete(other)


def test_an_output_that_a_killed_run_had_set_aside_comes_back():
    leave(temporary_sibling("out"))
    leave(temporary_sibling("out", PREVIOUS_ENDING), "old")
    clear_drafts(Storage(), "out")
    assert names() == ["out"]
    assert Path("out/part").read_text() == "old"
    leave(temporary_sibling("out", PREVIOUS_ENDING), "older")
    clear_drafts(Storage(), "out")
    assert names() == ["out"]
    assert Path("out/part").read_text() == "old"


def test_a_draft_that_another_run_has_cleared_is_never_published():
    def write():
        with drafting(Storage(), "out") as draft:
            leave(draft)
            clear_drafts(Storage(), "out")
            leave(draft)

    assert "another run has begun to write out" in refusal(write)
    assert names() == []
