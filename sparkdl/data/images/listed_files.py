"""Finds the files that a label list names."""

import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from sparkdl.errors import SparkdlError
from sparkdl.storage.files import Storage
from sparkdl.storage.image_names import is_image_name
from sparkdl.storage.paths import absolute, base_name, display, local_path

#: How many of a list's files decide where they all lie.
_SAMPLE_FILES = 50


@dataclass(frozen=True)
class Layout:
    """One way in which a list's paths may lead to files."""

    folder: str
    #: Caffe puts root_folder before each path as plain text, so it may end in a part of a name.
    name_prefix: str = ""
    #: Whether a path that begins with a slash lies in the folder too.
    holds_absolute_paths: bool = False

    def relative(self, listed: str) -> str:
        """Returns a listed path as it leads from the folder. It may stay absolute."""
        if listed.startswith("/"):
            return listed.lstrip("/") if self.holds_absolute_paths else listed
        return self.name_prefix + listed.removeprefix("./")


class ListedFiles:
    """Tries the layouts that a list may have. A listed name may also lack its ending."""

    def __init__(self, storage: Storage, list_path: str, root: str, named_in: str | None) -> None:
        """`root` is the image folder as the user gave it, and may be empty."""
        self._storage = storage
        self._list_path = list_path
        if root:
            self._layouts = _layouts_under(storage, root, named_in)
        else:
            beside_list = list_path.rpartition("/")[0] or "/"
            self._layouts = [
                Layout(absolute(".")),
                Layout(beside_list),
                Layout(beside_list, holds_absolute_paths=True),
            ]
        self._found: dict[str, bool] = {}
        #: For each folder that has been listed, its images by their names without endings.
        self._images_by_stem: dict[str, dict[str, list[str]]] = {}
        #: The paths in those folders that are not named like images.
        self._other_entries: set[str] = set()

    def exists(self, listed: str) -> bool:
        return any(self._exists_in(layout, listed) for layout in self._layouts)

    def locate(self, listed: Sequence[str]) -> tuple[str, list[str]]:
        """Returns the folder of the files, and the path of each from there, with its ending."""
        layout = self._best_layout(listed)
        return layout.folder, [self._with_ending(layout, path) for path in listed]

    def _best_layout(self, listed: Sequence[str]) -> Layout:
        """Returns the layout that finds the most files, and of equal ones the first."""
        step = max(1, len(listed) // _SAMPLE_FILES)
        for sample in (listed[::step], listed[:1000]):
            counts = [
                sum(self._exists_in(layout, path) for path in sample) for layout in self._layouts
            ]
            if any(counts):
                return self._layouts[counts.index(max(counts))]
        folders = dict.fromkeys(each.folder for each in self._layouts if not each.name_prefix)
        places = " or ".join(folders) or self._layouts[0].folder
        raise SparkdlError(
            f'the files that {display(self._list_path)} lists, such as "{listed[0]}", are not in '
            f"{places}. Name their folder with -imageRoot, or root_folder. For predict, run it "
            "from their folder."
        )

    def _exists_in(self, layout: Layout, listed: str) -> bool:
        # A prefix cannot apply to an absolute path, so that is left to the other layouts.
        if not listed or (layout.name_prefix and listed.startswith("/")):
            return False
        path = joined(layout.folder, layout.relative(listed))
        if path not in self._found:
            self._found[path] = False
            with suppress(SparkdlError):
                is_file = any(map(self._storage.is_file, spellings(path)))
                self._found[path] = is_file or bool(self._completions(path))
        return self._found[path]

    def _with_ending(self, layout: Layout, listed: str) -> str:
        relative = layout.relative(listed)
        path = joined(layout.folder, relative)
        names = self._completions(path) if listed else []
        if not names or (path in self._other_entries and self._storage.is_file(path)):
            return relative
        if len(names) > 1:
            raise SparkdlError(
                f'{display(self._list_path)} lists "{listed}", which could be '
                f"{' or '.join(sorted(names))}. Add the ending to the list, or remove one file."
            )
        return relative + os.path.splitext(names[0])[1]

    def _completions(self, path: str) -> list[str]:
        """Returns the images whose name is that of `path` with an ending added."""
        if is_image_name(path):
            return []
        folder, _, stem = path.rpartition("/")
        if folder not in self._images_by_stem:
            by_stem = self._images_by_stem[folder] = {}
            for name in self._storage.names(folder):
                if is_image_name(name):
                    own_stem = unicodedata.normalize("NFC", os.path.splitext(name)[0])
                    by_stem.setdefault(own_stem, []).append(name)
                else:
                    self._other_entries.add(f"{folder}/{name}")
        return self._images_by_stem[folder].get(unicodedata.normalize("NFC", stem), [])


def joined(folder: str, path: str) -> str:
    if path.startswith("/"):
        return path
    return f"{folder}/{path}" if path else folder


def spellings(path: str) -> list[str]:
    """Returns the Unicode forms of a path. A list and a disk may encode accents differently."""
    forms = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
    return list(dict.fromkeys([path, *forms]))


def _layouts_under(storage: Storage, root: str, named_in: str | None) -> list[Layout]:
    """Returns the layouts that `root` allows. The first is Caffe's, which uses it as a prefix."""
    may_end_in_a_name = (local_path(root) or root).rpartition("/")[2] not in ("", ".", "..")
    for place in storage.places(root, named_in):
        parent = place.rpartition("/")[0]
        as_prefix = Layout(parent or "/", base_name(place))
        if storage.is_folder(place):
            as_folder = [Layout(place, holds_absolute_paths=True), Layout(place)]
            return [as_prefix, *as_folder] if may_end_in_a_name else as_folder
        if may_end_in_a_name:
            names = storage.names(parent)
            if any(name.startswith(as_prefix.name_prefix) for name in names):
                return [as_prefix]
    return [Layout(storage.find(root, "image folder", named_in))]
