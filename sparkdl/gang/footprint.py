"""What a job is expected to take on its hosts. docs/memory.md has the measurements behind it."""

from dataclasses import dataclass, field

from sparkdl.gang.packages import NO_PACKAGES, Packages

MEGABYTE = 1 << 20

#: Python and torch with no model, in a trainer and on the driver. CUDA's libraries come on top.
_TRAINER_MB = 720
_DRIVER_MB = 800
_CUDA_MB = 2000
#: The Python process that starts a trainer, and relays for it.
_SLOT_MB = 130
#: A forked process has Python's objects in common with its trainer, but not its libraries.
_FORK_MB = 450
#: The most freed memory that a trainer keeps for its next step.
_KEPT_BYTES = 1 << 30
#: The driver has the starting weights as they were given, in its trial module, and in the pickle.
_DRIVER_JOB_COPIES = 3


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The parts of a job, in bytes."""

    #: The weights that are checkpointed.
    model: int
    #: The pickled job, with any starting weights.
    job: int
    checkpoint: int
    #: What a step keeps on the device: weights, gradients, the optimizer's state and activations.
    computing: int
    #: The models that the driver builds, beyond those in the job.
    trial: int = 0
    #: The batches that are read ahead.
    reading: int = 0
    #: Libraries other than torch.
    libraries: int = 0


@dataclass(frozen=True)
class Forks:
    """The processes that a trainer forks to run the user's collate."""

    #: One for training, and another during a validation.
    loaders: int = 0
    #: The processes of each loader. None is one for each of the trainer's cores, up to eight.
    workers: int | None = None
    #: What each process has in common with its trainer.
    megabytes: float = 0

    @staticmethod
    def of(sizes: Sizes, on_gpu: bool, loaders: int, workers: int | None) -> "Forks":
        # After a restart the trainer has the job and a checkpoint, both pickled and unpacked.
        shared = 2 * (sizes.job + sizes.checkpoint) + sizes.libraries
        if not on_gpu:
            shared += sizes.computing
        return Forks(loaders, workers, _FORK_MB + shared / MEGABYTE)


@dataclass(frozen=True)
class Footprint:
    #: The memory of one trainer and its slot.
    megabytes: float
    #: The cores that a trainer could keep busy.
    cores: int
    #: The size of the model's weights.
    model_bytes: int
    #: What rank 0 and its slot take beyond that, while checkpoints are on their way.
    saving_megabytes: float = 0
    #: The memory of the process that coordinates the job.
    driver_megabytes: float = 0
    #: What is sent to each slot at a restart: the job and a checkpoint.
    program_megabytes: float = 0
    forks: Forks = field(default_factory=Forks)
    packages: Packages = NO_PACKAGES

    @staticmethod
    def of(sizes: Sizes, on_gpu: bool, loading_cores: int) -> "Footprint":
        """`loading_cores` is how many it takes to keep a GPU supplied with batches."""
        program = sizes.job + sizes.checkpoint
        # After a restart the slot holds the program. The trainer holds it too, and has unpacked it.
        held = 3 * program + sizes.reading + sizes.libraries
        held += min(_KEPT_BYTES, sizes.computing // 2)
        if not on_gpu:
            held += sizes.computing
        # Two checkpoints wait to be written, while a third arrives and is copied once.
        driver = 4 * sizes.checkpoint + _DRIVER_JOB_COPIES * sizes.job
        driver += sizes.trial + sizes.libraries
        return Footprint(
            megabytes=_TRAINER_MB + _SLOT_MB + held / MEGABYTE + (_CUDA_MB if on_gpu else 0),
            cores=1 + loading_cores if on_gpu else 1,
            model_bytes=sizes.model,
            # Two have been copied, one of them is serialized, and the slot relays that.
            saving_megabytes=4 * sizes.checkpoint / MEGABYTE,
            driver_megabytes=_DRIVER_MB + driver / MEGABYTE,
            program_megabytes=program / MEGABYTE,
        )
