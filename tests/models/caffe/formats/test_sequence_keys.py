from hypothesis import given
from hypothesis import strategies as st

from sparkdl.errors import BadRecord
from sparkdl.models.caffe.formats.sequence_keys import (
    Key,
    _parse_by_frame,
    _parse_whole,
    parse_key,
    serialize_key,
)
from tests.support import FIXTURES

SIZES = st.integers(0, 2**31 - 1)
KEYS = st.builds(Key, st.text(), st.text(), SIZES, SIZES, SIZES, st.booleans())


def test_a_pair_that_a_jvm_serialized():
    """Of a class com.yahoo.ml.dl.caffe.Pair<K, V> with the fields `first` and `second`."""
    assert parse_key((FIXTURES / "java_pair.ser").read_bytes()) == Key("é\U0001f408.jpg", "7")


@given(KEYS)
def test_a_key_reads_back(key):
    assert parse_key(serialize_key(key)) == key


def test_a_long_id_reads_back():
    assert parse_key(serialize_key(Key("x" * 70000, "1"))).id == "x" * 70000


@given(KEYS, st.integers(0, 500), st.binary(max_size=4), st.integers(0, 500))
def test_a_damaged_key_is_read_or_called_bad(key, at, junk, removed):
    data = serialize_key(key)
    try:
        found = parse_key(data[:at] + junk + data[at + removed :])
    except BadRecord:
        assert junk or removed
    else:
        assert isinstance(found.id, str)


def outcome(parse, data):
    try:
        return parse(data)
    except BadRecord:
        return None


@given(KEYS, st.integers(0, 500), st.binary(max_size=4), st.integers(0, 4))
def test_the_quick_way_agrees_with_the_whole_parser(key, at, junk, removed):
    data = serialize_key(key)
    assert _parse_by_frame(data) == key
    damaged = data[:at] + junk + data[at + removed :]
    assert outcome(parse_key, damaged) == outcome(_parse_whole, damaged)


def test_a_field_that_refers_to_the_label_is_read():
    data = serialize_key(Key("a", "7"))
    # The strings of the six fields' types and the class come before the object and its strings.
    label = b"q\x00\x7e\x00\x09"
    start = data.index(b"t\x00\x017") + 4
    assert parse_key(data[:start] + label * 4) == Key("a", "7", 7, 7, 7, True)
