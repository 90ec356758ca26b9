import pytest

from sparkdl.engine.clock import DeviceClock


class Timeline:
    """A host, and a device that does in order what the host has queued. Times are in seconds."""

    def __init__(self):
        self.host = 0.0
        self.device = 0.0

    def launch(self, seconds):
        self.device = max(self.device, self.host) + seconds


class Event:
    def record(self, timeline):
        timeline.launch(0)
        self._timeline = timeline
        self._reached = timeline.device

    def synchronize(self):
        self._timeline.host = max(self._timeline.host, self._reached)

    def elapsed_time(self, end):
        assert max(self._reached, end._reached) <= self._timeline.host, "CUDA would raise"
        return 1000 * (end._reached - self._reached)


def run(steps, reading_s, computing_s):
    """Returns the clock's seconds, and the most that the host was ever ahead."""
    timeline = Timeline()
    clock = DeviceClock(Event, lambda: timeline)
    lead = 0
    for _ in range(steps):
        timeline.host += reading_s
        clock.lap("data")
        timeline.launch(computing_s)
        clock.lap("gradients")
        timeline.launch(1)
        clock.lap("updates")
        lead = max(lead, timeline.device - timeline.host)
    clock.settle()
    return [clock.seconds[phase] for phase in ("data", "gradients", "updates")], lead


def test_reading_that_the_device_does_not_wait_for_costs_nothing():
    seconds, _ = run(steps=50, reading_s=4, computing_s=9)
    assert seconds == pytest.approx([4, 450, 50])


def test_the_time_for_which_the_device_is_idle_counts_as_data():
    seconds, _ = run(steps=50, reading_s=14, computing_s=9)
    assert seconds == pytest.approx([14 + 49 * 4, 450, 50])


def test_the_host_stays_within_a_few_steps_of_the_device():
    _, lead = run(steps=50, reading_s=0, computing_s=9)
    assert 20 <= lead <= 40
