"""The files in which a model of sentence-transformers says how its embedding is made."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from sparkdl.errors import SparkdlError
from sparkdl.logs import log

#: The list of the steps. The first is the transformer, and the second is its pooling.
MODULES = "modules.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
#: It has the default prompt, and the number of values that are kept.
MODEL_SETTINGS = "config_sentence_transformers.json"
#: A step's weights are in one of these.
STEP_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

#: Each way of pooling, and its flag in older files. Their results are joined in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}

_STEPS_WITH_WEIGHTS = ("Dense", "LayerNorm")
_LATER_STEPS = (*_STEPS_WITH_WEIGHTS, "Normalize", "Dropout")
_PLAIN_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
#: Any other value of these, and any further setting, would give another embedding than ours.
_USUAL_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_FOLLOWED_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs")


@dataclass(frozen=True)
class SentenceFiles:
    #: The contents by path, laid out for a transformer at the top. A plain model has none.
    files: Mapping[str, bytes]
    #: Where the source has its transformer.
    subfolder: str = ""

    @staticmethod
    def download(transformers: Any, source: str) -> "SentenceFiles":
        def fetch(folder: str, name: str) -> bytes | None:
            path = transformers.utils.cached_file(
                source, name, subfolder=folder, _raise_exceptions_for_missing_entries=False
            )
            return Path(path).read_bytes() if path else None

        listed = fetch("", MODULES)
        if listed is None:
            return SentenceFiles({})
        first, *later = json.loads(listed)
        _check_steps([step_kind(each) for each in (first, *later)], source)
        files = {
            MODULES: json.dumps([first | {"path": ""}, *later], indent=2).encode(),
            TRANSFORMER_SETTINGS: fetch(first["path"], TRANSFORMER_SETTINGS),
            MODEL_SETTINGS: fetch("", MODEL_SETTINGS),
        }
        for step in later:
            files[step_file(step, "config.json")] = fetch(step["path"], "config.json")
            for name in STEP_WEIGHTS if step_kind(step) in _STEPS_WITH_WEIGHTS else ():
                if weights := fetch(step["path"], name):
                    files[step_file(step, name)] = weights
                    break
        found = {name: data for name, data in files.items() if data is not None}
        _check_settings(json.loads(found.get(TRANSFORMER_SETTINGS, b"{}")), source)
        return SentenceFiles(found, first["path"])

    @property
    def max_length(self) -> int | None:
        settings = json.loads(self.files.get(TRANSFORMER_SETTINGS, b"{}"))
        length: int | None = settings.get("max_seq_length")
        return length

    def with_pooling(self, pooling: str | None, config: Any, source: str) -> dict[str, bytes]:
        """The files, under the Param `pooling`. `config` is the transformer's."""
        files = dict(self.files)
        if files and not pooling:
            return files
        if not pooling:
            pooling = _usual_pooling(config)
            log.info('"%s" does not say how it is pooled, so pooling is "%s".', source, pooling)
        files.setdefault(MODULES, json.dumps(_PLAIN_MODULES, indent=2).encode())
        name = step_file(json.loads(files[MODULES])[1], "config.json")
        own = json.loads(files.get(name, b"{}"))
        settings = {flag: mode == pooling for mode, flag in POOLING_FLAGS.items()}
        settings["word_embedding_dimension"] = config.get_text_config().hidden_size
        settings["include_prompt"] = own.get("include_prompt", True)
        files[name] = json.dumps(settings, indent=2).encode()
        return files


def step_kind(step: Mapping[str, Any]) -> str:
    """The name of its class, if that is one of sentence-transformers' own."""
    kind: str = step["type"]
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def step_file(step: Mapping[str, Any], name: str) -> str:
    path = PurePosixPath(step["path"], name)
    if path.is_absolute() or ".." in path.parts:
        raise SparkdlError(
            f'{MODULES} names "{step["path"]}", which is outside the model\'s folder.'
        )
    return str(path)


def _usual_pooling(config: Any) -> str:
    """In a language model, only the last token has seen the whole text."""
    is_causal = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return "lasttoken" if is_causal and getattr(config, "is_causal", True) else "mean"


def _check_steps(kinds: list[str], source: str) -> None:
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]).issubset(_LATER_STEPS):
        raise cannot_follow(source, f"the steps {', '.join(kinds)}")


def _check_settings(settings: Mapping[str, Any], source: str) -> None:
    for name, value in settings.items():
        if value and name not in _FOLLOWED_SETTINGS and value != _USUAL_SETTINGS.get(name):
            raise cannot_follow(source, f"the setting {name}")


def cannot_follow(source: str, what: str) -> SparkdlError:
    return SparkdlError(
        f'"{source}" has {what}, which TextFeaturizer cannot follow. Run it with '
        "sentence-transformers, in a task for TaskModel."
    )
