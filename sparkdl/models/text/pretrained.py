"""A model of transformers and its tokenizer, as the files that `save_pretrained` writes."""

import json
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from sparkdl import user_code
from sparkdl.engine.building.on_meta import is_building_on_meta
from sparkdl.engine.seeds import own_torch_generator
from sparkdl.errors import SettingError
from sparkdl.models.hub_libraries import quiet_transformers
from sparkdl.storage.files import Storage
from sparkdl.storage.large_files import Contents, LargeFile, writing_scratch

#: What a model is used as.
CLASSIFIER = "classifier"
ENCODER = "encoder"
GENERATOR = "generator"

_tokenizers: "WeakKeyDictionary[Pretrained, Any]" = WeakKeyDictionary()
#: A tokenizer keeps the options of its last call, so only one thread may use it at a time.
_tokenizer_lock = threading.RLock()


@dataclass(frozen=True, eq=False, kw_only=True)
class Pretrained:
    """It never changes, and needs no download. Later releases of transformers read its files."""

    #: CLASSIFIER, ENCODER or GENERATOR.
    role: str
    #: The hub's name, or the folder, that the model first came from.
    source: str
    #: The hub's commit of it.
    revision: str | None = None
    #: The contents of each file, by its path in the folder.
    files: Mapping[str, Contents] = field(repr=False)
    #: The most tokens that the model can take, if it has a limit.
    position_limit: int | None
    #: The number of tokens at which its own files cut a text.
    usual_length: int

    def __deepcopy__(self, memo: object) -> "Pretrained":
        return self

    def _late_imports(self) -> list[str]:
        return ["transformers"]

    @property
    def config(self) -> Mapping[str, Any]:
        return _parsed_config(bytes(self.files.get("config.json", b"{}")))

    @property
    def has_encoder(self) -> bool:
        """Whether it is a model such as T5 or BART, with an encoder before its decoder."""
        return bool(self.config.get("is_encoder_decoder"))

    def read_json(self, name: str) -> dict[str, Any]:
        """A file that it lacks gives an empty dict."""
        values: dict[str, Any] = json.loads(bytes(self.files.get(name, b"{}")))
        return values

    def max_length(self, asked: int | None) -> int:
        """`asked` is the Param maxLength."""
        if asked and self.position_limit and asked > self.position_limit:
            raise SettingError(
                f'maxLength is {asked:,}, but "{self.source}" takes at most '
                f"{self.position_limit:,} tokens. Lower it."
            )
        return asked or self.usual_length

    def build(self, from_source: bool = False) -> Any:
        """A new module, in evaluation mode. `from_source` fetches the base weights."""
        doing = f'building "{self.source}" with transformers'
        # While it loads, transformers patches its own classes. The generator's lock keeps two
        # threads from doing that at once, which would leave the patches in place.
        with quiet_transformers() as transformers, own_torch_generator(), user_code.running(doing):
            # A trainer of a sharded model never fetches the whole of the weights.
            is_empty = is_building_on_meta()
            with _as_folder(self.without_weights() if is_empty else self.files) as folder:
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
                name = self.source if from_source else folder
                revision = self.revision if from_source else None
                if is_empty:
                    kind = _model_class(transformers, self.role, config)
                    module = kind.from_config(config, dtype=torch.float32).eval()
                else:
                    module, _ = load_module(
                        transformers, self.role, name, config, revision=revision
                    )
            module.name_or_path = self.source
            module.config.name_or_path = self.source
        return module

    def load_tokenizer(self) -> Any:
        """A new one."""
        with quiet_transformers() as transformers, _as_folder(self.without_weights()) as folder:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @contextmanager
    def tokenizing(self) -> Iterator[Any]:
        """Gives this process's tokenizer, which no other thread uses meanwhile."""
        with _tokenizer_lock:
            if self not in _tokenizers:
                _tokenizers[self] = self.load_tokenizer()
            yield _tokenizers[self]

    def without_weights(self) -> dict[str, Contents]:
        return {name: data for name, data in self.files.items() if not _holds_weights(name)}

    def with_weights_of(self, module: Any) -> "Pretrained":
        weights = {name: data for name, data in files_of(module).items() if _holds_weights(name)}
        return replace(self, files=self.without_weights() | weights)

    def with_settings(self, name: str, **settings: Any) -> "Pretrained":
        """The same, with these entries in one of its JSON files."""
        data = json.dumps(self.read_json(name) | settings, indent=2).encode()
        return replace(self, files={**self.files, name: data})


def load_module(
    transformers: Any, role: str, name: str, config: Any, **location: str | None
) -> tuple[Any, list[str]]:
    """The module in float32, and the names of the weights that `name` does not have.

    `location` may have the `subfolder` and the `revision`.
    """
    module, loading = _model_class(transformers, role, config).from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=role == CLASSIFIER,
        output_loading_info=True,
        trust_remote_code=False,
        **location,
    )
    mismatched = [each if isinstance(each, str) else each[0] for each in loading["mismatched_keys"]]
    return module, sorted([*loading["missing_keys"], *mismatched])


def files_of(*parts: Any) -> dict[str, Contents]:
    """What a module and a tokenizer write."""
    with quiet_transformers(), writing_scratch(), tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {
            path.relative_to(folder).as_posix(): Storage().read_large(str(path)) for path in paths
        }


@lru_cache(maxsize=8)
def _parsed_config(data: bytes) -> Mapping[str, Any]:
    """Each batch looks at it, and it may name thousands of labels."""
    return MappingProxyType(json.loads(data))


def _model_class(transformers: Any, role: str, config: Any) -> Any:
    if role == CLASSIFIER:
        return transformers.AutoModelForSequenceClassification
    if role == GENERATOR and config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if role == GENERATOR:
        return transformers.AutoModelForCausalLM
    # T5 gives embeddings from its encoder alone.
    if config.model_type in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def _holds_weights(name: str) -> bool:
    return name.startswith("model") and name.endswith((".safetensors", ".safetensors.index.json"))


@contextmanager
def _as_folder(files: Mapping[str, Contents]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(data, LargeFile):
                path.symlink_to(data.path)
            else:
                path.write_bytes(data)
        yield folder
