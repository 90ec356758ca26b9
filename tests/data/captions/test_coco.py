from pathlib import Path

import pytest

from sparkdl.data.captions.coco import read_coco
from sparkdl.storage.files import Storage
from tests.data.captions.files import FIRST_ID, annotation, image, write_json
from tests.support import refusal

URLS = {"coco_url": "coco", "flickr_url": "flickr"}


def read(**content):
    write_json(**content)
    return read_coco(Storage(), "coco.json")


def test_each_caption_is_a_row_with_its_own_id(capsys):
    images = [image(1, **URLS), image("2", url="old", height=None, width=6.0)]
    annotations = [annotation(FIRST_ID, 2, "Ü\n"), annotation(5, "1", "b"), annotation(6, 1, "c")]
    assert read(images=images, annotations=annotations) == [
        (FIRST_ID, None, 6, "2.jpg", "old", "Ü\n"),
        (5, 8, 6, "1.jpg", "flickr", "b"),
        (6, 8, 6, "1.jpg", "flickr", "c"),
    ]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("annotations", [None, [], [{"id": 4, "image_id": 1, "bbox": [0]}]])
def test_without_captions_each_image_is_a_row(annotations, capsys):
    rows = read(images=[image(1, **URLS), image(2)], annotations=annotations)
    assert rows == [(1, 8, 6, "1.jpg", "coco", None), (2, 8, 6, "2.jpg", None, None)]
    assert ('have no "caption"' in capsys.readouterr().err) == bool(annotations)


def test_what_is_left_out_is_announced(capsys):
    annotations = [
        annotation(10, 1, "kept"),
        annotation(10, 1, "kept too"),
        annotation(11, 9, "no image"),
        annotation(12, 2, None),
        annotation(13, 2, " . "),
    ]
    rows = read(images=[image(1), image(2), image(3)], annotations=annotations)
    assert [row.caption for row in rows] == ["kept", "kept too"]
    shown = capsys.readouterr().err
    assert "1 annotation whose image_id is not among the images (id 11)" in shown
    assert "2 annotations with no words (id 12, 13)" in shown
    assert "2 images with no caption (id 2, 3)" in shown
    assert "the same id (10)" in shown


@pytest.mark.parametrize(
    ("images", "annotations", "message"),
    [
        ([], [], "lists no images"),
        (["1.jpg"], [], '"images" must be a list of objects'),
        ([image(1), {"id": 2}], [], 'coco.json: images[1]: "file_name" is missing'),
        ([image(1), image(1, file_name="b.jpg")], [], "1.jpg and b.jpg both have the id 1"),
        ([image(1.5)], [], '"id" is 1.5, but it must be a whole number'),
        ([image(2**63)], [], "below 2^63"),
        ([image(1)], [annotation(1, 1, ["a", "b"])], 'annotations[0]: "caption" is ["a", "b"]'),
        ([image(1)], [annotation(1, 2, "a")], "no annotation has both"),
    ],
)
def test_wrong_entries(images, annotations, message):
    assert message in refusal(read, images=images, annotations=annotations)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"images": [\n{"id', "line 2, column 2: it is not one JSON object"),
        (b'[{"image_id": 1, "caption": "a result"}]', "lists no images"),
        (b"PK\x03\x04", "Unpack it"),
        (b"", "is empty"),
    ],
)
def test_other_files(data, message):
    Path("coco.json").write_bytes(data)
    assert message in refusal(read_coco, Storage(), "coco.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(encoding):
    expected = read(images=[image(1)], annotations=[annotation(1, 1, "a café")])
    Path("other.json").write_text(Path("coco.json").read_text("utf-8"), encoding)
    assert read_coco(Storage(), "other.json") == expected
