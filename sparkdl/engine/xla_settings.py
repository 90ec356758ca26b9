"""Refuses the settings of a training run that XLA cannot follow."""

from torch import nn

from sparkdl.config import Config
from sparkdl.config.training import TrainingOptions
from sparkdl.engine.flat import sparse_parameters
from sparkdl.errors import SettingError

#: For each setting, the only value that XLA takes, and why.
_SETTINGS = {
    "compile": (False, "XLA compiles every step itself"),
    "cudaGraph": (False, "only a GPU has such graphs"),
    "updateType": ("BSP", "its trainers exchange only in step"),
    "compression": ("none", "torch's compression does not run on its tensors"),
}
_OPTIONS = {
    "sharding": ("none", "torch's FSDP2 does not run on its tensors"),
    "activationCheckpointing": (False, "its compiler would remove the second pass"),
}


def check_xla_settings(conf: Config, options: TrainingOptions | None = None) -> None:
    """It passes any settings under another accelerator. Only a task has `options`."""
    if conf.accelerator != "xla":
        return
    for holder, rules in ((conf, _SETTINGS), (options, _OPTIONS if options else {})):
        for name, (only, reason) in rules.items():
            if getattr(holder, name) != only:
                raise SettingError(
                    f"accelerator xla cannot run with {name}={getattr(holder, name)!r}, since "
                    f"{reason}. Remove {name}."
                )


def check_xla_model(conf: Config, model: nn.Module) -> None:
    if conf.accelerator == "xla" and sparse_parameters(model):
        raise SettingError(
            "accelerator xla has no sparse gradients. Give the embeddings sparse=False."
        )
