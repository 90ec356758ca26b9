"""Downloads a text model on the driver, and checks that it can do what it is asked for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sparkdl.engine.building.guard import build_if_it_fits
from sparkdl.engine.seeds import seeded
from sparkdl.errors import SettingError, SparkdlError, first_line, format_names
from sparkdl.logs import log
from sparkdl.models.hub_libraries import quiet_transformers
from sparkdl.models.lora import ADAPTER_CONFIG, Adapter
from sparkdl.models.targets.labels import (
    CLASSIFICATION,
    MULTILABEL,
    PROBLEM_TYPES,
    REGRESSION,
    Targets,
)
from sparkdl.models.text.pretrained import (
    CLASSIFIER,
    ENCODER,
    GENERATOR,
    Pretrained,
    files_of,
    load_module,
)
from sparkdl.models.text.sentence_files import SentenceFiles
from sparkdl.models.text.trainable import Trainable
from sparkdl.storage.stages import MANIFEST

_PREFIX = "hf:"
#: Where a text is cut for a model that states no length.
_FALLBACK_LENGTH = 512
#: A tokenizer that states no length has one far above this.
_LONGEST_STATED = 10**9


class _Download(NamedTuple):
    module: Any
    tokenizer: Any
    #: The names of the weights that the checkpoint lacks, which are random.
    fresh: list[str]


def source_of(model: object) -> str:
    """The hub's name, or the absolute folder, in a value of the Param `model`."""
    if not (isinstance(model, str) and model.startswith(_PREFIX)):
        is_name = isinstance(model, str | os.PathLike)
        hint = f'Write "hf:{model}".' if is_name else "For a module of your own, write a task."
        raise SettingError(f'model must be "hf:NAME" or "hf:FOLDER". {hint}')
    name = model.removeprefix(_PREFIX)
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def start_classifier(source: str, targets: Targets, lora: Any, seed: int) -> Trainable:
    """The checkpoint's head is kept if it has a score for each target, and is otherwise new."""
    with _loading(source, seed) as transformers:
        config = _config(transformers, source)
        old_names = [str(name) for _, name in sorted(config.id2label.items())]
        config.num_labels = targets.count
        config.update(targets.transformers_settings())
        download = _download(transformers, CLASSIFIER, source, config)
        inside = f"{download.module.base_model_prefix}."
        _require_weights([name for name in download.fresh if name.startswith(inside)], source)
        if not download.fresh and targets.kind != REGRESSION:
            _reuse_head(download.module, old_names, targets.shown_names)
        pretrained = _pretrained(CLASSIFIER, source, download)
        head = _head(download)
        adapter = None if lora is None else Adapter.create(lora, download.module, head)
    return Trainable(pretrained, head, adapter)


def load_classifier(source: str) -> tuple[Pretrained, Targets]:
    """One that has been trained elsewhere, with the targets that its config names."""
    with _loading(source) as transformers:
        config = _config(transformers, source)
        download = _download(transformers, CLASSIFIER, source, config)
        if download.fresh:
            raise SparkdlError(
                f'"{source}" is not a trained classifier: it has no weights for '
                f"{format_names(download.fresh, 4)}. Fit a TextClassifier on it first."
            )
        return _pretrained(CLASSIFIER, source, download), _targets_of(config)


def start_generator(source: str, lora: Any, seed: int) -> Trainable:
    with _loading(source, seed) as transformers:
        download = _download_generator(transformers, source)
        _stop_at_end_token(download, source)
        pretrained = _pretrained(GENERATOR, source, download)
        adapter = None if lora is None else Adapter.create(lora, download.module, head=())
    return Trainable(pretrained, (), adapter)


def load_generator(source: str) -> Pretrained:
    with _loading(source) as transformers:
        return _pretrained(GENERATOR, source, _download_generator(transformers, source))


def load_encoder(source: str, pooling: str | None) -> Pretrained:
    """Its files are those of a model of sentence-transformers. `pooling` replaces its own."""
    with _loading(source) as transformers:
        sentence = SentenceFiles.download(transformers, source)
        config = _config(transformers, source, sentence.subfolder)
        download = _download(transformers, ENCODER, source, config, sentence.subfolder)
        _require_weights(download.fresh, source)
        pretrained = _pretrained(ENCODER, source, download)
    files = {**pretrained.files, **sentence.with_pooling(pooling, config, source)}
    length = sentence.max_length or pretrained.usual_length
    return replace(
        pretrained, files=files, usual_length=min(length, pretrained.position_limit or length)
    )


@contextmanager
def _loading(source: str, seed: int = 0) -> Iterator[Any]:
    try:
        with quiet_transformers() as transformers, seeded(seed):
            yield transformers
    except SparkdlError:
        raise
    except Exception as error:
        # transformers raises errors of many kinds for missing and broken files.
        message = f'cannot load the text model "{source}": {first_line(error)}'
        if isinstance(error, OSError) and not os.path.isdir(source):
            message += " Check its name, and that the driver can reach the hub."
        raise SparkdlError(message) from None


