"""Turns a column of texts into a batch of tokens, padded to its longest row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparkdl.data.padding import padded_length
from sparkdl.engine.task import BuiltInTask
from sparkdl.errors import BadRecord, SettingError
from sparkdl.models.text.pretrained import Pretrained

#: The columns of the rows. The second text of a pair is optional.
TEXT = "text"
PAIR = "pair"
#: The keys of a batch: the keywords of the model's forward, and a bool for each row that was cut.
INPUTS = "inputs"
TRUNCATED = "truncated"
#: The name of the output with a row's scores or its embedding.
VALUES = "values"

#: Tokenizing takes memory for a whole text, however little of it is kept. So a text is first cut
#: to this many characters for each token that the model may get.
_CHARACTERS_PER_TOKEN = 200


@dataclass(eq=False, kw_only=True)
class TextTask(BuiltInTask):
    #: The most tokens of a row.
    max_length: int

    @property
    def determines_model(self) -> bool:
        return True

    @property
    def has_hub_model(self) -> bool:
        return True

    def truncated_count(self, batch: Mapping[str, Any]) -> int:
        return int(batch[TRUNCATED].sum())


def read_texts(column: pa.Array, what: str = "text") -> list[str]:
    """Spark's strings may hold any bytes. Those that are not UTF-8 become U+FFFD."""
    if column.null_count:
        raise BadRecord(f"its {what} is null.")
    return [data.decode(errors="replace") for data in column.cast(pa.large_binary()).to_pylist()]


def shorten(text: str, max_length: int, keeps_end: bool = False) -> str:
    most = _CHARACTERS_PER_TOKEN * max_length
    return text[-most:] if keeps_end else text[:most]


def check_room(pretrained: Pretrained, max_length: int, is_pair: bool = False) -> None:
    with pretrained.tokenizing() as tokenizer:
        least = tokenizer.num_special_tokens_to_add(is_pair) + (2 if is_pair else 1)
    if max_length < least:
        raise SettingError(
            f"maxLength is {max_length}, which leaves no room beside the tokenizer's special "
            f"tokens. Make it {least} or more."
        )


def encode_texts(
    tokenizer: Any, columns: Mapping[str, Sequence[str]], max_length: int
) -> dict[str, Any]:
    """A batch with INPUTS, each of N x the longest row, and TRUNCATED.

    `columns` has the texts by the tokenizer's keyword for them, such as "text" and "text_pair".
    """
    keeps_end = tokenizer.truncation_side == "left"
    short = {
        keyword: [shorten(text, max_length, keeps_end) for text in texts]
        for keyword, texts in columns.items()
    }
    encoded = dict(tokenizer(**short, return_attention_mask=True, verbose=False))
    truncated = []
    for row, ids in enumerate(encoded["input_ids"]):
        is_too_long = len(ids) > max_length
        if is_too_long:
            own = {keyword: [texts[row]] for keyword, texts in short.items()}
            cut = tokenizer(
                **own, return_attention_mask=True, truncation=True, max_length=max_length
            )
            for name, values in encoded.items():
                values[row] = cut[name][0]
        if not ids:
            # No model takes an empty sequence.
            for name, values in encoded.items():
                values[row] = [0 if name == "token_type_ids" else 1]
            encoded["input_ids"][row] = [start_token(tokenizer)]
        is_shortened = any(len(short[key][row]) < len(columns[key][row]) for key in columns)
        truncated.append(is_too_long or is_shortened)
    fillers = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}
    inputs = {
        name: pad(values, fillers.get(name, 0), tokenizer.padding_side, max_length)
        for name, values in encoded.items()
    }
    return {INPUTS: inputs, TRUNCATED: torch.tensor(truncated)}


def start_token(tokenizer: Any) -> int:
    """What stands for a text that has no tokens."""
    known = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
    return int(next(each for each in known if each is not None))


def pad(
    rows: Sequence[Sequence[int]], filler: int, side: str = "right", max_length: int = 0
) -> Tensor:
    """N x the longest row, as int64. For XLA, that is rounded up as far as `max_length`."""
    length = padded_length(max(map(len, rows)), max_length)
    padded = np.full((len(rows), length), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        start = length - len(row) if side == "left" else 0
        target[start : start + len(row)] = row
    return torch.from_numpy(padded)
