"""Parsing Python source while other code parses too."""

import ast
import gc

import pytest

from sparkdl.syntax import parse_literal, parse_statements


@pytest.fixture
def collections():
    """Parses in each garbage collection, as a thread that a finalizer lets run may do."""
    seen = []

    def parse_too(phase, info):
        seen.append(phase)
        ast.parse("x = 1")

    gc.collect()
    gc.callbacks.append(parse_too)
    yield seen
    gc.callbacks.remove(parse_too)


def test_statements_are_parsed_whatever_a_garbage_collection_would_run(collections):
    assert len(parse_statements("import os\n" * 20_000)) == 20_000
    # One collection may follow the parse. Without the pause, there are dozens within it.
    assert collections.count("start") <= 2


def test_a_literal_is_parsed_whatever_a_garbage_collection_would_run(collections):
    assert parse_literal(str([[1]] * 20_000)) == [[1]] * 20_000
    assert collections.count("start") <= 2


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_after_an_error(enabled):
    if not enabled:
        gc.disable()
    try:
        with pytest.raises(SyntaxError):
            parse_statements("import")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
