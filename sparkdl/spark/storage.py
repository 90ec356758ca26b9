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
from sparkdl.spark.deployment import check_outlives_driver, submitted_files
from sparkdl.spark.failures import explained
from sparkdl.spark.session import context_of, scratch_folder
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import (
    LARGE_BYTES,
    Contents,
    LargeFile,
    scratch_file,
    writing_scratch,
)
from sparkdl.storage.moving import refuse_incomplete
from sparkdl.storage.paths import absolute, contains, local_path, temporary_sibling

#: Py4J copies a byte array several times on its way, so large files go in pieces.
_CHUNK_BYTES = 8 << 20
#: The characters to which Hadoop gives a meaning in a pattern.
_WILDCARD = re.compile(r"[*?\[\]{}\\]")
#: A comma outside braces. A source of SequenceFiles may list several patterns, separated by these.
_SEPARATOR = re.compile(r",(?![^{]*})")
#: These rename a folder in one step. Any other may copy its files one by one, as S3 does.
_WHOLE_RENAMES = ("file", "hdfs", "webhdfs", "swebhdfs")
#: Hadoop's names for what S3A can do: show a file only once it is closed, and tag its content.
_ABORTABLE = "fs.capability.outputstream.abortable"
_ETAGS = "fs.capability.etags.available"


