"""What the stages share that take a model from a hub: LoRA's Params, and savePretrained."""

import os
from collections.abc import Mapping

from pyspark.sql import SparkSession

from sparkdl.config.settings import boolean
from sparkdl.errors import SettingError, SparkdlError
from sparkdl.logs import log
from sparkdl.ml.params import Stage, param
from sparkdl.ml.persistence import Persistent
from sparkdl.models.lora import ADAPTER_CONFIG, Adapter, rank_or_config
from sparkdl.spark.connect import storage_of
from sparkdl.storage.drafts import clear_drafts, drafting
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents
from sparkdl.storage.paths import display
from sparkdl.storage.protection import refuse_to_replace


class SavesAdapter(Stage):
    """The Param that a fitted model shares with its estimator."""

    saveAdapterOnly = param(
        "saveAdapterOnly",
        "After a fit with lora, save writes only the adapter, and load fetches the base model.",
        boolean,
        False,
    )


class TakesLora(SavesAdapter):
    lora = param(
        "lora", "Train only a LoRA adapter: its rank, or a peft.LoraConfig.", rank_or_config
    )

    def _check_lora_params(self) -> None:
        if self._get("saveAdapterOnly") and self._get("lora") is None:
            raise SettingError(
                "saveAdapterOnly means nothing without lora. Set that, or remove it."
            )


def require_adapter(adapter: Adapter | None, option: str) -> Adapter:
    """`option` is the Param or the argument that has asked for it."""
    if adapter is None:
        raise SparkdlError(f"{option} needs a model that was fitted with lora. Leave it out.")
    return adapter


def write_pretrained(
    stage: Persistent, files: Mapping[str, Contents], path: str | os.PathLike[str], overwrite: bool
) -> None:
    """Write the folder of a stage's savePretrained, whole or not at all."""
    session = SparkSession.getActiveSession()
    storage = storage_of(session) if session else Storage()
    target = storage.spark_path(os.fspath(path))
    clear_drafts(storage, target)
    if storage.exists(target):
        _check_can_replace(storage, target, overwrite)
        refuse_to_replace(storage, target, stage._paths_read(), "savePretrained")
    storage.check_writable(target)
    with drafting(storage, target) as draft:
        for name, data in files.items():
            storage.publish(f"{draft}/{name}", data)
    log.info("Wrote the model to %s.", display(target))


def _check_can_replace(storage: Storage, target: str, overwrite: bool) -> None:
    names = storage.names(target)
    if storage.is_folder(target) and not names:
        return
    has_settings = {"config.json", ADAPTER_CONFIG}.intersection(names)
    has_weights = any("model" in name and name.endswith((".safetensors", ".bin")) for name in names)
    if not (has_settings and has_weights):
        raise SparkdlError(
            f"{display(target)} exists already, and holds no model. Give a new folder."
        )
    if not overwrite:
        raise SparkdlError(
            f"{display(target)} exists already. To replace the whole folder, pass overwrite=True."
        )
