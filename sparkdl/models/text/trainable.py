"""A text model as a fit takes it up, and what the tasks that train one have in common."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from sparkdl.engine.checkpoint.weights import map_weights
from sparkdl.engine.freezing import freeze
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.models import lora
from sparkdl.models.lora import Adapter
from sparkdl.models.text.pretrained import Pretrained
from sparkdl.models.text.tokens import TextTask
from sparkdl.storage.large_files import Contents


@dataclass(frozen=True)
class Trainable:
    pretrained: Pretrained
    #: The names of the submodules that give a classifier's scores.
    head: tuple[str, ...]
    #: Under LoRA, the adapter as it starts.
    adapter: Adapter | None

    def after_training(self, weights: Contents | None) -> tuple[Pretrained, Adapter | None]:
        """From the fit's weights: the model, with any adapter merged in, and that adapter."""
        assert weights is not None
        adapter = None
        with own_torch_generator():
            module = self.pretrained.build()
            if self.adapter:
                adapter, module = self.adapter.after_training(module, weights)
            else:
                map_weights(module, weights)
        return self.pretrained.with_weights_of(module), adapter


@dataclass(eq=False, kw_only=True)
class TextTraining(TextTask):
    start: Trainable

    def model(self) -> nn.Module:
        module: nn.Module = self.start.pretrained.build()
        if self.start.adapter:
            module = self.start.adapter.attach(module)
        return module.train()

    def fixed_weights(self, model: Any) -> Collection[str]:
        return lora.fixed_weights(model) if self.start.adapter else ()

    def freeze(self, model: Any, patterns: Sequence[str]) -> list[nn.Module]:
        return freeze(model, patterns, self.start.head)

    def parameter_groups(self, model: Any, rate: float, decay: float) -> list[dict[str, Any]]:
        """As is usual for transformers, biases and the scales of norms do not decay."""
        trained = [each for each in model.parameters() if each.requires_grad]
        return [
            {"params": [each for each in trained if each.ndim > 1]},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]

    def title(self, model: Any) -> str:
        return self.start.pretrained.source
