"""LoRA, through peft: small matrices learn beside a model's weights, which stay as they are."""

import copy
import hashlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import safetensors.torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from sparkdl.config.settings import positive
from sparkdl.engine.checkpoint.weights import load_weights
from sparkdl.errors import SettingError, SparkdlError, first_line
from sparkdl.extras import require_extra
from sparkdl.logs import log
from sparkdl.storage.large_files import Contents

#: peft's own names for an adapter's files.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

#: The other starts of peft change the base weights or need data, so no adapter would stand alone.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


def rank_or_config(value: Any) -> Any:
    """Checks a value of the Param `lora`."""
    if isinstance(value, Integral | str):
        return positive(value)
    if type(value).__name__ != "LoraConfig":
        raise SettingError(f"must be a rank, such as 8, or a peft.LoraConfig, not {value!r}.")
    if value.init_lora_weights not in _PLAIN_STARTS:
        raise SettingError(
            f"has init_lora_weights={value.init_lora_weights!r}, which changes the base model or "
            'needs data. Use True or "gaussian".'
        )
    if value.layer_replication:
        raise SettingError("has layer_replication, which changes the architecture. Remove it.")
    return value


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
    """What LoRA adds to a base model, in peft's format.

    A method that takes a `base` changes that module, so give each call a new one.
    """

    #: The contents of ADAPTER_CONFIG.
    config: Mapping[str, Any]
    #: The contents of ADAPTER_WEIGHTS: the matrices, and the layers that are trained whole.
    weights: bytes = field(repr=False)
    #: Tells whether a module has the weights that this adapter belongs to.
    base_checksum: str

    @staticmethod
    def create(lora: Any, base: nn.Module, head: Sequence[str]) -> "Adapter":
        """A fresh one for the Param `lora`. `head` names the submodules that are trained whole.

        It draws from torch's global generator.
        """
        config = _make_config(lora, base, head)
        checksum = _checksum(base, config.modules_to_save or ())
        total = sum(each.numel() for each in base.parameters())
        tied = _tied_parameters(base)
        try:
            wrapped = _wrap(base, config)
            _refuse_tied_layers(base, tied)
            trained = sum(each.numel() for each in base.parameters() if each.requires_grad)
            settings = _as_json(wrapped.peft_config["default"].to_dict())
            adapter = Adapter(config=settings, weights=_weights_of(wrapped), base_checksum=checksum)
            # A kind that cannot be merged should fail now, and not after the training.
            wrapped.merge_and_unload()
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise SettingError(f"lora cannot be used on this model: {first_line(error)}") from error
        log.info("LoRA trains %s weights, beside the model's %s.", f"{trained:,}", f"{total:,}")
        return adapter

    def _late_imports(self) -> list[str]:
        return ["peft"]

    def attach(self, base: nn.Module) -> nn.Module:
        """`base` itself, with the adapter's layers in it. Only those require gradients."""
        self._wrapped(base)
        return base

    def after_training(self, base: nn.Module, weights: Contents) -> tuple["Adapter", nn.Module]:
        """The trained adapter, and the plain module with it merged in. `weights` are the fit's."""
        wrapped = self._wrapped(base)
        load_weights(base, weights, fixed_weights(base))
        trained = replace(self, weights=_weights_of(wrapped))
        return trained, _merged(wrapped)

    def merge_into(self, base: nn.Module, name: str) -> nn.Module:
        """The plain module with the adapter merged in. `name` is where `base` has come from."""
        if _checksum(base, self.config["modules_to_save"] or ()) != self.base_checksum:
            raise SparkdlError(
                f'the stage holds only an adapter, and "{name}" no longer has the weights that it '
                "was trained on. Put that version of the model back."
            )
        return _merged(self._wrapped(base))

    def files(
        self, base_name: str, task_type: str | None = None, revision: str | None = None
    ) -> dict[str, bytes]:
        """What peft loads. `base_name` is the hub's name, and `task_type` is one of peft's."""
        base = {"base_model_name_or_path": base_name, "revision": revision}
        config = {**self.config, **base, "task_type": task_type}
        return {
            ADAPTER_CONFIG: json.dumps(config, indent=2).encode(),
            ADAPTER_WEIGHTS: self.weights,
        }

    @staticmethod
    def from_files(files: Mapping[str, Contents], base_checksum: str) -> "Adapter":
        config = json.loads(bytes(files[ADAPTER_CONFIG])) | {"task_type": None}
        return Adapter(
            config=config, weights=bytes(files[ADAPTER_WEIGHTS]), base_checksum=base_checksum
        )

    def _wrapped(self, base: nn.Module) -> Any:
        peft = _peft()
        wrapped = _wrap(base, peft.LoraConfig.from_peft_type(**copy.deepcopy(dict(self.config))))
        peft.set_peft_model_state_dict(wrapped, safetensors.torch.load(self.weights))
        return wrapped


