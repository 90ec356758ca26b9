"""Reads the images and the captions of a JSON file in COCO's format."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sparkdl.data.captions.words import split_words
from sparkdl.errors import SparkdlError, format_count, format_names, located
from sparkdl.logs import log
from sparkdl.storage.files import Storage
from sparkdl.storage.impostors import refuse_impostor
from sparkdl.storage.paths import display
from sparkdl.storage.text import decode_text

_Entry = dict[str, Any]

#: In order of preference. CaffeOnSpark takes Flickr's for captions, and COCO's for images alone.
_CAPTION_URLS = ("flickr_url", "coco_url", "url")
_IMAGE_URLS = ("coco_url", "flickr_url", "url")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,19}")
#: The bits of Spark's long and int, without their signs.
_ID_BITS = 63
_SIZE_BITS = 31
_EXAMPLES = 3


class CocoRow(NamedTuple):
    """An image, or one of its captions. The fields' names are those of the columns."""

    id: int
    height: int | None
    width: int | None
    file: str
    url: str | None
    caption: str | None = None


def read_coco(storage: Storage, path: str) -> list[CocoRow]:
    """Returns a row for each caption or, if the file has no captions, for each image."""
    name = display(path)
    if storage.is_folder(path):
        raise SparkdlError(
            f"{name} is a folder. Name one JSON file, such as captions_val2017.json."
        )
    content = _parse(storage.read(path), name)
    with located(name):
        annotations = _entries(content, "annotations")
        has_captions = any("caption" in each for each in annotations)
        images = _read_images(content, _CAPTION_URLS if has_captions else _IMAGE_URLS)
        if has_captions:
            return _read_captions(annotations, images, name)
    if annotations:
        log.warning(
            'the annotations of %s have no "caption", so each row is an image. COCO\'s captions '
            "are in files such as captions_val2017.json.",
            name,
        )
    return list(images.values())


def _parse(data: bytes, name: str) -> _Entry:
    if data.startswith(b"PK\x03\x04"):
        raise SparkdlError(f"{name} is a zip archive. Unpack it, and name one of its JSON files.")
    refuse_impostor(data, name)
    try:
        content = json.loads(decode_text(data), strict=False, object_hook=_without_outline)
    except json.JSONDecodeError as error:
        raise SparkdlError(
            f"{name}, line {error.lineno}, column {error.colno}: it is not one JSON object "
            f"({error.msg}). Correct it or, if it has been cut short, copy it again."
        ) from None
    if not isinstance(content, dict) or not content.get("images"):
        raise SparkdlError(
            f'{name} lists no images. A COCO file is an object with the list "images" and, for '
            'captions, the list "annotations".'
        )
    return content


def _without_outline(entry: _Entry) -> _Entry:
    """The outlines in a file of instances would take gigabytes of memory."""
    entry.pop("segmentation", None)
    return entry


def _entries(content: _Entry, key: str) -> list[_Entry]:
    entries = content.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise SparkdlError(f'"{key}" must be a list of objects, as in COCO\'s own files.')
    return entries


def _read_images(content: _Entry, url_keys: Sequence[str]) -> dict[int, CocoRow]:
    images: dict[int, CocoRow] = {}
    for index, entry in enumerate(_entries(content, "images")):
        with located(f"images[{index}]"):
            image = _read_image(entry, url_keys)
            first = images.setdefault(image.id, image)
            if first.file != image.file:
                raise SparkdlError(
                    f"{first.file} and {image.file} both have the id {image.id}. Give each image "
                    "an id of its own."
                )
    return images


def _read_image(entry: _Entry, url_keys: Sequence[str]) -> CocoRow:
    file = entry.get("file_name")
    if not isinstance(file, str) or not file:
        raise _bad_field(entry, "file_name", "the name of the image's file")
    return CocoRow(
        id=_whole(entry, "id", _ID_BITS),
        height=_size(entry, "height"),
        width=_size(entry, "width"),
        file=file,
        url=next((str(entry[key]) for key in url_keys if entry.get(key)), None),
    )


def _read_captions(
    annotations: list[_Entry], images: dict[int, CocoRow], name: str
) -> list[CocoRow]:
    rows = []
    without_image = []
    without_words = []
    uncaptioned = dict(images)
    for caption_id, image_id, caption in _read_annotations(annotations):
        if image_id not in images:
            without_image.append(caption_id)
        elif not split_words(caption):
            without_words.append(caption_id)
        else:
            rows.append(images[image_id]._replace(id=caption_id, caption=caption))
            uncaptioned.pop(image_id, None)
    _warn_of_left_out(name, without_image, "annotation", "whose image_id is not among the images")
    _warn_of_left_out(name, without_words, "annotation", "with no words")
    if not rows:
        raise SparkdlError(
            'no annotation has both a caption and the "image_id" of one of the images. Correct '
            'them or, to take the images alone, remove "annotations".'
        )
    _warn_of_left_out(name, list(uncaptioned), "image", "with no caption")
    _warn_of_repeated_ids(name, rows)
    return rows


def _read_annotations(annotations: list[_Entry]) -> Iterator[tuple[int, int, str]]:
    """Yields the id of each, that of its image, and its caption."""
    for index, entry in enumerate(annotations):
        with located(f"annotations[{index}]"):
            caption = entry.get("caption")
            if not isinstance(caption, str | None):
                raise _bad_field(entry, "caption", "one text")
            caption_id = _whole(entry, "id", _ID_BITS)
            image_id = _whole(entry, "image_id", _ID_BITS)
        yield caption_id, image_id, caption or ""


def _size(entry: _Entry, key: str) -> int | None:
    return None if entry.get(key) is None else _whole(entry, key, _SIZE_BITS)


def _whole(entry: _Entry, key: str, bits: int) -> int:
    """Other tools than COCO's write 7 as "7" or as 7.0."""
    digits = str(entry.get(key)).strip().removesuffix(".0")
    if not _WHOLE_NUMBER.fullmatch(digits) or abs(int(digits)) >= 2**bits:
        raise _bad_field(entry, key, f"a whole number below 2^{bits}")
    return int(digits)


def _bad_field(entry: _Entry, key: str, expected: str) -> SparkdlError:
    found = json.dumps(entry[key], ensure_ascii=False)[:60] if key in entry else "missing"
    return SparkdlError(f'"{key}" is {found}, but it must be {expected}.')


def _warn_of_left_out(name: str, ids: list[int], noun: str, reason: str) -> None:
    if ids:
        count = format_count(len(ids), noun)
        log.warning("%s: left out %s %s (id %s).", name, count, reason, _examples(ids))


def _warn_of_repeated_ids(name: str, rows: list[CocoRow]) -> None:
    counts = Counter(row.id for row in rows)
    if repeated := [each for each, count in counts.items() if count > 1]:
        log.warning(
            "%s: several captions have the same id (%s), so a join on id would mix them up.",
            name,
            _examples(repeated),
        )


def _examples(ids: list[int]) -> str:
    return format_names(map(str, ids), _EXAMPLES)
