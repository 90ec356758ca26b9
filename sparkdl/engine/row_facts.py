"""What the driver knows of a fit's rows."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from sparkdl.data.streams.streamed_rows import StreamedRows


@dataclass(frozen=True)
class RowFacts:
    train_count: int
    validation_count: int
    schema: pa.Schema
    #: Gives that many training rows, if there are as many.
    sample: Callable[[int], pa.RecordBatch]
    #: Gives a text that is the same only for the same rows, and may be slow.
    digest: Callable[[], str]
    #: Set if the trainers read the rows from the user's files themselves.
    streamed: StreamedRows | None = None

    @staticmethod
    def of_streamed(rows: StreamedRows) -> "RowFacts":
        return RowFacts(
            train_count=len(rows.training),
            validation_count=len(rows.validation or ()),
            schema=rows.projection.schema,
            sample=rows.sample,
            digest=rows.digest,
            streamed=rows,
        )
