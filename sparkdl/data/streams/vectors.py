"""Turns Spark ML's vectors, as parquet stores them, into the dense lists that a collate sees."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl.data.arrow_types import VECTOR
from sparkdl.data.streams.column_types import with_inner_types
from sparkdl.errors import SparkdlError

#: "type" is 0 for a sparse vector. A dense one has only "values".
STORED_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def type_with_dense_vectors(kind: pa.DataType) -> pa.DataType:
    return VECTOR if kind == STORED_VECTOR else with_inner_types(kind, type_with_dense_vectors)


def with_dense_vectors(array: pa.Array) -> pa.Array:
    """The same values, with the vectors at any depth as lists of float32."""
    kind = array.type
    wanted = type_with_dense_vectors(kind)
    if kind == wanted:
        return array
    if kind == STORED_VECTOR:
        return _dense(array)
    if pa.types.is_struct(kind):
        fields = [with_dense_vectors(each) for each in array.flatten()]
        # pyarrow 18 aborts the process if a map's entries have a mask, even one with no nulls.
        mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(fields, fields=list(wanted), mask=mask)
    own_buffers = array.buffers()[: kind.num_buffers]
    elements = with_dense_vectors(array.values)
    if pa.types.is_map(kind):
        elements = pa.StructArray.from_arrays(elements.flatten(), fields=list(wanted.field(0).type))
    return pa.Array.from_buffers(
        wanted, len(array), own_buffers, offset=array.offset, children=[elements]
    )


def _dense(vectors: pa.StructArray) -> pa.Array:
    kinds, sizes, indices, values = vectors.flatten()
    is_sparse = kinds.fill_null(1).to_numpy() == 0
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), counts)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    with np.errstate(over="ignore"):
        numbers = values.flatten().to_numpy(zero_copy_only=False).astype(np.float32)
    if is_sparse.any():
        row = np.repeat(np.arange(len(vectors)), counts)
        places = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
        places[is_sparse[row]] = indices.filter(is_sparse).flatten().to_numpy()
        if ((places < 0) | (places >= lengths[row])).any():
            raise SparkdlError("a sparse vector has an index beyond its size. Correct that row.")
        dense = np.zeros(offsets[-1], np.float32)
        dense[offsets[row] + places] = numbers
        numbers = dense
    return pa.ListArray.from_arrays(
        pa.array(offsets, pa.int32()), numbers, type=VECTOR, mask=vectors.is_null()
    )
