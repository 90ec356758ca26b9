"""The record of a search: an Optuna study, which holds the train trials too."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.extras import require_extra
from sparkdl.storage.files import Storage, display

SEARCH_VERSION = 1
#: The states of a trial that count towards `max_trial_count`, and towards a ranking.
FINISHED = ("complete", "pruned", "failed")


@dataclass(frozen=True)
class Row:
    #: A train trial has the number of the search trial whose parameters it has.
    trial: int
    stage: str
    #: One of FINISHED, or "waiting", "running" or "rejected".
    state: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    value: float | None = None
    seconds: float | None = None
    message: str = ""


class Ledger:
    """Every change is saved at once, as a whole file, so a search can be killed at any moment."""

    def __init__(
        self,
        storage: Storage,
        path: str,
        identity: Mapping[str, Any],
        pruner: str,
        seed: int,
        grid: Sequence[dict[str, Any]] | None,
    ) -> None:
        """`identity` is what must not change between a search and its resumption."""
        self._optuna = optuna = require_extra("optuna", "search", "A search")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._storage, self._path, self._grid = storage, path, grid
        self.maximizes = identity["goal"] == "maximize"
        self._logs = logs = self._read() if storage.exists(path) else []

        class Journal(optuna.storages.journal.BaseJournalBackend):  # type: ignore[misc, name-defined]
            def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
                return logs[log_number_from:]

            def append_logs(self, new: list[dict[str, Any]]) -> None:
                logs.extend(json.loads(json.dumps(new)))

        # With the same seed, a resumed search would draw its first trials again.
        seed = (seed + len(logs)) % 2**32
        sampler = optuna.samplers.RandomSampler(seed)
        if identity["algorithm"] == "tpe":
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=8)
        pruners = optuna.pruners
        self._study = optuna.create_study(
            storage=optuna.storages.JournalStorage(Journal()),
            study_name="sparkdl",
            direction=identity["goal"],
            sampler=sampler,
            pruner=pruners.MedianPruner(4) if pruner == "median" else pruners.NopPruner(),
            load_if_exists=True,
        )
        self._check(json.loads(json.dumps(identity)))
        self._requeue_interrupted()

    def rows(self) -> list[Row]:
        """Search trials in order, and then train trials. Interrupted ones have left no row."""
        rows = []
        for each in self._study.get_trials(False):
            if "outcome" in each.user_attrs or each.state == self._optuna.trial.TrialState.RUNNING:
                outcome = each.user_attrs.get("outcome", {"state": "running"})
                rows.append(Row(each.number, "search", parameters=each.params, **outcome))
        saved = self._study.user_attrs
        return rows + [Row(**saved[key]) for key in saved if key.startswith("train ")]

    def ranked(self, stage: str) -> list[Row]:
        """The complete trials, best first. Of equal ones, the earlier is first."""
        rows = [row for row in self.rows() if (row.stage, row.state) == (stage, "complete")]
        sign = -1 if self.maximizes else 1
        return sorted(rows, key=lambda row: (sign * (row.value or 0), row.trial))

    @property
    def rankings(self) -> int:
        """How many search trials had finished at the last ranking."""
        return int(self._study.user_attrs.get("ranked", 0))

    def ask(self) -> Any:
        """Optuna's next trial, or None once a grid is used up."""
        waiting = self._study.get_trials(False, [self._optuna.trial.TrialState.WAITING])
        if self._grid is not None and not waiting:
            used = len([row for row in self.rows() if row.stage == "search"])
            if used >= len(self._grid):
                return None
            self._study.enqueue_trial(self._grid[used])
        return self._study.ask()

    def replay(self, row: Row) -> Any:
        return self._optuna.trial.FixedTrial(dict(row.parameters), row.trial)

    def tell(
        self,
        trial: Any,
        state: str,
        value: float | None = None,
        seconds: float | None = None,
        message: str = "",
    ) -> None:
        outcome = {"state": state, "value": value, "seconds": seconds, "message": message}
        trial.set_user_attr("outcome", outcome)
        if state == "complete":
            self._study.tell(trial, value)
        else:
            # As pruned, a failure teaches the sampler to keep away. As failed, it is forgotten.
            self._study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)
        self.save()

    def promote(self, rows: Sequence[Row], finished: int) -> None:
        for row in rows:
            self._put(Row(row.trial, "train", "waiting", row.parameters))
        self._study.set_user_attr("ranked", finished)
        self.save()

    def note(self, row: Row) -> None:
        """Of a train trial."""
        self._put(row)
        self.save()

    def save(self) -> None:
        lines = [json.dumps(each) + "\n" for each in list(self._logs)]
        self._storage.publish(self._path, "".join(lines).encode())

    def _put(self, row: Row) -> None:
        self._study.set_user_attr(f"train {row.trial}", asdict(row))

    def _requeue_interrupted(self) -> None:
        for row in (each for each in self.rows() if each.state == "running"):
            if row.stage == "train":
                self._put(replace(row, state="waiting"))
            else:
                self._study.tell(row.trial, state=self._optuna.trial.TrialState.FAIL)
                self._study.enqueue_trial(dict(row.parameters))

    def _read(self) -> list[dict[str, Any]]:
        try:
            return list(map(json.loads, self._storage.read(self._path).splitlines()))
        except ValueError:
            raise SparkdlError(
                f"{display(self._path)} is damaged. Restore it, or give another output."
            ) from None

    def _check(self, identity: dict[str, Any]) -> None:
        saved = self._study.user_attrs
        if saved.get("version", SEARCH_VERSION) > SEARCH_VERSION:
            raise SparkdlError(
                f"{display(self._path)} has format version {saved['version']}. Upgrade sparkdl."
            )
        before = saved.get("identity", {})
        if changed := [name for name in before if identity.get(name) != before[name]]:
            raise SparkdlError(
                f"{display(self._path)} is of a search with another {' and '.join(changed)}, whose "
                "trials cannot be compared with these. Undo the change, or give another output."
            )
        if "version" not in saved:
            self._study.set_user_attr("version", SEARCH_VERSION)
            self._study.set_user_attr("identity", identity)
