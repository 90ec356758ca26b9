"""A model from a hub, as a recipe for its architecture and its weights. It needs no download."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from sparkdl import hubs, user_code
from sparkdl.engine.building.on_meta import is_building_on_meta
from sparkdl.engine.checkpoint.weights import map_weights, serialize_weights
from sparkdl.errors import SparkdlError
from sparkdl.models.targets.labels import Targets
from sparkdl.models.vision.module_backbone import ModuleBackbone, first_tensor
from sparkdl.models.vision.processor import Processor
from sparkdl.models.vision.timm_processor import TimmProcessor
from sparkdl.models.vision.transformers_processor import TransformersProcessor
from sparkdl.storage.large_files import Contents

#: The function that makes an architecture of each library.
FACTORIES = {"transformers": hubs.transformers_model, "timm": hubs.timm_model}
PROCESSORS: dict[str, type[Processor]] = {
    "transformers": TransformersProcessor,
    "timm": TimmProcessor,
}
#: This output is a sequence, whose first token stands for the image.
TOKENS = "last_hidden_state"


@dataclass(frozen=True, eq=False, kw_only=True)
class HubBackbone(ModuleBackbone):
    #: A key of FACTORIES, and that function's keywords as JSON values.
    library: str
    arguments: Mapping[str, Any]
    #: The key of the output, for a module that returns several.
    output: str | None
    #: It is None with an imageTransform, and in stages that were saved before version 3.
    processor: Processor | None = None
    #: As `serialize_weights` gives them.
    weights: Contents = field(repr=False)

    def _late_imports(self) -> list[str]:
        return [self.library]

    def build(self, batch_size: int) -> nn.Module:
        module = self.build_untrained()
        if not is_building_on_meta():
            map_weights(module, self.weights)
        return module

    def build_untrained(self) -> nn.Module:
        factory: Any = FACTORIES[self.library]
        with user_code.running(f"building the model with {self.library}"):
            module: nn.Module = factory(**self.arguments).float()
        return module

    def with_targets(self, targets: Targets) -> "HubBackbone":
        if self.library != "transformers":
            return self
        settings = json.loads(json.dumps(targets.transformers_settings()))
        config = {**self.arguments["config"], **settings}
        return replace(self, arguments={**self.arguments, "config": config})

    def with_weights_of(self, module: nn.Module) -> "HubBackbone":
        return replace(self, weights=serialize_weights(module))

    def output_of(self, result: Any) -> Tensor:
        if self.output is None:
            return first_tensor(result)
        if self.output not in result:
            raise SparkdlError(
                f'the model gives no "{self.output}". Name one of its submodules in layer.'
            )
        output: Tensor = result[self.output]
        return output[:, :1] if self.output == TOKENS else output
