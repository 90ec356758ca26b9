"""The files of a saved text stage, and those of its savePretrained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkdl.engine.seeds import seeded
from sparkdl.errors import located
from sparkdl.models.lora import Adapter
from sparkdl.models.targets.labels import Targets
from sparkdl.models.text.pretrained import CLASSIFIER, ENCODER, GENERATOR, Pretrained
from sparkdl.models.text.sentence_files import TRANSFORMER_SETTINGS
from sparkdl.storage.large_files import Contents
from sparkdl.storage.stages import SavedStage

#: The classes of the stages that are saved in this way.
TEXT_STAGES = ("TextClassifierModel", "TextFeaturizer", "TextGeneratorModel")

#: The folders of a stage. transformers loads the first as it is, and peft the second.
_PRETRAINED = "pretrained/"
_ADAPTER = "adapter/"


@dataclass(frozen=True)
class TextModel:
    """All that a text stage holds beside its Params."""

    #: Any adapter is merged into it.
    pretrained: Pretrained
    #: For a classifier, what its scores stand for.
    targets: Targets | None = None
    adapter: Adapter | None = None

    def to_files(self, adapter_only: bool) -> tuple[dict[str, Contents], dict[str, Any]]:
        pretrained = self.pretrained
        own = pretrained.without_weights() if adapter_only else pretrained.files
        files = {_PRETRAINED + name: data for name, data in own.items()}
        files |= {_ADAPTER + name: data for name, data in self._adapter_files().items()}
        entry = {
            "role": pretrained.role,
            "source": pretrained.source,
            "revision": pretrained.revision,
            "positionLimit": pretrained.position_limit,
            "usualLength": pretrained.usual_length,
            "targets": self.targets and self.targets.to_json(),
            "baseChecksum": self.adapter and self.adapter.base_checksum,
            "adapterOnly": adapter_only,
        }
        return files, entry

    @staticmethod
    def load(saved: SavedStage) -> "TextModel":
        entry = saved.entry
        pretrained = Pretrained(
            role=entry["role"],
            source=entry["source"],
            revision=entry["revision"],
            files=_read_folder(saved, _PRETRAINED),
            position_limit=entry["positionLimit"],
            usual_length=entry["usualLength"],
        )
        adapter = None
        if entry["baseChecksum"]:
            adapter = Adapter.from_files(_read_folder(saved, _ADAPTER), entry["baseChecksum"])
        if adapter and entry["adapterOnly"]:
            with seeded(0):
                with located("the stage holds only an adapter, and needs its base model"):
                    base = pretrained.build(from_source=True)
                merged = adapter.merge_into(base, pretrained.source)
            pretrained = pretrained.with_weights_of(merged)
        targets = entry["targets"] and Targets.from_json(entry["targets"])
        return TextModel(pretrained, targets, adapter)

    def pretrained_files(self, max_length: int, adapter_only: bool) -> Mapping[str, Contents]:
        """For savePretrained. With `truncation=True`, its tokenizer cuts where the stage does."""
        pretrained = self.pretrained
        if pretrained.role != GENERATOR:
            pretrained = pretrained.with_settings(
                "tokenizer_config.json", model_max_length=max_length
            )
        if pretrained.role == ENCODER:
            pretrained = pretrained.with_settings(TRANSFORMER_SETTINGS, max_seq_length=max_length)
        if not adapter_only:
            return pretrained.files
        files = pretrained.without_weights() | self._adapter_files()
        # transformers takes a folder with this file at its top for a whole model.
        files["config/config.json"] = files.pop("config.json")
        return files

    def _adapter_files(self) -> dict[str, bytes]:
        if self.adapter is None:
            return {}
        if self.pretrained.role == CLASSIFIER:
            task_type = "SEQ_CLS"
        else:
            task_type = "SEQ_2_SEQ_LM" if self.pretrained.has_encoder else "CAUSAL_LM"
        return self.adapter.files(self.pretrained.source, task_type, self.pretrained.revision)


def _read_folder(saved: SavedStage, folder: str) -> dict[str, Contents]:
    names = [name for name in saved.files if name.startswith(folder)]
    return {name.removeprefix(folder): saved.read_large(name) for name in names}