class HadoopStorage(Storage):
    """Reaches remote paths through Hadoop.

    Local paths are left to Python, since Hadoop would write checksum files beside them.
    """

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
                statuses = system.globStatus(target) or ()
                found += [status.getPath().toString() for status in statuses]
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
                    # Spark does not read hidden files.
                    return name[0] not in "._" and bool(glob.matches(name))
        return False

    def read(self, path: str) -> bytes:
        if _is_local(path):
            return super().read(path)
        with explained(f"read {path}"):
            system, target = self._open(path)
            with closing(system.open(target)) as stream:
                chunks = []
                while chunk := self._read_up_to(stream, _CHUNK_BYTES):
                    chunks.append(chunk)
                return b"".join(chunks)

    def read_large(self, path: str) -> Contents:
        if _is_local(path):
            return super().read_large(path)
        with explained(f"read {path}"):
            system, target = self._open(path)
            if system.getFileStatus(target).getLen() < LARGE_BYTES:
                return self.read(path)
            with writing_scratch():
                copy = LargeFile(scratch_file())
            jvm = self._sc._jvm
            with (
                closing(system.open(target)) as stream,
                closing(jvm.java.io.FileOutputStream(copy.path)) as local,
            ):
                jvm.org.apache.commons.io.IOUtils.copyLarge(stream, local)
            return copy

    def names(self, folder: str) -> list[str]:
        # The folder that holds hdfs:/a is "hdfs:", which needs its slash to be a URI.
        if _is_local(f"{folder}/"):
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
            top = system.makeQualified(target).toUri().getPath()
            files = system.listFiles(target, True)
            while files.hasNext():
                path = files.next().getPath().toUri().getPath()
                yield path.removeprefix(top).lstrip("/")

    def changed_at(self, path: str) -> float:
        if _is_local(path):
            return super().changed_at(path)
        with explained(f"read {path}"):
            system, target = self._open(path)
            return float(system.getFileStatus(target).getModificationTime()) / 1000

    def head(self, path: str, size: int) -> bytes:
        if _is_local(path):
            return super().head(path, size)
        with explained(f"read {path}"):
            system, target = self._open(path)
            with closing(system.open(target)) as stream:
                return self._read_up_to(stream, size)

    def upload(self, local: str, target: str) -> None:
        with explained(f"write {target}"):
            system, path = self._open(target)
            system.copyFromLocalFile(False, False, self._hadoop_path(f"file:{local}"), path)

    def local_copy(self, path: str) -> str:
        """The copy lasts as long as the SparkContext, and is made again if the original changes."""
        if _is_local(path):
            return super().local_copy(path)
        if self.is_folder(path):
            refuse_incomplete(self, path)
        with explained(f"read {path}"):
            system, source = self._open(path)
            name, size = _fingerprint(system, source)
            local = os.path.join(scratch_folder(self._sc), name)
            if not os.path.exists(local):
                log.info("Copying %s to the driver (%s MB).", path, f"{size / 1e6:,.0f}")
                draft = temporary_sibling(local)
                system.copyToLocalFile(False, source, self._hadoop_path(f"file:{draft}"), True)
                os.replace(draft, local)
        return local

    def publish(self, path: str, data: Contents) -> None:
        if _is_local(path):
            super().publish(path, data)
            return
        with explained(f"write {path}"):
            system, target = self._open(path)
            if system.hasPathCapability(target, _ABORTABLE):
                self._put_object(system, target, data)
                return
            draft = temporary_sibling(path)
            created = self._hadoop_path(draft)
            try:
                with closing(system.create(created, False)) as stream:
                    self._write(stream, data)
                if system.getClass().getSimpleName().endswith("DistributedFileSystem"):
                    self._rename_over(system, created, target)
                else:
                    self.replace(draft, path)
            finally:
                system.delete(created, False)

    def make_folder(self, path: str) -> None:
        if _is_local(path):
            super().make_folder(path)
            return
        with explained(f"write {path}"):
            system, target = self._open(path)
            system.mkdirs(target)

    def renames_folders_whole(self, path: str) -> bool:
        if _is_local(path):
            return True
        with explained(f"reach {path}"):
            uri, _ = _behind_mount(*self._open(path))
            return uri.getScheme().lower() in _WHOLE_RENAMES

    def rename(self, source: str, target: str) -> None:
        if _is_local(target):
            super().rename(source, target)
            return
        with explained(f"write {target}"):
            system, old = self._open(source)
            if not system.rename(old, self._hadoop_path(target)):
                raise _rename_refused(target)

    def delete(self, path: str) -> None:
        if _is_local(path):
            super().delete(path)
            return
        with explained(f"delete {path}"):
            system, target = self._open(path)
            system.delete(target, True)

    def check_writable(self, path: str) -> None:
        if _is_local(path):
            check_outlives_driver(self._sc, path)
            super().check_writable(path)
            return
        with explained(f"write {path}"):
            system, created = self._open(temporary_sibling(path))
            renamed = self._hadoop_path(temporary_sibling(path))
            try:
                system.create(created, False).close()
                # Publishing ends with a rename, which a file system may refuse by itself.
                if not system.rename(created, renamed):
                    raise _rename_refused(path)
            finally:
                system.delete(created, False)
                system.delete(renamed, False)

    def spark_path(self, path: str) -> str:
        """A plain path is on Spark's default file system."""
        default = self._sc._jsc.hadoopConfiguration().get("fs.defaultFS")
        if not _is_local(path) or path.startswith("file:") or default.startswith("file:"):
            return absolute(path)
        return self.qualified(path)

    def qualified(self, path: str) -> str:
        """Returns the full URI that Hadoop makes of `path`, from the JVM's working directory."""
        with explained(f"reach {path}"):
            system, target = self._open(path)
            return str(system.makeQualified(target).toString())

    def places(self, path: str, named_in: str | None) -> Iterator[str]:
        yield from super().places(path, named_in)
        local = local_path(path)
        if local and "/" not in local and self._sc._jsc is not None:
            yield from filter(self.exists, submitted_files(self._sc, local))

    def _standard_forms(self, path: str) -> list[str]:
        """Returns forms of `path` that can be compared as text, also with a mount resolved."""
        forms = [path]
        if _is_local(path):
            return forms
        # A net may name a file system that this cluster lacks, in a layer that is not run.
        with suppress(SparkdlError), explained(f"reach {path}"):
            system, target = self._open(path)
            forms.append(_standard_form(system.makeQualified(target).toUri()))
            uri, missing = _behind_mount(system, target)
            forms.append(_standard_form(uri) + missing)
        return list(dict.fromkeys(forms))

    def _read_up_to(self, stream: Any, size: int) -> bytes:
        """Returns fewer bytes only at the end of the stream. Java 8 has no readNBytes."""
        jvm = self._sc._jvm
        buffer = jvm.java.io.ByteArrayOutputStream()
        jvm.org.apache.commons.io.IOUtils.copyLarge(stream, buffer, 0, size)
        return bytes(buffer.toByteArray())

    def _write(self, stream: Any, data: Contents) -> None:
        if isinstance(data, LargeFile):
            # The JVM reads the file itself, which is far faster than Py4J.
            jvm = self._sc._jvm
            with closing(jvm.java.io.FileInputStream(data.path)) as local:
                jvm.org.apache.commons.io.IOUtils.copyLarge(local, stream)
            return
        for start in range(0, len(data), _CHUNK_BYTES):
            stream.write(bytearray(data[start : start + _CHUNK_BYTES]))

    def _put_object(self, system: Any, target: Any, data: Contents) -> None:
        """An object appears whole when its stream is closed, so it needs no draft and no copy."""
        stream = system.create(target, True)
        try:
            self._write(stream, data)
        except BaseException:
            stream.abort()
            raise
        stream.close()

    def _rename_over(self, system: Any, source: Any, target: Any) -> None:
        """HDFS can replace a file in one step, so that there is no moment without one."""
        rename = self._sc._jvm.org.apache.hadoop.fs.Options.Rename
        options = self._sc._gateway.new_array(rename, 1)
        options[0] = rename.OVERWRITE
        system.rename(source, target, options)

    def _open(self, path: str) -> tuple[Any, Any]:
        """Returns Hadoop's FileSystem for `path`, and its Path."""
        target = self._hadoop_path(path)
        return target.getFileSystem(self._sc._jsc.hadoopConfiguration()), target

    def _hadoop_path(self, path: str) -> Any:
        return self._sc._jvm.org.apache.hadoop.fs.Path(path)


