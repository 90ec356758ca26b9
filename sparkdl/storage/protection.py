"""Keeps an output from replacing anything that its job reads."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from sparkdl.errors import SparkdlError
from sparkdl.storage.drafts import clear_drafts
from sparkdl.storage.files import Storage
from sparkdl.storage.image_names import is_image_name
from sparkdl.storage.paths import absolute, base_name, display, local_path

#: How JPEG, PNG, GIF, WebP, TIFF and BMP files begin.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL
)


@dataclass
class ReadPaths:
    """The paths that a job reads. Some of them may not exist."""

    #: Files and folders that must stay. An output may lie inside such a folder.
    paths: list[str] = field(default_factory=list)
    #: Folders and patterns of which Spark reads every file. It would read an output inside too.
    tables: list[str] = field(default_factory=list)
    #: Folders in which a user's own reader may read anything.
    custom_sources: list[str] = field(default_factory=list)

    def add(self, *paths: str | None) -> None:
        self.paths.extend(path for path in paths if path)

    def extend(self, other: "ReadPaths") -> None:
        self.paths += other.paths
        self.tables += other.tables
        self.custom_sources += other.custom_sources


def refuse_to_replace(
    storage: Storage, output: str, read: ReadPaths, flag: str, own_ending: str | None = None
) -> None:
    """Fails if writing `output` would change an input. `flag` is the setting that names it.

    Images whose names have `own_ending` may be replaced. The caller must protect those it reads.
    """
    tables = [path for table in read.tables for path in (table, *storage.matches(table))]
    inputs = [*read.paths, *tables, *read.custom_sources]
    if storage.exists(output):
        inputs.extend(link for table in tables for link in _links_in(storage, table))
    for path in inputs:
        if storage.contains(output, path):
            raise SparkdlError(
                f"the output {display(output)} would replace {display(path)}, which this job "
                f"needs. Give {flag} a path of its own."
            )
    folders = list(tables)
    if storage.is_folder(output):
        folders += read.custom_sources
    for folder in folders:
        is_inside = storage.contains(folder, output) and storage.exists(folder)
        if is_inside or storage.would_match(folder, absolute(output)):
            raise SparkdlError(
                f"the output {display(output)} lies inside the source {display(folder)}, so it "
                f"would replace records or be read as records. Give {flag} a path outside it."
            )
    if image := _first_image(storage, output, own_ending):
        raise SparkdlError(
            f"the output {display(output)} would replace images, such as {base_name(image)}. "
            f"Give {flag} a path of its own."
        )


def prepare_output_file(
    storage: Storage, output: str, read: ReadPaths, flag: str, overwrite: bool = True
) -> None:
    """Fails now if the file could not be written, or should not be."""
    refuse_to_replace(storage, output, read, flag)
    storage.check_file_path(output)
    clear_drafts(storage, output)
    if not overwrite:
        refuse_existing(storage, output, flag)
    storage.check_writable(output)


def prepare_output_folder(
    storage: Storage, output: str, read: ReadPaths, overwrite: bool, own_ending: str | None = None
) -> None:
    """Fails now if the folder of -output could not be written, or should not be."""
    read = replace(read, paths=[*read.paths, os.getcwd()])
    refuse_to_replace(storage, output, read, "-output", own_ending)
    clear_drafts(storage, output)
    if not overwrite:
        refuse_existing(storage, output, "-output")
    storage.check_writable(output)


def refuse_existing(storage: Storage, output: str, flag: str) -> None:
    if storage.exists(output):
        raise SparkdlError(
            f"the output {display(output)} exists already. Add -overwrite to replace it, or give "
            f"another {flag}."
        )


def _links_in(storage: Storage, folder: str) -> Iterator[str]:
    """Yields the files below a local folder that are reached by a link, and may lie elsewhere."""
    if local_path(folder) is None or not storage.is_folder(folder):
        return
    real_folder = os.path.realpath(absolute(folder))
    for name in storage.walk(real_folder):
        path = f"{real_folder}/{name}"
        if os.path.realpath(path) != path:
            yield path


def _first_image(storage: Storage, output: str, own_ending: str | None) -> str | None:
    """Returns an image that writing `output` would replace, if there is one.

    No output of ours is or holds an image, apart from a folder of masks. Refusing to replace any
    other image therefore protects every file that a label list names, with no need to read it.
    """
    if storage.is_folder(output):
        names: Iterable[str] = storage.walk(output)
        if own_ending:
            names = (name for name in names if not name.endswith(own_ending))
        files = (f"{absolute(output)}/{name}" for name in names)
        return next((path for path in files if _is_image(storage, path)), None)
    if storage.exists(output) and _is_image(storage, output):
        return output
    return None


def _is_image(storage: Storage, path: str) -> bool:
    if is_image_name(path):
        return True
    # Spark's own files can be thousands, and each costs a request on a remote file system.
    if base_name(path).startswith(("part-", ".part-")) or not storage.is_file(path):
        return False
    return _IMAGE_START.match(storage.head(path, 16)) is not None
