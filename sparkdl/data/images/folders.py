"""The images in a folder, and the classes that its subfolders give them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sparkdl.data.labels import Classes, are_names, as_number
from sparkdl.data.splits import Split, find_split, has_split_word, is_split_name
from sparkdl.errors import SparkdlError, format_count, format_names
from sparkdl.logs import warn_once
from sparkdl.storage.files import Storage
from sparkdl.storage.image_names import is_image_name
from sparkdl.storage.paths import base_name, display

#: Hidden files, and those that operating systems and Spark leave in a folder.
_SYSTEM_FILE = re.compile(
    r"(^|/)(\.|__MACOSX/|@eaDir/|(thumbs\.db|desktop\.ini|_SUCCESS)$)", re.IGNORECASE
)
#: Annotations and documentation, which lie beside the images of many data sets.
_TEXT_FILE = re.compile(
    r"(\.(txt|csv|tsv|json|xml|md|ya?ml|xmp|aae)|(^|/)(readme|licen[cs]e))$", re.IGNORECASE
)


@dataclass(frozen=True)
class ImageList:
    #: Relative to the image folder, with forward slashes.
    paths: Sequence[str]
    labels: Sequence[float] | Sequence[str] | None
    ids: Sequence[str]
    #: Where the files, the labels and the ids were found, in words for the user.
    column_summary: str = "image files"


def split_folders(storage: Storage, root: str) -> Split | None:
    """Returns the subfolders for training and for testing, where `root` has both."""
    names = [name for name in storage.names(root) if has_split_word(name)]
    return find_split(name for name in names if storage.is_folder(f"{root}/{name}"))


def list_images(storage: Storage, root: str, classes: Classes | None = ()) -> ImageList:
    """Lists the images below `root`, each labelled with the name of its first subfolder.

    If any image lies directly in `root`, none has a label. `classes` are the class names that are
    known already. With None, no labels are read.
    """
    if not storage.is_folder(root):
        return ImageList([""], None, [base_name(root)])
    files = [
        path
        for path in storage.walk(root)
        if not (_SYSTEM_FILE.search(path) or _TEXT_FILE.search(path))
    ]
    paths = sorted(path for path in files if _may_be_image(path))
    if not paths:
        raise SparkdlError(f"there are no images in {display(root)}. Correct the path.")
    if others := sorted(set(files).difference(paths)):
        warn_once(
            f"{display(root)} has {format_count(len(others), 'file')} not named like an image, "
            f"such as {others[0]}. They are left out."
        )
    if classes is None or not all("/" in path for path in paths):
        return ImageList(paths, None, paths)
    names = [path.partition("/")[0] for path in paths]
    if split := find_split(set(names)):
        warn_once(
            f"{display(root)} has the folders {split.training} and {split.test}, which are not "
            "classes, so its images have no labels. Name one of the two, or give it as -imageRoot."
        )
        return ImageList(paths, None, paths)
    _warn_about_odd_classes(display(root), paths, classes)
    labels = folder_labels(names, classes)
    return ImageList(paths, labels, paths, "image files, labels from their first subfolders")


def _may_be_image(path: str) -> bool:
    # A file with no ending may be an image too. Decoding it will tell.
    name = path.rpartition("/")[2]
    return is_image_name(path) or "." not in name


def folder_labels(names: list[str], classes: Classes) -> list[float] | list[str]:
    """Returns numbers if all the folders are named by numbers that are not names in `classes`."""
    numbers = [number for number in map(as_number, names) if number is not None]
    if len(numbers) == len(names) and not are_names(names, classes):
        return numbers
    return names


def _warn_about_odd_classes(root: str, paths: Sequence[str], classes: Classes) -> None:
    """Announces the layouts in which the first subfolder is often not the class."""
    names = {path.partition("/")[0] for path in paths}
    if names.issubset(classes):
        return
    # Pairs of a first subfolder and a folder directly inside it.
    nested = {tuple(path.split("/", 2)[:2]) for path in paths if path.count("/") > 1}
    counts = Counter(inner for _, inner in nested)
    repeated = sorted(inner for inner, count in counts.items() if count > 1)
    splits = sorted(outer for outer, _ in nested if is_split_name(outer))
    if len(names) == 1:
        warn_once(
            f'all images in {root} have the class "{min(names)}", their first subfolder. Is {root} '
            "the folder that holds a folder for each class?"
        )
    elif len(repeated) > 1 or splits:
        inner_names = repeated or sorted(inner for outer, inner in nested if outer in splits)
        warn_once(
            f"the classes in {root} are its first subfolders ({format_names(sorted(names), 5)}), "
            f"not the folders inside those ({format_names(inner_names, 5)}). If that is wrong, "
            "name a subfolder, or give a -labelFile."
        )
