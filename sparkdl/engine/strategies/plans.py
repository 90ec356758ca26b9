"""Turns the sync settings into a Sync, and refuses those that make no sense together."""

import math

from sparkdl.config import Config, given_settings
from sparkdl.errors import SettingError, format_count
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.jobs import NetWithInputs, Sync

#: Settings that mean something only where another has one value.
_NEEDS = {
    "staleness": ("updateType", "SSP"),
    "numBackupWorkers": ("updateType", "SBP"),
    "nbatches": ("syncFrequency", "NBATCHES"),
}


def plan_sync(conf: Config, train: NetWithInputs, solver: pb.SolverParameter) -> Sync:
    for name, (other, value) in _NEEDS.items():
        if name in given_settings(conf) and getattr(conf, other) != value:
            raise SettingError(
                f"{name} means nothing under {other} {getattr(conf, other)}. Set {other} to "
                f"{value}, or remove it."
            )
    kind, trainers = conf.updateType, conf.clusterSize * conf.devices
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
    period = conf.nbatches if conf.syncFrequency == "NBATCHES" else 1
    if conf.syncFrequency == "EPOCH":
        if not train.feeds:
            raise SettingError(
                "a net that makes its own data has no epochs. Use syncFrequency NBATCHES."
            )
        batch = train.feeds[0].spec.batch_size * solver.iter_size * trainers
        period = math.ceil(len(train.feeds[0].dataset) / batch)
    sync = Sync(
        update_type=kind,
        staleness=conf.staleness if kind == "SSP" else None,
        backups=backups,
        period=period,
        averages_models=conf.modelAvg,
        weighted=conf.weighting,
        compression=conf.compression,
    )
    if solver.snapshot_diff and (kind != "BSP" or sync.steps_locally):
        raise SettingError(
            f"snapshot_diff saves the one update that all trainers have made, and under {sync} "
            "there is none. Remove it from the solver."
        )
    return sync
