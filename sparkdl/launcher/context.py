"""What a launched script can ask of sparkdl. Importing it loads no other package."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from sparkdl.errors import SparkdlError

if TYPE_CHECKING:
    import pyarrow as pa

_VARIABLE = "SPARKDL_CONTEXT"
#: The name of the shard that each rank gets.
SHARD_NAME = "train"


@dataclass(frozen=True)
class Context:
    """One process's place in a launch."""

    #: It is None in a parameter server.
    rank: int | None
    worldSize: int
    #: How often the launch has been restarted.
    restarts: int
    #: A folder whose whole files are kept on the driver, and are here again after a restart.
    checkpointDir: str
    #: The folder that has this process's shard, its reports and its result.
    _folder: str
    #: The pickle of the function that is launched, if one is.
    _function_path: str
    #: The rows of the smallest shard. None if the launch has no rows.
    _fewest_rows: int | None

    def rows(self, *, trim: bool = False) -> "pa.Table":
        """This rank's shard of `data`, mapped from a file.

        Shards differ by one row at most. With `trim`, the larger ones leave out their last row.
        """
        if self.rank is None:
            raise SparkdlError("a parameter server has no rows. Only the workers get a shard.")
        if self._fewest_rows is None:
            raise SparkdlError(
                "this launch has no rows. Give it a DataFrame: sparkdl.launch(..., data=df)."
            )
        if trim and not self._fewest_rows:
            raise SparkdlError(
                f"data has fewer rows than the {self.worldSize} ranks, so trim would leave none. "
                "Lower clusterSize or devices."
            )
        import pyarrow as pa

        from sparkdl.data.shards import Shard

        shard = Shard.open(self._folder, SHARD_NAME, self.rank)
        table = pa.Table.from_batches(shard.chunks, shard.schema)
        return table.slice(0, self._fewest_rows) if trim else table

    def report(self, /, **values: Any) -> None:
        """Sends numbers to the progress line, the history, TensorBoard and MLflow.

        `step` says where they belong. Without it, a step ends when a name is reported again.
        """
        numbers = {name: _as_number(name, value) for name, value in values.items()}
        step = numbers.get("step", 0.0)
        if not (step.is_integer() and 0 <= step < 2**63):
            raise SparkdlError(f"report's step must be a whole number, 0 or more, not {step!r}.")
        # The line is one write, so that those of several threads or processes do not mix.
        with open(reports_path(self._folder), "ab", buffering=0) as file:
            file.write(json.dumps(numbers).encode() + b"\n")

    def __repr__(self) -> str:
        return f"Context(rank={self.rank}, worldSize={self.worldSize}, restarts={self.restarts})"


def context() -> Context:
    """In a program that `sparkdl.launch` has started: its rank, its rows and its checkpoints."""
    if _VARIABLE not in os.environ:
        raise SparkdlError(
            "sparkdl.context() works only in a program that sparkdl has launched. Start this one "
            "with sparkdl.launch(spark, ...), or with the command sparkdl launch."
        )
    return _parse(os.environ[_VARIABLE])


def context_environment(given: Context) -> dict[str, str]:
    """The variables from which `context` returns the given one."""
    return {_VARIABLE: json.dumps(asdict(given)), "SPARKDL_CHECKPOINT_DIR": given.checkpointDir}


def reports_path(folder: str) -> str:
    return os.path.join(folder, "reports.jsonl")


def result_path(folder: str) -> str:
    return os.path.join(folder, "result.pickle")


@cache
def _parse(text: str) -> Context:
    return Context(**json.loads(text))


def _as_number(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        try:
            # torch warns if a tensor that needs a gradient is given to `float`.
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            pass
    raise SparkdlError(
        f"report takes one number for each name, but {name} is {value!r:.80}. Report its mean, or "
        "print it."
    )
