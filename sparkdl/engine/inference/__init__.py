"""Makes a module faster at predicting, once it will no longer train or be saved."""

from torch import nn

from sparkdl.engine.accelerator import Accelerator
from sparkdl.engine.inference.bfloat16 import keep_weights_in_bfloat16
from sparkdl.engine.inference.library_blocks import speed_up_library_blocks
from sparkdl.engine.task import BuiltInTask, Task


class OwnsForward(BuiltInTask):
    """A task that runs its whole module in a `FastPass` of its own, so its parts need none."""

    def prepare_for(self, accelerator: Accelerator) -> None:
        """It is called once, before the first batch is made."""


def prepare_for_inference(task: Task, module: nn.Module, accelerator: Accelerator) -> None:
    """Change `module` in place. It is the predictor's own, on its device and in evaluation mode."""
    is_from_hub = isinstance(task, BuiltInTask) and task.has_hub_model
    if accelerator.precision == "bf16" and is_from_hub:
        keep_weights_in_bfloat16(module)
    if isinstance(task, OwnsForward):
        task.prepare_for(accelerator)
    elif accelerator.device.type == "cpu":
        speed_up_library_blocks(module)