def spark_uri(path: str) -> str:
    return f"file:{path}" if local_path(path) else path


def is_pattern(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def escape_pattern(path: str) -> str:
    """Returns a pattern that matches `path` alone."""
    return _WILDCARD.sub(r"\\\g<0>", path)


def _fingerprint(system: Any, source: Any) -> tuple[str, int]:
    """Returns a name that changes with any file at or below `source`, and their size in bytes.

    Folders do not count, since on S3 a folder's modification time is always now.
    """
    # A mount claims the capabilities of what is behind it, but does not pass the tags on.
    has_etags = not _is_mount(system) and system.hasPathCapability(source, _ETAGS)
    digest = hashlib.sha256(system.makeQualified(source).toString().encode())
    total = 0
    files = system.listFiles(source, True)
    while files.hasNext():
        status = files.next()
        size = status.getLen()
        # S3 gives times in whole seconds, which would hide a quick change.
        version = status.getEtag() if has_etags else status.getModificationTime()
        digest.update(repr((status.getPath().toString(), size, version)).encode())
        total += size
    return digest.hexdigest()[:20], total


def _is_mount(system: Any) -> bool:
    return "View" in system.getClass().getSimpleName()


def _behind_mount(system: Any, target: Any) -> tuple[Any, str]:
    """Returns the true URI of `target` or of a folder above it, and the rest of the path."""
    target = system.makeQualified(target)
    if not _is_mount(system):
        return target.toUri(), ""
    # Only a path that exists can be resolved.
    missing = ""
    while not system.exists(target):
        missing = f"/{target.getName()}{missing}"
        target = target.getParent()
    return system.resolvePath(target).toUri(), missing


def _standard_form(uri: Any) -> str:
    """Drops the scheme and the port, since s3 and s3a, or hdfs and webhdfs, reach the same file."""
    scheme = uri.getScheme().lower()
    path = str(uri.getPath()).rstrip("/")
    if scheme == "file":
        return path or "/"
    host = re.sub(r":\d+$", "", uri.getAuthority() or "").lower()
    if scheme.endswith("hdfs"):
        # An HDFS name service does not resolve as a host, and keeps its name.
        with suppress(OSError, UnicodeError):
            host = socket.gethostbyname(host)
    return f"hadoop://{host}{path}"


def _rename_refused(path: str) -> SparkdlError:
    return SparkdlError(f"cannot write {path}: the file system refused to rename.")


def _is_local(path: str) -> bool:
    return local_path(path) is not None
