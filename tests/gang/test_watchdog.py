import pytest

from sparkdl.gang.protocol import Heartbeat, Joined
from sparkdl.gang.watchdog import Watchdog
from sparkdl.spark.executors import check_torch
from tests.support import refusal


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lambda at: Heartbeat(1, at), None),
        (
            lambda at: Heartbeat(1, at) if at < 3 else None,
            "nothing has been heard from rank 1 on b for 10 s",
        ),
        (lambda at: Heartbeat(1, 0), "rank 1 on b made no progress for 10 s"),
        (
            lambda at: Heartbeat(1, 0, waiting=True),
            "rank 0 on a, rank 1 on b have waited for each other",
        ),
    ],
)
def test_the_one_who_is_missing_is_named_and_not_the_one_who_waits(second, expected):
    now, complaint = 0, None
    watchdog = Watchdog(10, lambda: now)
    watchdog.under_way = True
    for rank, host in enumerate("ab"):
        watchdog.note(Joined([rank], host))
    while now < 30 and not complaint:
        now += 1
        for heartbeat in filter(None, (Heartbeat(0, 0, waiting=True), second(now))):
            watchdog.note(heartbeat)
        complaint = watchdog.complaint()
    assert complaint.startswith(expected) if expected else complaint is None


def test_a_mismatched_torch_is_named_with_its_host():
    assert "2.13.0+cpu on a, 2.11.1 on b" in refusal(
        check_torch, {"a": "2.13.0+cpu", "b": "2.11.1"}
    )
    assert "2.9 or newer, but have 1.13.0 on a" in refusal(check_torch, {"a": "1.13.0"})
