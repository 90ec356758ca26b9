"""Files on the local disk, and the errors of reading and writing them."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sparkdl.errors import DiskFull, SparkdlError
from sparkdl.storage.large_files import PIECE_BYTES, Contents, joined, pieces
from sparkdl.storage.paths import (
    PREVIOUS_ENDING,
    absolute,
    contains,
    display,
    local_path,
    sibling,
    temporary_sibling,
)


class Storage:
    """Local files. `sparkdl.spark.storage` extends it to every Hadoop file system."""

    def can_reach(self, path: str) -> bool:
        return local_path(path) is not None

    def exists(self, path: str) -> bool:
        return os.path.exists(self._local(path))

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self._local(path))

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self._local(path))

    def contains(self, folder: str, path: str) -> bool:
        """Returns whether `path` is `folder` or lies inside it, however either is spelled."""
        return contains(folder, path)

    def matches(self, pattern: str) -> list[str]:
        """Returns the paths that a pattern's wildcards match. Only Spark reads by patterns."""
        return []

    def would_match(self, pattern: str, path: str) -> bool:
        """Returns whether `pattern` will match `path`, or a folder above it, once it exists."""
        return False

    def spark_path(self, path: str) -> str:
        """Returns where Spark's readers and writers take `path` to be."""
        return absolute(path)

    def read(self, path: str) -> bytes:
        with explained_errors("read", path), open(self._local(path), "rb") as file:
            return file.read()

    def read_large(self, path: str) -> Contents:
        """Like `read`, but a large file is copied to the local disk and not into memory."""
        with explained_errors("read", path), open(self._local(path), "rb") as file:
            return joined(iter(lambda: file.read(PIECE_BYTES), b""))

    def names(self, folder: str) -> list[str]:
        """Returns the names directly in `folder`. A folder that does not exist has none."""
        with explained_errors("read", folder):
            if not self.is_folder(folder or "/"):
                return []
            return os.listdir(self._local(folder) or "/")

    def walk(self, folder: str) -> Iterator[str]:
        """Yields the files below `folder`, as relative paths. It follows links, but no cycles."""
        top = self._local(folder)

        def reraise(error: OSError) -> None:
            raise error

        with explained_errors("read", folder):
            for place, folders, names in os.walk(top, onerror=reraise, followlinks=True):
                links = [name for name in folders if os.path.islink(os.path.join(place, name))]
                for name in links:
                    if contains(os.path.join(place, name), place):
                        folders.remove(name)
                prefix = "" if place == top else os.path.relpath(place, top) + "/"
                yield from (prefix + name for name in names)

    def changed_at(self, path: str) -> float:
        """Returns when a file was last written, in seconds since 1970."""
        with explained_errors("read", path):
            return os.path.getmtime(self._local(path))

    def local_copy(self, path: str) -> str:
        """Returns a local path with the content of `path`, for code that reads only local files."""
        return self._local(path)

    def head(self, path: str, size: int) -> bytes:
        with explained_errors("read", path), open(self._local(path), "rb") as file:
            return file.read(size)

    def publish(self, path: str, data: Contents) -> None:
        """Writes a file whole or not at all, and makes its folder."""
        with explained_errors("write", path):
            _write_atomically(self._local(path), data)

    def upload(self, local: str, target: str) -> None:
        """Copies a local file or folder to a free path on another file system."""
        raise _needs_spark(target)

    def make_folder(self, path: str) -> None:
        with explained_errors("write", path):
            os.makedirs(self._local(path), exist_ok=True)

    def renames_folders_whole(self, path: str) -> bool:
        """Returns whether a folder is renamed in one step there, and not file by file."""
        return True

    def rename(self, source: str, target: str) -> None:
        with explained_errors("write", target):
            os.replace(self._local(source), self._local(target))

    def replace(self, draft: str, target: str) -> None:
        """Moves `draft` to `target`, for cases in which a rename cannot overwrite.

        The old `target` is set aside first, and is deleted only once the new one is in place.
        """
        if not self.exists(target):
            self.rename(draft, target)
            return
        old = temporary_sibling(target, PREVIOUS_ENDING)
        self.rename(target, old)
        try:
            self.rename(draft, target)
        except BaseException:
            self.rename(old, target)
            raise
        self.delete(old)

    def delete(self, path: str) -> None:
        """Deletes a file or a whole folder, if it is there."""
        local = self._local(path)
        with explained_errors("delete", path):
            if os.path.isdir(local) and not os.path.islink(local):
                shutil.rmtree(local)
            elif os.path.lexists(local):
                os.unlink(local)

    def check_writable(self, path: str) -> None:
        """Fails now if nothing can be created in the folder of `path`."""
        probe = temporary_sibling(self._local(path))
        with explained_errors("write", path):
            _write_atomically(probe, b"")
        self.delete(probe)

    def check_file_path(self, path: str) -> None:
        """Fails if `path` names a folder."""
        if path.endswith("/") or self.is_folder(path):
            raise SparkdlError(f"cannot write {display(path)}: it is a folder. Name a file.")

    def find(self, path: str, what: str, named_in: str | None = None) -> str:
        """Returns the absolute path of an input, or fails with the places that were tried.

        `what` says what the input is. `named_in` is the file that names it, if one does.
        """
        if not path:
            raise SparkdlError(f"the path of the {what} is empty.")
        places = list(dict.fromkeys(self.places(path, named_in)))
        for place in places:
            if self.exists(place):
                return place
        raise SparkdlError(
            f'the {what} "{path}" does not exist (looked for {" and ".join(places)}). '
            "Correct the path."
        )

    def places(self, path: str, named_in: str | None) -> Iterator[str]:
        """Yields the absolute paths at which `find` looks, in order."""
        yield absolute(path)
        local = local_path(path)
        if named_in and local is not None and not os.path.isabs(local):
            yield absolute(sibling(named_in, local))

    def _local(self, path: str) -> str:
        local = local_path(path)
        if local is None:
            raise _needs_spark(path)
        return local


def _needs_spark(path: str) -> SparkdlError:
    return SparkdlError(
        f"{path} is not a local path, and only Spark can reach other file systems. "
        "Give Config a SparkContext, or copy the file to this machine."
    )


def _write_atomically(local: str, data: Contents) -> None:
    target = os.path.realpath(local)
    draft = temporary_sibling(target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        with open(draft, "xb") as file:
            file.writelines(pieces(data))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def disk_full(path: str) -> DiskFull:
    return DiskFull(
        f"cannot write {display(path)}: No space left on device. The disk is full, or its quota is "
        "used up. Free some space, or write to another disk."
    )


@contextmanager
def explained_errors(verb: str, path: str) -> Iterator[None]:
    """Turns the system's errors into messages that begin "cannot VERB PATH"."""
    try:
        yield
    except (FileExistsError, NotADirectoryError):
        raise SparkdlError(
            f"cannot {verb} {display(path)}: a part of that path is a file, not a folder."
        ) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full(path) from None
        cause = error.strerror or str(error)
        if verb == "write" and not os.path.isdir(os.path.dirname(absolute(path))):
            cause = f"its folder cannot be made ({cause})"
        raise SparkdlError(f"cannot {verb} {display(path)}: {cause}.") from error
