"""Files on any Hadoop file system, reached with Spark's own settings and credentials."""

import hashlib
import os
import re
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.logs import log
from sparkdl.spark.failures import explained
from sparkdl.spark.session import context_of, scratch_folder
from sparkdl.storage.files import Storage, absolute, contains, local_path, temporary_sibling

#: Py4J copies a byte array several times on its way, so large files go in pieces.
_CHUNK_BYTES = 8 << 20
#: The characters to which Hadoop gives a meaning in a pattern.
_WILDCARD = re.compile(r"[*?\[\]{}\\]")
#: A comma that is not between braces. SequenceFiles take several patterns with those between.
_SEPARATOR = re.compile(r",(?![^{]*})")


class HadoopStorage(Storage):
    """Local paths stay with Python, since Hadoop would leave checksum files beside them."""

    def __init__(self, sc: object) -> None:
        self._sc: Any = context_of(sc)

    def can_reach(self, path: str) -> bool:
        return True

    def exists(self, path: str) -> bool:
        if _is_local(path):
            return super().exists(path)
        with explained(f"reach {path}"):
            system, target = self._open(path)
            return bool(system.exists(target))

    def is_folder(self, path: str) -> bool:
        if _is_local(path):
            return super().is_folder(path)
        with explained(f"reach {path}"):
            system, target = self._open(path)
            return bool(system.isDirectory(target))

    def is_file(self, path: str) -> bool:
        if _is_local(path):
            return super().is_file(path)
        with explained(f"reach {path}"):
            system, target = self._open(path)
            return bool(system.isFile(target))

    def contains(self, folder: str, path: str) -> bool:
        return any(
            contains(outer, inner)
            for outer in self._standard_forms(folder)
            for inner in self._standard_forms(path)
        )

    def matches(self, pattern: str) -> list[str]:
        found: list[str] = []
        if not is_pattern(pattern):
            return found
        for part in {pattern, *filter(None, _SEPARATOR.split(pattern))}:
            # A pattern that Hadoop cannot list is one that no job can read either.
            with suppress(SparkdlError), explained(f"list {part}"):
                system, target = self._open(spark_uri(self.spark_path(part)))
                found += [each.getPath().toString() for each in system.globStatus(target) or ()]
        return found

    def would_match(self, pattern: str, path: str) -> bool:
        pattern_folder, _, name_pattern = pattern.rpartition("/")
        folders = self.matches(pattern_folder) or [pattern_folder]
        # Braces that span several folders leave a last part that is no pattern by itself.
        if not is_pattern(name_pattern) or name_pattern.count("{") != name_pattern.count("}"):
            return False
        while not self.exists(path):
            path, _, name = path.rpartition("/")
            path = path or "/"
            if any(self.contains(each, path) and self.contains(path, each) for each in folders):
                with explained(f"list {pattern}"):
                    glob = self._sc._jvm.org.apache.hadoop.fs.GlobPattern(name_pattern)
                    # Spark passes over hidden files.
                    return name[0] not in "._" and bool(glob.matches(name))
        return False

    def read(self, path: str) -> bytes:
        if _is_local(path):
            return super().read(path)
        with explained(f"read {path}"):
            system, target = self._open(path)
            with closing(system.open(target)) as stream:
                return b"".join(iter(lambda: bytes(stream.readNBytes(_CHUNK_BYTES)), b""))

    def names(self, folder: str) -> list[str]:
        if _is_local(folder):
            return super().names(folder)
        with explained(f"list {folder}"):
            system, target = self._open(f"{folder}/")
            listed = system.listStatus(target) if system.exists(target) else []
            return [each.getPath().getName() for each in listed]

    def walk(self, folder: str) -> Iterator[str]:
        if _is_local(folder):
            yield from super().walk(folder)
            return
        with explained(f"list {folder}"):
            system, target = self._open(folder)
            top, files = (
                system.makeQualified(target).toUri().getPath(),
                system.listFiles(target, True),
            )
            while files.hasNext():
                yield files.next().getPath().toUri().getPath().removeprefix(top).lstrip("/")

    def head(self, path: str, size: int) -> bytes:
        if _is_local(path):
            return super().head(path, size)
        with explained(f"read {path}"):
            system, target = self._open(path)
            with closing(system.open(target)) as stream:
                return bytes(stream.readNBytes(size))

    def upload(self, local: str, target: str) -> None:
        """Copy a local file or folder to a path that is free."""
        with explained(f"write {target}"):
            system, path = self._open(target)
            system.copyFromLocalFile(False, False, self._open(f"file:{local}")[1], path)

    def local_copy(self, path: str) -> str:
        """The copy lasts as long as the SparkContext, and is made again if the original changes."""
        if _is_local(path):
            return super().local_copy(path)
        with explained(f"read {path}"):
            system, source = self._open(path)
            summary, status = system.getContentSummary(source), system.getFileStatus(source)
            children = system.listStatus(source)[:100] if status.isDirectory() else []
            times = [each.getModificationTime() for each in (status, *children)]
            identity = repr((path, summary.getLength(), summary.getFileCount(), times))
            local = os.path.join(
                scratch_folder(self._sc), hashlib.sha256(identity.encode()).hexdigest()[:20]
            )
            if not os.path.exists(local):
                log.info(
                    "Copying %s to the driver (%s MB).", path, f"{summary.getLength() / 1e6:,.0f}"
                )
                draft = temporary_sibling(local)
                system.copyToLocalFile(False, source, self._open(f"file:{draft}")[1], True)
                os.replace(draft, local)
        return local

    def publish(self, path: str, data: bytes) -> None:
        if _is_local(path):
            super().publish(path, data)
            return
        draft = temporary_sibling(path)
        with explained(f"write {path}"):
            system, target = self._open(draft)
            try:
                with closing(system.create(target, False)) as stream:
                    for at in range(0, len(data), _CHUNK_BYTES):
                        stream.write(bytearray(data[at : at + _CHUNK_BYTES]))
                self.replace(draft, path)
            finally:
                system.delete(target, False)

    def rename(self, source: str, target: str) -> None:
        if _is_local(target):
            super().rename(source, target)
            return
        with explained(f"write {target}"):
            system, old = self._open(source)
            if not system.rename(old, self._open(target)[1]):
                raise SparkdlError(f"cannot write {target}: the file system refused to rename.")

    def delete(self, path: str) -> None:
        if _is_local(path):
            super().delete(path)
            return
        with explained(f"delete {path}"):
            system, target = self._open(path)
            system.delete(target, True)

    def spark_path(self, path: str) -> str:
        """A plain path is on Spark's default file system."""
        default = self._sc._jsc.hadoopConfiguration().get("fs.defaultFS")
        if not _is_local(path) or path.startswith("file:") or default.startswith("file:"):
            return absolute(path)
        return self.qualified(path)

    def qualified(self, path: str) -> str:
        """The full URI that Hadoop makes of `path`, from the JVM's own working directory."""
        with explained(f"reach {path}"):
            system, target = self._open(path)
            return str(system.makeQualified(target).toString())

    def places(self, path: str, named_in: str | None) -> Iterator[str]:
        yield from super().places(path, named_in)
        # `spark-submit --files` leaves copies in a folder of Spark's own.
        local = local_path(path)
        if local and "/" not in local and self._sc._jsc is not None:
            shipped = str(self._sc._jvm.org.apache.spark.SparkFiles.get(local))
            if super().exists(shipped):
                yield shipped

    def _standard_forms(self, path: str) -> list[str]:
        """Spellings of `path` that can be compared as text: its own, and that behind a mount."""
        forms = [path]
        if _is_local(path):
            return forms
        # A net may name a file system that this cluster lacks, in a layer that is not run.
        with suppress(SparkdlError), explained(f"reach {path}"):
            system, target = self._open(path)
            target = system.makeQualified(target)
            forms.append(_standard_form(target.toUri()))
            if "View" in system.getClass().getSimpleName():
                # Only a path that exists can be resolved.
                missing = ""
                while not system.exists(target):
                    missing = f"/{target.getName()}{missing}"
                    target = target.getParent()
                forms.append(_standard_form(system.resolvePath(target).toUri()) + missing)
        return forms

    def _open(self, path: str) -> tuple[Any, Any]:
        target = self._sc._jvm.org.apache.hadoop.fs.Path(path)
        return target.getFileSystem(self._sc._jsc.hadoopConfiguration()), target


def spark_uri(path: str) -> str:
    return f"file:{path}" if local_path(path) else path


def is_pattern(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def escape_pattern(path: str) -> str:
    """A pattern that matches `path` alone."""
    return _WILDCARD.sub(r"\\\g<0>", path)


def _standard_form(uri: Any) -> str:
    """Without the scheme and the port, since s3 and s3a, or hdfs and webhdfs, reach one file."""
    scheme = uri.getScheme().lower()
    path = str(uri.getPath()).rstrip("/")
    if scheme == "file":
        return path or "/"
    host = re.sub(r":\d+$", "", uri.getAuthority() or "").lower()
    if scheme.endswith("hdfs"):
        # A name service is no host, and stays as it is.
        with suppress(OSError, UnicodeError):
            host = socket.gethostbyname(host)
    return f"hadoop://{host}{path}"


def _is_local(path: str) -> bool:
    return local_path(path) is not None
