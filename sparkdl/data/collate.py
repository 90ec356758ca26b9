"""Turns rows into a dict of tensors, by their Arrow types."""

from typing import Any

import pyarrow as pa
import torch


def default_collate(rows: pa.RecordBatch) -> dict[str, Any]:
    return {name: torch.tensor(rows.column(name).to_pylist()) for name in rows.schema.names}
