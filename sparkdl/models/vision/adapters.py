"""A hub model's LoRA adapter, with all that it takes to fetch its base model again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkdl.engine.seeds import seeded
from sparkdl.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from sparkdl.models.vision.hub_backbone import HubBackbone
from sparkdl.models.vision.hub_loading import load_from_hub
from sparkdl.models.vision.spec import ModelSpec
from sparkdl.storage.stages import SavedStage


@dataclass(frozen=True)
class HubAdapter:
    adapter: Adapter
    #: "hf:NAME" or "timm:NAME". A folder has its whole path.
    base: str
    #: The fit's seed, which decides any weights that the hub's checkpoint lacks.
    seed: int

    @property
    def base_name(self) -> str:
        return self.base.partition(":")[2]

    def files(self) -> dict[str, bytes]:
        return self.adapter.files(self.base_name)

    def to_json(self) -> dict[str, Any]:
        return {"base": self.base, "seed": self.seed, "baseChecksum": self.adapter.base_checksum}

    @staticmethod
    def load(saved: SavedStage, entry: Mapping[str, Any]) -> "HubAdapter":
        files = {name: saved.read(name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        adapter = Adapter.from_files(files, entry["baseChecksum"])
        return HubAdapter(adapter, entry["base"], entry["seed"])

    def with_merged_weights(self, backbone: HubBackbone, classes: int) -> HubBackbone:
        """`backbone` has no weights yet. They are the hub's, with the adapter merged in."""
        _, height, width = backbone.preprocessing.shape
        spec = ModelSpec(model=self.base, classes=classes, size=(height, width))
        with seeded(self.seed):
            base = load_from_hub(spec, needs_processor=False)
            merged = self.adapter.merge_into(base.build(1), self.base)
        return replace(backbone, weights=base.with_weights_of(merged).weights)
