"""The record of a search: an Optuna study, which holds the train trials too."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.extras import require_extra
from sparkdl.storage.files import Storage
from sparkdl.storage.paths import display

#: The newest format that can be read. A solver's search writes 1, and an estimator's 2.
SEARCH_VERSION = 2
#: The most changes that an error names. Another kind of estimator changes dozens of Params.
_MOST_CHANGES = 3
#: The states of a trial that count towards `max_trial_count`, and towards a ranking.
FINISHED = ("complete", "pruned", "failed")
#: How an entry of a search's identity can change although the user has changed nothing.
_HINTS = {
    "DataFrame": " If its rows or its split are random, write it to parquet and search on that.",
    "Param model": " A module counts with its starting weights, so give a function that makes it.",
}


@dataclass(frozen=True)
class TrialRow:
    """One trial, as the table of results shows it. The names of the fields are stored."""

    #: A train trial has the number of the search trial whose parameters it has.
    trial: int
    stage: str
    #: One of FINISHED, or "waiting", "running" or "rejected".
    state: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    value: float | None = None
    seconds: float | None = None
    message: str = ""


class Study:
    """The trials of a search and their outcomes.

    Every change is saved at once, as a whole file, so a search can be killed at any moment.
    """

    def __init__(
        self,
        storage: Storage,
        path: str,
        identity: Mapping[str, Any],
        pruner: str,
        seed: int,
        grid: Sequence[dict[str, Any]] | None,
        version: int = 1,
    ) -> None:
        """`identity` is what must not change between a search and its resumption.

        `version` is the format version that a new study is given.
        """
        self._optuna = require_extra("optuna", "search", "A search")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._storage = storage
        self._path = path
        self._grid = grid
        self.maximizes = identity["goal"] == "maximize"
        #: The entries of Optuna's journal, which are the lines of the file.
        self._logs = self._read() if storage.exists(path) else []
        # With the same seed, a resumed search would draw its first trials again.
        seed = (seed + len(self._logs)) % 2**32
        self._optuna_study = self._optuna.create_study(
            storage=_journal_storage(self._optuna, self._logs),
            study_name="sparkdl",
            direction=identity["goal"],
            sampler=_sampler(self._optuna, identity["algorithm"], seed),
            pruner=_pruner(self._optuna, pruner),
            load_if_exists=True,
        )
        self._check_identity(_as_json_values(identity), version)
        self._requeue_interrupted()

    def rows(self) -> list[TrialRow]:
        """Returns search trials in order, then train trials. Interrupted ones have no row."""
        rows = []
        for trial in self._optuna_study.get_trials(deepcopy=False):
            is_running = trial.state == self._optuna.trial.TrialState.RUNNING
            if is_running or "outcome" in trial.user_attrs:
                outcome = trial.user_attrs.get("outcome", {"state": "running"})
                rows.append(TrialRow(trial.number, "search", parameters=trial.params, **outcome))
        for key, saved in self._optuna_study.user_attrs.items():
            if key.startswith("train "):
                rows.append(TrialRow(**saved))
        return rows

    def ranked(self, stage: str) -> list[TrialRow]:
        """Returns the complete trials, best first. Of equal ones, the earlier is first."""
        rows = [row for row in self.rows() if row.stage == stage and row.state == "complete"]
        sign = -1 if self.maximizes else 1
        return sorted(rows, key=lambda row: (sign * (row.value or 0), row.trial))

    @property
    def finished_at_last_ranking(self) -> int:
        """The number of search trials that had finished when they were last ranked."""
        return int(self._optuna_study.user_attrs.get("ranked", 0))

    def ask(self) -> Any:
        """Returns Optuna's next trial, or None once a grid is used up."""
        waiting = self._optuna_study.get_trials(
            deepcopy=False, states=[self._optuna.trial.TrialState.WAITING]
        )
        if self._grid is not None and not waiting:
            used = len([row for row in self.rows() if row.stage == "search"])
            if used >= len(self._grid):
                return None
            self._optuna_study.enqueue_trial(self._grid[used])
        return self._optuna_study.ask()

    def fixed_trial(self, row: TrialRow) -> Any:
        """Returns an Optuna trial that suggests the row's parameters again."""
        return self._optuna.trial.FixedTrial(dict(row.parameters), row.trial)

    def tell(
        self,
        trial: Any,
        state: str,
        value: float | None = None,
        seconds: float | None = None,
        message: str = "",
    ) -> None:
        """Records how a search trial has ended."""
        outcome = {"state": state, "value": value, "seconds": seconds, "message": message}
        trial.set_user_attr("outcome", outcome)
        if state == "complete":
            self._optuna_study.tell(trial, value)
        else:
            # Optuna's sampler ignores failed trials, but learns to avoid the values of pruned ones.
            self._optuna_study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)
        self.save()

    def promote(self, rows: Sequence[TrialRow], finished: int) -> None:
        """Queues a train trial for each row, as the ranking of `finished` search trials."""
        for row in rows:
            self._set_train_trial(TrialRow(row.trial, "train", "waiting", row.parameters))
        self._optuna_study.set_user_attr("ranked", finished)
        self.save()

    def save_train_trial(self, row: TrialRow) -> None:
        self._set_train_trial(row)
        self.save()

    def save(self) -> None:
        lines = [json.dumps(each) + "\n" for each in list(self._logs)]
        self._storage.publish(self._path, "".join(lines).encode())

    def _set_train_trial(self, row: TrialRow) -> None:
        self._optuna_study.set_user_attr(f"train {row.trial}", asdict(row))

    def _requeue_interrupted(self) -> None:
        interrupted = [row for row in self.rows() if row.state == "running"]
        for row in interrupted:
            if row.stage == "train":
                self._set_train_trial(replace(row, state="waiting"))
            else:
                self._optuna_study.tell(row.trial, state=self._optuna.trial.TrialState.FAIL)
                self._optuna_study.enqueue_trial(dict(row.parameters))

    def _read(self) -> list[dict[str, Any]]:
        try:
            return list(map(json.loads, self._storage.read(self._path).splitlines()))
        except ValueError:
            raise SparkdlError(
                f"{display(self._path)} is damaged. Restore it, or give another output."
            ) from None

    def _check_identity(self, identity: dict[str, Any], version: int) -> None:
        """Refuses the study of a different search. A new study is given this identity."""
        saved = self._optuna_study.user_attrs
        if saved.get("version", SEARCH_VERSION) > SEARCH_VERSION:
            raise SparkdlError(
                f"{display(self._path)} has format version {saved['version']}. Upgrade sparkdl."
            )
        before = saved.get("identity", {})
        changed = [name for name in before if identity.get(name) != before[name]]
        if changed:
            named = " and ".join(changed[:_MOST_CHANGES])
            hint = _HINTS.get(changed[0], "")
            raise SparkdlError(
                f"{display(self._path)} is of a search with another {named}, whose trials cannot "
                f"be compared with these. Undo the change, or give another output.{hint}"
            )
        if "version" not in saved:
            self._optuna_study.set_user_attr("version", version)
            self._optuna_study.set_user_attr("identity", identity)


def _journal_storage(optuna: Any, logs: list[dict[str, Any]]) -> Any:
    """Returns a storage for Optuna that keeps its journal in the list `logs`."""

    class Journal(optuna.storages.journal.BaseJournalBackend):  # type: ignore[misc]
        def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
            return logs[log_number_from:]

        def append_logs(self, new: list[dict[str, Any]]) -> None:
            logs.extend(_as_json_values(new))

    return optuna.storages.JournalStorage(Journal())


def _sampler(optuna: Any, algorithm: str, seed: int) -> Any:
    if algorithm == "tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=8)
    return optuna.samplers.RandomSampler(seed)


def _pruner(optuna: Any, name: str) -> Any:
    if name == "median":
        return optuna.pruners.MedianPruner(n_startup_trials=4)
    return optuna.pruners.NopPruner()


def _as_json_values(value: object) -> Any:
    """Returns `value` as it will be read from the file, with lists for tuples."""
    return json.loads(json.dumps(value))
