import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl import SparkdlError
from sparkdl.data.images.label_lists import parse_label_list
from sparkdl.storage.spreadsheets import to_csv
from tests.support import refusal

FILES = ["a/my cat.jpg", "café, 2.PNG", "c.jpg"]
A, B, C = FILES


def parse(text, files=FILES, **options):
    data = text if isinstance(text, bytes) else text.encode()
    return parse_label_list(data, "list.txt", files.__contains__, **options)


PLAIN = f"{A} 0\n{B} 3\n{C} 1\n"
QUOTED = f'"{A}",0\n"{B}",3\n"{C}",1'


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", " \t\r\n\r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("latin-1"),
        PLAIN.replace("/", "\\"),
        f"# made by hand\nfile label\n{PLAIN}",
        f"{A}\t\t0\n{B}\t3.0\n{C}\t1",
        f"sep=;\nMy photos;;\n;;\nDatei;Klasse;\n{A};0,0;\n{B};3,0;\n{C};1,0;",
        QUOTED,
        QUOTED.replace('",', '" '),
        QUOTED.replace('",', '", '),
        f"file,label\n{QUOTED}\nfile,label",
        f'label,width,path\n0,9,{A}\n3,9,"{B}"\n1,9,{C}',
        f',file,class,class_id\n0,{A},x,0\n1,"{B}",y,3\n2,{C},z,1',
        f"file\tnote\tlabel\tsplit\n{A}\t\t0\tx\n{B}\tn\t3\tx\n{C}\tn\t1\tx",
        f"file;who;label;note;seen\n{A};Ann;0;;\n{B};Bo;3;;\n{C};Cy;1;;",
        f"0 {A}\n3 {B}\n1 {C}",
    ],
)
def test_lists_as_people_save_them(text):
    found = parse(text)
    assert (found.paths, found.labels, found.ids) == (FILES, [0, 3, 1], FILES)


@pytest.mark.parametrize(
    "text",
    [
        f"{A} 0 07\n{C} 0 x",
        f"07 {A} 0\nx {C} 0",
        f"07;{A};0\nx;{C};0",
        f"file,id,y\n{A},07,0\n{C},x,0",
    ],
)
def test_an_id_column(text):
    found = parse(text)
    assert (found.paths, found.labels, found.ids) == ([A, C], [0, 0], ["07", "x"])


def test_class_names():
    assert parse(f"{A} tabby cat\n{C} dog").labels == ["tabby cat", "dog"]
    assert parse(f"{A} tabby cat 1\n{C} dog 2").ids == ["1", "2"]
    assert parse(f"{A},7\n{C},x", classes=("7", "x")).labels == ["7", "x"]
    assert parse(f"{A}\n{C}").labels is None
    assert parse(f"id,file\n0,{A}\n1,{C}").labels is None
    assert parse(f",file\n0,{A}\n1,{C}").labels is None
    assert parse(f"{A},x,,z\n{C},", classes=None).paths == [A, C]


def test_files_without_an_ending():
    found = parse("a b 1\nc 2", ["a b", "c"])
    assert (found.paths, found.labels) == (["a b", "c"], [1, 2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{A} 0\n\n{C}\n{B} 1", "line 3: it has no label"),
        (f"file\tlabel\tnote\n{A}\t\tblurry", "line 2: it has no label"),
        (f"{A},cat\n{C},#REF!", "line 2: it has no label"),
        (f"{A},0\n{C},NA", "line 2: it has no label"),
        (f"{A} 0\n{C} l\n{B} 1", 'line 2: its label is "l", but most are numbers'),
        (f"{A} Cat\n{C} cat", 'line 2: its class is "cat", and another line\'s is "Cat"'),
        (f"{A} 0 1\n{C} 1 1", 'line 2: its id, "1", is that of line 1 too'),
        (f"{A} 0 1 0\n{C} 1 1 0", "line 1: it has 4 fields"),
        (f"{A} big cat\n{C} big dog", "could be a class name, or a class and an id"),
        (f"{A},0\n{C},1\n{B},2", "line 3: it has 3 fields"),
        ("hello\nworld", "names no image file"),
        (b"PK\x03\x04", "Save the list as CSV"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, expected):
    assert expected in refusal(parse, text)


NAMES = st.from_regex(r"[a-zé0-9][a-zé0-9 ,;_-]{0,8}\.(jpg|PNG)", fullmatch=True)


@given(
    st.dictionaries(NAMES, st.integers(0, 999), min_size=1),
    st.sampled_from(" \t,;"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_what_a_csv_writer_wrote_reads_back(labels, delimiter, encoding, header):
    rows = [("file", "label")] * header + list(labels.items())
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    found = parse(text.getvalue().encode(encoding), labels)
    assert dict(zip(found.paths, found.labels, strict=True)) == labels


@given(st.lists(st.sampled_from([*FILES, *" \t,;|\"'#\n\n\n01x\0", "label", "id"]), max_size=20))
def test_any_text_is_read_or_refused(pieces):
    try:
        found = parse("".join(pieces))
    except SparkdlError as error:
        message = str(error)
    else:
        assert len(found.paths) == len(found.ids) == len(found.labels or found.ids) > 0
        return
    assert message.startswith("list.txt")


def test_text_stays_text_in_a_spreadsheet():
    risky = [
        "=1+1",
        "+x",
        "-x",
        "@x",
        "\tx",
        "007",
        "1e5",
        "3-4",
        "1/2",
        "MAR1",
        "2 Sep",
        "TRUE",
        "'x",
    ]
    plain = ["a,b", 'say "hi"', "1.jpg", "marmot", "é"]
    text = to_csv(["id"], [[each] for each in (*risky, *plain, -3, 0.5)]).decode("utf-8-sig")
    cells = [cell for (cell,) in csv.reader(io.StringIO(text, newline=""))]
    assert cells == ["id", *(f"'{each}" for each in risky), *plain, "-3", "0.5"]