def fixed_weights(module: nn.Module) -> set[str]:
    """For `BuiltInTask.fixed_weights`, of a module that `Adapter.attach` has returned."""
    parameters = module.named_parameters(remove_duplicate=False)
    fixed = {name for name, each in parameters if not each.requires_grad}
    for path, part in module.named_modules(remove_duplicate=False):
        # An adapter has no place for the statistics of the base model.
        if isinstance(part, _NormBase) and "modules_to_save" not in path.split("."):
            fixed.update(name for name, _ in part.named_buffers(path))
    return fixed.intersection(module.state_dict())


def _peft() -> Any:
    return require_extra("peft", "lora", "The Param lora")


def _make_config(lora: Any, base: nn.Module, head: Sequence[str]) -> Any:
    if isinstance(lora, int):
        config = _peft().LoraConfig(r=lora, lora_alpha=2 * lora)
        config.target_modules = _default_targets(base, head)
    else:
        config = copy.deepcopy(lora)
    own = list(config.modules_to_save or ())
    # peft cannot train a layer whole that is inside another such layer.
    covered = _layers_trained_whole(base, own)
    config.modules_to_save = own + [name for name in head if not _is_within(name, covered)] or None
    # The stage knows its own task, and always trains.
    config.task_type = None
    config.inference_mode = False
    return config


def _default_targets(base: nn.Module, head: Sequence[str]) -> set[str] | str:
    """Every linear layer and plain convolution, apart from the head and the output embeddings."""
    find_output = getattr(base, "get_output_embeddings", lambda: None)
    output = find_output()
    parts = dict(base.named_modules())
    targets = {
        name
        for name, part in parts.items()
        if _is_adaptable(part) and part is not output and not _is_within(name, head)
    }
    if not targets - {""}:
        raise SettingError(
            "lora finds no linear layer or convolution beside the model's head. Remove it."
        )
    # peft takes a list for endings of names, and a string for a pattern of whole names.
    endings = tuple(f".{name}" for name in targets)
    if any(name.endswith(endings) for name in parts.keys() - targets):
        return "|".join(map(re.escape, sorted(targets)))
    return targets


def _is_adaptable(part: nn.Module) -> bool:
    """A subclass may compute in its own way. Conv1D is the linear layer of GPT-2."""
    if type(part) is nn.Conv2d:
        return part.groups == 1 and part.padding_mode == "zeros"
    return type(part) is nn.Linear or type(part).__name__ == "Conv1D"


def _layers_trained_whole(base: nn.Module, modules_to_save: Collection[str]) -> list[str]:
    """peft takes each entry of `modules_to_save` for the ending of a layer's name."""
    return [name for name, _ in base.named_modules() if name.endswith(tuple(modules_to_save))]


def _is_within(name: str, submodules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{each}.") for each in submodules)


def _tied_parameters(module: nn.Module) -> set[int]:
    """The ids of the parameters that several layers have."""
    owned = (each for part in module.modules() for each in part.parameters(recurse=False))
    return {key for key, count in Counter(map(id, owned)).items() if count > 1}


def _refuse_tied_layers(adapted: nn.Module, tied: Collection[int]) -> None:
    """Merging into a weight that two layers have would change both."""
    for name, part in adapted.named_modules():
        original = getattr(part, "base_layer", None) or getattr(part, "original_module", None)
        if original is not None and any(id(each) in tied for each in original.parameters()):
            raise SettingError(
                f'"{name}" shares its weights with another layer. Leave it out of target_modules '
                "and modules_to_save."
            )


def _wrap(base: nn.Module, config: Any) -> Any:
    with warnings.catch_warnings():
        # peft corrects these two settings by itself, and warns that it has.
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|base_model_name_or_path)")
        return _peft().get_peft_model(base, config)


def _merged(wrapped: Any) -> nn.Module:
    module: nn.Module = wrapped.merge_and_unload()
    return module.requires_grad_()


def _weights_of(wrapped: Any) -> bytes:
    # By default, peft would ask the hub whether the vocabulary has changed.
    state = _peft().get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    # Under bias="all", one tensor may have two names, which safetensors refuses.
    tensors = {name: each.detach().contiguous().clone() for name, each in state.items()}
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Sets become sorted lists."""
    values: dict[str, Any] = json.loads(json.dumps(settings, default=sorted))
    return values


def _checksum(base: nn.Module, trained_whole: Collection[str]) -> str:
    """It leaves out the weights' names, which a later release of their library may change."""
    whole = _layers_trained_whole(base, trained_whole)
    digests = [
        hashlib.sha256(each.detach().contiguous().numpy().data).digest()
        for name, each in base.named_parameters()
        if not _is_within(name, whole)
    ]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
