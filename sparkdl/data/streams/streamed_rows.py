"""The rows of a fit on Shards, as the driver finds them and as its trainers are told of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from sparkdl.config.training import TrainingOptions
from sparkdl.data.streams.costs import warn_of_repeated_reading
from sparkdl.data.streams.formats import open_files, own_access
from sparkdl.data.streams.index import RowIndex
from sparkdl.data.streams.listing import AccessOf
from sparkdl.data.streams.projection import Projection
from sparkdl.data.streams.source import Shards
from sparkdl.errors import SettingError, SparkdlError, format_count
from sparkdl.logs import log


@dataclass(frozen=True)
class StreamedRows:
    training: RowIndex
    validation: RowIndex | None
    projection: Projection
    #: For each trainer.
    cache_bytes: int

    def sample(self, count: int) -> pa.RecordBatch:
        """The first training rows in stored order, as a collate sees them."""
        return self.projection(self.training.first_rows(count))

    def digest(self) -> str:
        """The cache's size counts too, since the order follows from it."""
        indexes = [each.digest() for each in (self.training, self.validation) if each]
        parts = (indexes, self.projection.columns, self.cache_bytes)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def announce(self, ranks: int) -> None:
        index = self.training
        rows = format_count(len(index), "training row")
        log.info("Streaming %s from %s.", rows, format_count(len(index.files), "file"))
        warn_of_repeated_reading(index, ranks, self.cache_bytes)


class OpenedShards:
    """Making one lists the files, and finds their columns."""

    def __init__(self, shards: Shards, access_of: AccessOf = own_access) -> None:
        self._cache_bytes = shards._cache_bytes
        #: The training files. Those that validate must have the same columns.
        self.files = open_files(shards._paths, shards._format, access_of)
        self._validation = None
        if shards._validation_paths:
            self._validation = open_files(shards._validation_paths, shards._format, access_of)

    def columns(self, names: Sequence[str] | None) -> StreamedRows:
        """Those columns as they are. With no names, all that are stored."""
        chosen = self.files.stored_columns if names is None else names
        return self.rows(Projection.of_columns(self.files.schema_of(chosen)))

    def rows(self, projection: Projection) -> StreamedRows:
        """Indexes the files for just the columns that the projection needs."""
        training = self.files.index(projection.sources)
        validation = None
        if self._validation:
            # This refuses a column that they lack.
            self._validation.schema_of(projection.sources)
            validation = self._validation.index_as(training.schema)
            _refuse_shared_files(training, validation)
        return StreamedRows(training, validation, projection, self._cache_bytes)


def check_validation(options: TrainingOptions, data: object) -> None:
    """Before any file or row is read. `data` is what the user has given to `fit`."""
    if not isinstance(data, Shards):
        options.require_validation(bool(options.validationIndicatorCol))
        return
    if options.validationIndicatorCol:
        raise SettingError(
            "validationIndicatorCol does not work with Shards, since all the rows would have to "
            "be read before the first step. Remove it, keep the validation rows in files of their "
            "own, and name those: Shards(path, validation=...)."
        )
    options.require_validation(bool(data._validation_paths))


def _refuse_shared_files(training: RowIndex, validation: RowIndex) -> None:
    trained = {file.uri for file in training.files}
    for file in validation.files:
        if file.uri in trained:
            raise SparkdlError(
                f"{file.uri} is among both the training and the validation files. Name paths that "
                "have no file in common."
            )
