"""What a training run reports, as plain values that can cross to the driver as JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Plan:
    """What a run is about to do."""

    net_name: str
    #: The device of each trainer, and the threads that each computes with.
    devices: list[str]
    threads: int
    batch_size: int
    iter_size: int
    #: 0 for a net that makes its own data.
    records: int
    first_iteration: int
    max_iteration: int
    #: The trainers that were asked for, which decide the global batch.
    virtual_world_size: int = 1
    #: How they exchange, unless it is the default.
    sync: str = ""
    #: Set for a task, which trains in epochs of rows and never repeats one to fill a batch.
    iterations_per_epoch: int | None = None
    #: Under XLA, which devices those are and how they are joined.
    topology: str = ""

    @property
    def global_batch(self) -> int:
        trainers = max(self.virtual_world_size, len(self.devices))
        return self.batch_size * self.iter_size * trainers


@dataclass(frozen=True)
class Progress:
    #: Iterations completed.
    iteration: int
    loss: float
    rate: float
    images_per_s: float
    #: True for a report that the history keeps, and False for a progress bar's tick in between.
    milestone: bool
    #: For a task: the epochs completed, and the means of the further values that its loss gives.
    epoch: float | None = None
    logged: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Validation:
    iteration: int
    #: Which of the solver's test nets.
    net: int
    scores: dict[str, list[float]]
    #: The weighted sum of its losses, if the solver sets `test_compute_loss`.
    loss: float | None
    #: For a task, the epochs completed.
    epoch: float | None = None


@dataclass(frozen=True)
class Note:
    """A line for the user."""

    text: str


@dataclass(frozen=True)
class Skipped:
    #: The place and the cause of each record that was left out.
    records: dict[str, str]


@dataclass(frozen=True)
class TrainerSummary:
    """What one trainer has done."""

    rank: int
    host: str
    batches: int
    epochs: float
    bytes_sent: int
    dropped_pushes: int
    #: For each of `timing.PHASES`.
    seconds: dict[str, float]
