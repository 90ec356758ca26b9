"""Reads the class names in one of SSD's label maps, such as labelmap_voc.prototxt."""

from sparkdl.data.labels import Classes
from sparkdl.errors import SparkdlError
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.formats.prototxt import parse_prototxt
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display


def is_label_map(path: str) -> bool:
    return path.lower().endswith(".prototxt")


def read_label_map(storage: Storage, path: str) -> Classes:
    """Each class gets its display_name, or else its name, which for COCO is only a number."""
    found = storage.find(path, "label map")
    label_map = pb.LabelMap()
    parse_prototxt(storage.read(found), label_map, display(found))
    items = sorted(label_map.item, key=lambda item: item.label)
    if not items:
        raise SparkdlError(f"{display(found)} has no item. Give one for each class.")
    for expected, item in enumerate(items):
        if item.label != expected:
            raise SparkdlError(
                f"{display(found)} has an item with the label {item.label} where {expected} is "
                "due. Give each class one item, counted from 0, the background too."
            )
    return tuple(item.display_name or item.name for item in items)
