"""Predicts for rows in the order of their length, so that batches need little padding."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.arrays import Array
from sparkdl.data.arrow_types import is_text_or_bytes, is_variable_list
from sparkdl.data.shards import join_batches
from sparkdl.engine.batches import Predictions

#: A window is the batches whose rows are sorted together. The first is one batch, so that a query
#: for a few rows ends soon, and each further one is this many times as large.
_GROWTH = 8
_MOST_BATCHES = 64
#: The limit for a window's rows, and also for its outputs if they are like those of the last one.
_MOST_BYTES = 32 << 20

#: Takes some rows and the number of their first batch, and gives the predictions of each batch.
Predict = Callable[[Iterable[pa.RecordBatch], int], Iterable[Predictions]]


def predict_by_length(
    batches: Iterator[pa.RecordBatch], columns: Sequence[str], predict: Predict
) -> Iterator[Predictions]:
    """The predictions for each of `batches`, with its rows in their own order.

    A row's length is that of its `columns` together.
    """
    size = 1
    first_batch = 0
    while window := _next_window(batches, size):
        rows = join_batches(window)
        lengths = sum(_lengths(rows.column(name)) for name in columns)
        # The longest come first, so that their memory serves the shorter ones.
        order = np.argsort(-lengths, kind="stable")
        predicted = list(predict([rows.take(order)], first_batch))
        yield from _in_own_order(window, order, predicted)
        first_batch += len(window)
        largest = max(each.outputs.nbytes for each in predicted)
        size = max(1, min(size * _GROWTH, _MOST_BATCHES, _MOST_BYTES // max(1, largest)))


def _next_window(batches: Iterator[pa.RecordBatch], size: int) -> list[pa.RecordBatch]:
    window = []
    window_bytes = 0
    for batch in batches:
        window.append(batch)
        window_bytes += batch.nbytes
        if len(window) == size or window_bytes >= _MOST_BYTES:
            break
    return window


def _lengths(values: pa.Array) -> Array:
    """The bytes of text and the other values in each entry, at any depth. A null has none."""
    lengths: Array
    if is_text_or_bytes(values.type):
        lengths = pc.binary_length(values).fill_null(0).to_numpy().astype(np.int64)
    elif is_variable_list(values.type):
        ends = np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy())
        totals = np.concatenate([[0], np.cumsum(_lengths(values.flatten()))])
        lengths = np.diff(totals[ends], prepend=0)
    elif pa.types.is_struct(values.type):
        lengths = sum(map(_lengths, values.flatten()), np.zeros(len(values), np.int64))
    else:
        lengths = np.ones(len(values), np.int64)
    return lengths


def _in_own_order(
    window: Sequence[pa.RecordBatch], order: Array, predicted: Sequence[Predictions]
) -> Iterator[Predictions]:
    """`predicted` is for the window's rows in `order`."""
    outputs = join_batches([each.outputs for each in predicted])
    causes = [each.errors.get(place) for each in predicted for place in range(len(each.rows))]
    # The caller only adds these counts up, so the first batch has them all.
    truncated = sum(each.truncated for each in predicted)
    ends = np.cumsum([len(rows) for rows in window])
    for rows, places in zip(window, np.split(np.argsort(order), ends[:-1]), strict=True):
        own_causes = enumerate(causes[place] for place in places)
        errors = {place: cause for place, cause in own_causes if cause is not None}
        yield Predictions(rows, outputs.take(places), errors, truncated)
        truncated = 0
