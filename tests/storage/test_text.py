import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl.storage.text import decode_text

WESTERN = ["é", "café", "Größe", "Ærø", "çà", "São João", "°C", "½ µm"]
WINDOWS = ["“q”", "€5", "d\u2019été", "Š"]
OTHER = ["猫", "кошка", "العربية", "हिन्दी", "😀"]
FORMS = ["{}", "cat\n{}\n", "{0}.jpg 0\n{0}2.jpg 1\n", "# coding: latin-1\n{}"]
FORMS.append("a.jpg,cat\n" * 3000 + "b.jpg,{}\n" + "a.jpg,cat\n" * 700)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8", WESTERN + WINDOWS + OTHER),
        ("utf-8-sig", WESTERN + WINDOWS + OTHER),
        ("utf-16", WESTERN + WINDOWS + OTHER),
        ("utf-32", WESTERN + WINDOWS + OTHER),
        ("cp1252", WESTERN + WINDOWS),
        ("utf-16-le", WESTERN),
        ("utf-16-be", WESTERN),
    ],
)
def test_short_names_and_long_lists_read_as_they_were_written(encoding, words):
    for text in (form.format(word) for form in FORMS for word in words):
        assert decode_text(text.replace("\n", "\r\n").encode(encoding)) == text


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf", "Cn"])))
def test_valid_utf8_is_never_taken_for_anything_else(text):
    assert decode_text(text.encode()) == text


def test_bytes_of_no_encoding_still_give_text():
    assert decode_text(b"a\x81\x8d\xffz") == "a\x81\x8d\xffz"
    assert decode_text(b"") == ""
