from hypothesis import given
from hypothesis import strategies as st

from sparkdl.errors import BadRecord
from sparkdl.models.caffe.formats.sequence_keys import Key, parse_key, serialize_key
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
