"""Makes a module faster at predicting, once it will no longer train or be saved."""

from torch import nn

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.inference.bfloat16 import keep_weights_in_bfloat16
from sparkdl.engine.task import BuiltInTask, Task


def prepare_for_inference(task: Task, module: nn.Module, accelerator: Accelerator) -> None:
    """Change `module` in place. It is the predictor's own, on its device and in evaluation mode."""
    is_from_hub = isinstance(task, BuiltInTask) and task.has_hub_model
    if accelerator.precision == "bf16" and is_from_hub:
        keep_weights_in_bfloat16(module)
