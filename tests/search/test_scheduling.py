"""The rules of a search, with trials that only wait."""

import shutil
import time

import pytest

from sparkdl import SearchTrialSpec, SparkdlError, TrainTrialSpec
from sparkdl.search.scheduling import PreparedTrial, Rejected, Scheduler
from sparkdl.search.study import Study
from sparkdl.storage.files import Storage
from tests.support import FIXTURES, refusal

IDENTITY = {"goal": "maximize", "algorithm": "grid"}


class Fake:
    """A trial's metric is its one parameter. Below 0 it fails, and above 100 it is ruled out."""

    def __init__(self, values, train_slots=1, dies_at=None):
        self.grid = [{"x": each} for each in values]
        self._train_slots, self._dies_at = train_slots, dies_at
        self.started, self.loads, self._running = [], [], []

    def prepare(self, trial, stage):
        if (x := trial.suggest_int("x", -100, 200)) > 100:
            raise Rejected("too large")
        if (stage, x) == self._dies_at:
            raise KeyboardInterrupt
        return PreparedTrial(
            self._train_slots if stage == "train" else 1, lambda _: self._run(stage, x)
        )

    def _run(self, stage, x):
        self.started.append((stage, x))
        self._running.append(stage)
        self.loads.append((self._running.count("search"), self._running.count("train")))
        time.sleep(0.2 if stage == "train" else 0.05)
        self._running.remove(stage)
        if x == -99:
            raise MemoryError("no room")
        if x < 0:
            raise SparkdlError("it diverged")
        return x

    def search(self, search, train, slots=8, identity=IDENTITY):
        self.study = Study(Storage(), "study", identity, "none", 0, self.grid)
        count = slots if callable(slots) else lambda: slots
        Scheduler(self.study, self, search, train, count, lambda: None).run()
        return [x for stage, x in self.started if stage == "train"]


def test_after_every_m_and_at_the_end_the_untrained_of_the_top_n_are_trained():
    fake = Fake([5, 1, 3, 2, 9, 4, 0, 0, 0, 7])
    assert sorted(fake.search(SearchTrialSpec(10), TrainTrialSpec(2, 3))) == [3, 5, 7, 9]
    assert fake.started.index(("train", 5)) < fake.started.index(("search", 4))


def test_the_goal_may_be_to_minimize():
    assert Fake([5, 1, 3]).search(
        SearchTrialSpec(9), TrainTrialSpec(), identity=IDENTITY | {"goal": "minimize"}
    ) == [1]


def test_the_parallel_limits_are_reached_and_kept():
    (fake := Fake(range(24))).search(SearchTrialSpec(24, 3), TrainTrialSpec(2, 4))
    assert tuple(map(max, zip(*fake.loads, strict=True))) == (3, 2)


def test_a_wide_train_trial_is_not_starved_of_slots():
    (fake := Fake(range(12), train_slots=3)).search(
        SearchTrialSpec(12, 3), TrainTrialSpec(1, 3), slots=3
    )
    assert all(searching + 3 * training <= 3 for searching, training in fake.loads)
    assert [stage for stage, _ in fake.started].index("train") <= 6


def test_failures_are_counted_and_rejections_are_not():
    fake = Fake([101, -1, 102, 4, -2, 8])
    assert fake.search(SearchTrialSpec(3, 1, 2), TrainTrialSpec()) == [4]
    assert [row.state for row in fake.study.rows()] == [
        "rejected",
        "failed",
        "rejected",
        "complete",
        "failed",
        "complete",
    ]


def test_too_many_failures_stop_it_and_a_higher_limit_resumes_it():
    values = [3, -1, -2, 6]
    assert "Trial 1: it diverged" in refusal(
        Fake(values).search, SearchTrialSpec(4, 1, 1), TrainTrialSpec()
    )
    (fake := Fake(values)).search(SearchTrialSpec(4, 1, 2), TrainTrialSpec())
    assert fake.started == [("search", 6), ("train", 6)]


@pytest.mark.parametrize("dies_at", [("search", 9), ("train", 5)])
def test_a_resumed_search_repeats_no_finished_trial(dies_at):
    values, specs = [5, 1, 3, 2, 9, 4], (SearchTrialSpec(6), TrainTrialSpec(1, 3))
    with pytest.raises(KeyboardInterrupt):
        (first := Fake(values, dies_at=dies_at)).search(*specs)
    done = {(row.stage, row.value) for row in first.study.rows() if row.state == "complete"}
    (second := Fake(values)).search(*specs)
    assert not done.intersection(second.started)
    assert done.union(second.started) == {
        *(("search", x) for x in values),
        ("train", 5),
        ("train", 9),
    }
    assert "another goal" in refusal(
        second.search, *specs, identity=IDENTITY | {"goal": "minimize"}
    )


def test_a_study_of_version_1_goes_on():
    shutil.copy(FIXTURES / "version_1.journal", "study")
    assert (fake := Fake([5, 1, 7])).search(SearchTrialSpec(3), TrainTrialSpec()) == [7]
    assert fake.started == [("search", 7), ("train", 7)]


def test_an_unforeseen_error_fails_its_trial_alone():
    assert (fake := Fake([-99, 4])).search(SearchTrialSpec(2), TrainTrialSpec()) == [4]
    assert fake.study.rows()[0].message == "MemoryError: no room"


def test_a_trial_that_ends_with_spark_is_run_again():
    def gone():
        raise SparkdlError("Spark has stopped.")

    specs = SearchTrialSpec(2), TrainTrialSpec()
    assert "Spark has stopped" in refusal(Fake([4, -1]).search, *specs, slots=gone)
    (fake := Fake([4, -1])).search(*specs)
    assert fake.started == [("search", -1), ("train", 4)]


def test_executors_that_come_late_are_used():
    fake = Fake(range(8))
    fake.search(SearchTrialSpec(8, 3), TrainTrialSpec(), lambda: 1 + 2 * (len(fake.started) > 1))
    assert (fake.loads[:2], max(fake.loads)) == ([(1, 0), (1, 0)], (3, 0))


def test_a_finished_search_trains_more_of_its_best_when_asked():
    assert Fake([5, 1, 3]).search(SearchTrialSpec(3), TrainTrialSpec(1)) == [5]
    assert Fake([5, 1, 3]).search(SearchTrialSpec(3), TrainTrialSpec(2)) == [3]
