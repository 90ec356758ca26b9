"""What a model's scores stand for, and a batch of labels as a tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparkdl.arrays import Array
from sparkdl.data.labels import Classes, class_key
from sparkdl.errors import BadRecord, format_count

#: The values of the Param `task`.
CLASSIFICATION = "classification"
MULTILABEL = "multilabel"
REGRESSION = "regression"

#: The columns of the rows, and the keys of a batch.
LABEL = "label"
WEIGHT = "weight"

#: What transformers calls each task.
PROBLEM_TYPES = {
    CLASSIFICATION: "single_label_classification",
    MULTILABEL: "multi_label_classification",
    REGRESSION: "regression",
}


@dataclass(frozen=True)
class Targets:
    #: CLASSIFICATION, MULTILABEL or REGRESSION.
    kind: str
    #: The scores that the model gives for a row: one for each class, or for each predicted number.
    count: int
    #: The name of each class, if the labels are text.
    names: Classes = ()
    #: A regression's label is an array or a vector, and not one number.
    is_vector: bool = False

    @property
    def shown_names(self) -> list[str]:
        """A name for each score. Classes with no names go by their numbers."""
        return list(self.names) or [str(number) for number in range(self.count)]

    def transformers_settings(self) -> dict[str, Any]:
        """The attributes of a config of transformers that say the same."""
        names = self.shown_names
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: number for number, name in enumerate(names)},
            "problem_type": PROBLEM_TYPES[self.kind],
        }

    def encode(self, labels: pa.Array) -> Tensor:
        """A class number for each row as int64, or else float32 in the shape of the scores.

        For a regression of one number that shape is N, and otherwise N x `count`.
        """
        if labels.null_count:
            raise BadRecord("its label is missing.")
        if self.kind == CLASSIFICATION:
            return torch.from_numpy(self.class_numbers(labels))
        if self.kind == MULTILABEL:
            return torch.from_numpy(self._class_flags(labels))
        if self.is_vector:
            return torch.from_numpy(self._number_rows(labels))
        return torch.from_numpy(_finite_numbers(labels))

    def to_json(self) -> dict[str, Any]:
        return {
            "task": self.kind,
            "count": self.count,
            "names": list(self.names),
            "isVector": self.is_vector,
        }

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Targets":
        return Targets(values["task"], values["count"], tuple(values["names"]), values["isVector"])

    def class_numbers(self, labels: pa.Array) -> Array:
        """The int64 number of each name or number."""
        if self.names:
            numbers = _numbers_by_name(self.names)
            found = [numbers.get(class_key(name or "")) for name in labels.to_pylist()]
            values = np.array(found, np.float64)
        else:
            values = labels.cast(pa.float64()).to_numpy(zero_copy_only=False)
        # The classes come from these same rows, so only a missing label can be without one.
        if np.isnan(values).any():
            raise BadRecord("its label is missing.")
        return values.astype(np.int64)

    def _class_flags(self, labels: pa.Array) -> Array:
        """Text and whole numbers list a row's classes. Other types have a value for each class."""
        listed = labels.flatten()
        if not (self.names or pa.types.is_integer(listed.type)):
            return self._number_rows(labels)
        rows = np.repeat(np.arange(len(labels)), labels.value_lengths().to_numpy())
        if self.names:
            # Splitting an empty string gives one empty name, which means that there are none.
            is_named = np.array([bool((name or "").strip()) for name in listed.to_pylist()], bool)
            listed = listed.filter(is_named)
            rows = rows[is_named]
        flags = np.zeros((len(labels), self.count), np.float32)
        flags[rows, self.class_numbers(listed)] = 1
        return flags

    def _number_rows(self, labels: pa.Array) -> Array:
        for length in labels.value_lengths().to_pylist():
            if length != self.count:
                raise BadRecord(
                    f"its label has {format_count(length, 'value')}, but most have {self.count:,}."
                )
        return _finite_numbers(labels.flatten()).reshape(len(labels), self.count)


def _finite_numbers(values: pa.Array) -> Array:
    doubles = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if not (np.abs(doubles) <= np.finfo(np.float32).max).all():
        raise BadRecord("its label has a null, NaN or an infinite number.")
    numbers: Array = doubles.astype(np.float32)
    return numbers


@lru_cache(maxsize=1)
def _numbers_by_name(names: Classes) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
