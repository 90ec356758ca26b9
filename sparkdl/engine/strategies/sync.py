"""The settings that say how trainers exchange what they learn."""

from dataclasses import dataclass, replace

from sparkdl.config import Config, given_settings
from sparkdl.errors import SettingError, format_count

#: Settings that mean something only where another has one value.
_NEEDS = {
    "staleness": ("updateType", "SSP"),
    "numBackupWorkers": ("updateType", "SBP"),
    "nbatches": ("syncFrequency", "NBATCHES"),
}


@dataclass(frozen=True)
class Sync:
    """Config's settings of like names explain the fields."""

    update_type: str = "BSP"
    #: The most rounds by which a trainer may lead, if there is a limit.
    staleness: int | None = None
    backups: int = 0
    #: The iterations between exchanges.
    period: int = 1
    averages_models: bool = False
    weighted: bool = False
    compression: str = "none"

    @property
    def steps_locally(self) -> bool:
        """Trainers update their own weights, and exchange what has changed, not gradients."""
        return self.period > 1 or self.averages_models

    @property
    def exchanges_plain_gradients(self) -> bool:
        """All trainers sum their uncompressed gradients at every step, as they do by default."""
        return replace(self, weighted=False) == Sync()

    def __str__(self) -> str:
        """Empty for the default."""
        if self == Sync():
            return ""
        words = [self.update_type, f"every {format_count(self.period, 'iteration')}"]
        if self.averages_models:
            words.append("averaging models")
        if self.compression != "none":
            words.append(self.compression)
        return ", ".join(words)


def plan_sync(conf: Config, iterations_per_epoch: int | None) -> Sync:
    """Refuses settings that make no sense together."""
    for name, (other, value) in _NEEDS.items():
        if name in given_settings(conf) and getattr(conf, other) != value:
            raise SettingError(
                f"{name} means nothing under {other} {getattr(conf, other)}. Set {other} to "
                f"{value}, or remove it."
            )
    kind = conf.updateType
    trainers = conf.clusterSize * conf.devices
    backups = conf.numBackupWorkers if kind == "SBP" else 0
    if backups >= trainers:
        raise SettingError(
            f"numBackupWorkers is {backups}, with {format_count(trainers, 'trainer')}, so no round "
            "would wait for any. Make it fewer than the trainers."
        )
    if conf.compression == "powersgd" and kind != "BSP":
        raise SettingError(
            f"powersgd needs all trainers in each exchange, which {kind} does not have. Use BSP, "
            "or fp16."
        )
    period = {"BATCH": 1, "NBATCHES": conf.nbatches, "EPOCH": iterations_per_epoch}[
        conf.syncFrequency
    ]
    if period is None:
        raise SettingError(
            "a net that makes its own data has no epochs. Use syncFrequency NBATCHES."
        )
    return Sync(
        update_type=kind,
        staleness=conf.staleness if kind == "SSP" else None,
        backups=backups,
        period=period,
        averages_models=conf.modelAvg,
        weighted=conf.weighting,
        compression=conf.compression,
    )
