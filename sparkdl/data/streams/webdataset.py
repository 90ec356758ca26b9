"""WebDataset's tar files as groups of rows, with a column for each ending of their members."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from sparkdl.data.streams.index import CHUNK_BYTES, Chunks, FileSet, Groups, RowIndex
from sparkdl.data.streams.listing import expand_braces
from sparkdl.data.streams.stored_files import StoredFile, in_parallel, opened
from sparkdl.data.streams.tar_counts import INDEX_NAME, KIND, count_samples, read_index
from sparkdl.data.streams.tar_samples import KEY, StoredSample, Value, column_type, read_samples
from sparkdl.errors import SparkdlError, format_names
from sparkdl.storage.paths import absolute

#: This column has a sample's image, since one data set often has several kinds of image file.
IMAGE = "image"
_IMAGE_ENDINGS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm")
_COMPRESSED_ENDINGS = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
#: Where an index has spared reading all headers, this many samples show the columns.
_EXAMINED_SAMPLES = 100


def is_tar_name(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED_ENDINGS))


def refuse_missing_tars(paths: Sequence[str], files: Sequence[StoredFile]) -> None:
    """A folder that one of the paths names must have all the tars that its index.json lists."""
    named = {absolute(each) for path in paths for each in expand_braces(path)}
    in_folder = {}
    for file in files:
        root = file.uri.removesuffix(f"/{file.name}")
        if root in named:
            in_folder[file.uri.rpartition("/")[0]] = file
    found = {file.uri for file in files}
    for listed in in_parallel(read_index, in_folder.values()):
        if missing := [uri for uri in listed if uri not in found]:
            raise SparkdlError(
                f"{format_names(missing, 3)} should be there by the {INDEX_NAME} of its folder, "
                "but is missing or empty. Restore it. To train without it, name the other tars "
                'with a pattern, as in "FOLDER/*.tar".'
            )


class TarFiles(FileSet):
    def __init__(self, name: str, files: Sequence[StoredFile]) -> None:
        self.name = name
        for file in files:
            if file.name.lower().endswith(_COMPRESSED_ENDINGS):
                raise SparkdlError(
                    f"{file.uri} is compressed, so it cannot be read from the middle. Decompress "
                    "it to a plain .tar."
                )
        counts = count_samples(files)
        self._files = files
        self._groups = Groups.of([each.groups() for each in counts]) if counts else None
        if not self._groups:
            raise SparkdlError(f"{name} has no samples.")
        endings = [KEY, *_first_endings(files[self._groups.file[0]])]
        endings += [ending for each in counts for ending in each.endings]
        self._endings = list(dict.fromkeys(endings))
        if not set(endings).isdisjoint(_IMAGE_ENDINGS):
            endings.append(IMAGE)
        self.schema = pa.schema({ending: column_type(ending) for ending in endings})

    @property
    def stored_columns(self) -> list[str]:
        return self._endings

    def index_as(self, schema: pa.Schema) -> "TarIndex":
        assert self._groups
        return TarIndex(self._files, self._groups, schema)


@dataclass(frozen=True)
class TarIndex(RowIndex):
    def _chunks(self, group: int, count: int, stop: threading.Event | None) -> Chunks:
        offset = int(self.groups.place[group])
        endings = set(self.schema.names)
        if IMAGE in endings:
            endings.update(_IMAGE_ENDINGS)
        with (
            opened(self.file_of(group), KIND, stop) as source,
            closing(read_samples(source, offset, endings)) as samples,
        ):
            chunk: list[StoredSample] = []
            for sample in islice(samples, count):
                if chunk and sample.offset - chunk[0].offset >= CHUNK_BYTES:
                    yield self._as_rows(chunk)
                    chunk = []
                chunk.append(sample)
            if count == self.groups.rows[group]:
                self._require_end(group, next(samples, None))
            yield self._as_rows(chunk)

    def _as_rows(self, samples: Sequence[StoredSample]) -> pa.RecordBatch:
        columns = {name: [_value(each, name) for each in samples] for name in self.schema.names}
        return pa.RecordBatch.from_pydict(columns, self.schema)

    def _require_end(self, group: int, following: StoredSample | None) -> None:
        """An index that counts too few samples would leave some out of every epoch."""
        groups = self.groups
        is_last = group + 1 == len(groups) or groups.file[group + 1] != groups.file[group]
        expected = None if is_last else groups.place[group + 1]
        if (following.offset if following else None) != expected:
            raise self._miscounted(group)

    def _miscounted(self, group: int) -> SparkdlError:
        return SparkdlError(
            f"{self.file_of(group).uri} has other samples than the {INDEX_NAME} beside it counts. "
            f"Delete that {INDEX_NAME}."
        )


def _value(sample: StoredSample, column: str) -> Value | None:
    if column == KEY:
        return sample.key
    endings = (IMAGE, *_IMAGE_ENDINGS) if column == IMAGE else (column,)
    return next((sample.members[each] for each in endings if each in sample.members), None)


def _first_endings(file: StoredFile) -> list[str]:
    """It reads the classes too, so that the driver warns if they are names and not numbers."""
    with opened(file, KIND) as source, closing(read_samples(source, 0, ["cls"])) as samples:
        return [ending for each in islice(samples, _EXAMINED_SAMPLES) for ending in each.members]
