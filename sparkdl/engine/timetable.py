"""When a run reports, validates and saves."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timetable:
    """All counts are of iterations, and an interval of 0 means never."""

    first_iteration: int
    max_iteration: int
    #: The records that all trainers together take in an iteration.
    records_per_iteration: float
    report_interval: int
    #: A report gives the mean of this many of the latest losses.
    averaged_losses: int
    validation_interval: int
    validates_at_start: bool
    checkpoint_interval: int
    checkpoints_at_end: bool
    #: Set for a run in epochs. It reports at the end of each, and validates after its last step.
    iterations_per_epoch: int | None = None

    def next_pause(self, iteration: int, end: int) -> int:
        """The next iteration at which all trainers must have the same weights."""
        intervals = filter(None, (self.checkpoint_interval, self.validation_interval))
        return min([end, *((iteration // each + 1) * each for each in intervals)])

    def validates_at(self, iteration: int) -> bool:
        if iteration == 0 and not self.validates_at_start:
            return False
        if self.iterations_per_epoch and iteration == self.max_iteration:
            return True
        return _is_multiple(iteration, self.validation_interval)

    def checkpoints_at(self, iteration: int) -> bool:
        return _is_multiple(iteration, self.checkpoint_interval)

    def reports_between(self, before: int, after: int) -> bool:
        """With a parameter server, one trainer's step may span any number of iterations."""
        intervals = filter(None, (self.report_interval, self.iterations_per_epoch))
        passes_one = any(after // each > before // each for each in intervals)
        return passes_one or after == self.max_iteration

    def epoch_at(self, iteration: int) -> float | None:
        return iteration / self.iterations_per_epoch if self.iterations_per_epoch else None


def _is_multiple(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0