def _config(transformers: Any, source: str, subfolder: str = "") -> Any:
    if Path(source, MANIFEST).exists():
        raise SparkdlError(
            f'"{source}" is a saved stage. Open it with its class\'s load, whose savePretrained '
            "then writes a folder for model."
        )
    if Path(source, ADAPTER_CONFIG).exists() and not Path(source, "config.json").exists():
        raise SparkdlError(
            f'"{source}" holds only a LoRA adapter. Give model a whole one, as savePretrained '
            "writes without adapterOnly."
        )
    return transformers.AutoConfig.from_pretrained(
        source, subfolder=subfolder, trust_remote_code=False
    )


def _download(
    transformers: Any, role: str, source: str, config: Any, subfolder: str = ""
) -> _Download:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, subfolder=subfolder, trust_remote_code=False
    )
    # Where the files are missing, transformers makes a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SparkdlError(f'"{source}" has no tokenizer. Save the tokenizer in the same folder.')
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise SparkdlError(f'the tokenizer of "{source}" has no token to pad with. Give it one.')
    if role != GENERATOR and getattr(config, "summary_type", None) != "last":
        # On the left, padding would move the positions, so that a result depends on its batch.
        tokenizer.padding_side = "right"
        tokenizer.init_kwargs["padding_side"] = "right"
    if role == CLASSIFIER:
        # A language model scores the last token that is not this one.
        config.pad_token_id = tokenizer.pad_token_id
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
    load = partial(load_module, transformers, role, source, config, subfolder=subfolder)
    module, fresh = build_if_it_fits(load, module_of=lambda loaded: loaded[0])
    return _Download(module, tokenizer, fresh)


def _download_generator(transformers: Any, source: str) -> _Download:
    config = _config(transformers, source)
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes:
        raise SparkdlError(
            f'"{source}" is an encoder, which cannot write text. Use a language model, such as '
            "GPT-2 or T5."
        )
    download = _download(transformers, GENERATOR, source, config)
    _require_weights(download.fresh, source)
    return download


def _require_weights(fresh: list[str], source: str) -> None:
    """Many checkpoints lack the pooler, which a classifier trains and an encoder does not use."""
    if missing := [name for name in fresh if "pooler" not in name]:
        raise SparkdlError(
            f'"{source}" has no weights for {format_names(missing, 4)}, so the results would be '
            "random. Choose a model that was made for this."
        )


def _reuse_head(module: Any, old_names: list[str], names: list[str]) -> None:
    """A head that was trained on the same classes gets its scores put in their new order."""
    old_keys = [name.casefold() for name in old_names]
    keys = [name.casefold() for name in names]
    last = [each for each in module.modules() if isinstance(each, nn.Linear)][-1]
    is_same_set = sorted(set(old_keys)) == sorted(keys)
    if is_same_set and last.out_features == len(keys):
        order = [old_keys.index(key) for key in keys]
        for parameter in last.parameters():
            parameter.data = parameter.data[order]
    else:
        log.info(
            "The model's head was trained for %s, and now starts as the head for %s.",
            format_names(old_names),
            format_names(names),
        )


def _stop_at_end_token(download: _Download, source: str) -> None:
    """A fit teaches the model to end with the tokenizer's end token, so that must stop it."""
    end = download.tokenizer.eos_token_id
    if end is None:
        raise SparkdlError(
            f'the tokenizer of "{source}" has no eos_token to end a completion with.'
        )
    settings = download.module.generation_config
    stated = settings.eos_token_id
    stops = [stated] if isinstance(stated, int) else list(stated or ())
    if end not in stops:
        settings.eos_token_id = [*stops, end]


def _pretrained(role: str, source: str, download: _Download) -> Pretrained:
    limit = _position_limit(download.module)
    stated = download.tokenizer.model_max_length
    lengths = [int(each) for each in (limit, stated) if each and each < _LONGEST_STATED]
    return Pretrained(
        role=role,
        source=source,
        revision=getattr(download.module.config, "_commit_hash", None),
        files=files_of(download.module, download.tokenizer),
        position_limit=limit,
        usual_length=min(lengths, default=_FALLBACK_LENGTH),
    )


def _position_limit(module: Any) -> int | None:
    limit: int | None = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or limit < 0:
        return None
    # RoBERTa and its kin count positions from after the padding token's number.
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    padding: int | None = getattr(table, "padding_idx", None)
    return limit if padding is None else limit - padding - 1


def _head(download: _Download) -> tuple[str, ...]:
    """The layers on top of the base model, and any inside it that have fresh weights."""
    module = download.module
    inside = f"{module.base_model_prefix}."
    names = [name for name, _ in module.named_parameters()]
    on_top = [name.partition(".")[0] for name in names if not name.startswith(inside)]
    fresh = [name.rpartition(".")[0] for name in download.fresh if name.startswith(inside)]
    return tuple(dict.fromkeys([*on_top, *fresh]))


def _targets_of(config: Any) -> Targets:
    count = config.num_labels
    if config.problem_type == PROBLEM_TYPES[MULTILABEL]:
        kind = MULTILABEL
    elif config.problem_type == PROBLEM_TYPES[REGRESSION] or count == 1:
        return Targets(REGRESSION, count, is_vector=count > 1)
    else:
        kind = CLASSIFICATION
    return Targets(kind, count, tuple(str(config.id2label[number]) for number in range(count)))
