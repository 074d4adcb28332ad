"""A model as far as it is known without loading its weights: config, tokenizer and identity."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from torchbertscore.encoder import location
from torchbertscore.encoder.families import Family, family_of
from torchbertscore.encoder.hub import hub_folder
from torchbertscore.encoder.isolation import undisturbed_loading
from torchbertscore.io.formats import digest
from torchbertscore.settings import Settings
from torchbertscore.text.splitters import (
    AlbertSplitter,
    FastSplitter,
    PythonSplitter,
    SentencePieceSplitter,
    Splitter,
)
from torchbertscore.text.tokenizer import Vocabulary

_NO_LIMIT = 10**7  # a `model_max_length` beyond this declares nothing
_UNDECLARED_LIMIT = 4096  # for models with relative positions and no stated limit
# Entries of config.json that say how it was saved or what head it had, and change no embedding.
_BOOKKEEPING = (
    *("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype"),
    *("id2label", "label2id", "use_cache"),
)
# Shows what a tokenizer does with case, accents, digits, punctuation and Chinese. Stored signatures
# depend on this very text.
_PROBE = "The NATO envoy's caf\u00e9 in Z\u00fcrich sold 1234 hats (\u4e2d\u6587), didn't it?"


@dataclass(frozen=True)
class ModelFiles:
    """Two are equal if they were read from the same files, with no write in between."""

    states: location.FileStates
    weights: str  # a digest of samples
    trust_remote_code: bool
    is_local: bool  # whether it was named by its folder, and not by its name on the hub
    config: Any = field(compare=False)
    config_digest: str = field(compare=False)
    tokenizer: Any = field(compare=False)  # transformers' own
    vocabulary: Vocabulary = field(compare=False)
    max_length: int = field(compare=False)

    @property
    def folder(self) -> Path:
        return self.states.folder

    @property
    def checksum(self) -> str:
        return location.checksum(self.states)

    def has_changed(self) -> bool:
        """Whether the weights, config or tokenizer were written to since. It reads no file."""
        return self.states.have_changed()

    def confirm(self) -> None:
        """Make sure that the signature describes the files as they are now."""
        location.checksum(self.states)
        self.states.check_unchanged()

    @contextmanager
    def confirmed(self) -> Iterator[None]:
        """Confirm after a block that reads the weights. A thread takes their checksum meanwhile."""

        def try_early() -> None:
            with suppress(ValueError, OSError):  # the caller's own call raises it again
                self.confirm()

        thread = threading.Thread(target=try_early, name="torchbertscore", daemon=True)
        with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            thread.start()
        yield
        if thread.is_alive():
            thread.join()
        self.confirm()

    @cached_property
    def tokenizer_digest(self) -> str:
        """Of what the tokenizer does, since the files that hold one vary with transformers."""
        tokenizer, vocabulary = self.tokenizer, self.vocabulary
        added = tokenizer.added_tokens_decoder.items()
        words = sorted((index, token.content) for index, token in added if not token.special)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        merges = backend and json.loads(backend.to_str())["model"].get("merges")
        probe = [vocabulary.prefix, vocabulary.splitter.ids([_PROBE]), vocabulary.suffix]
        return digest([vocabulary.fingerprint, words, merges, probe, vocabulary.markers])[:8]

    @property
    def family(self) -> Family:
        return family_of(self.config.model_type, self.weights)

    @property
    def depth(self) -> int:
        return depth_of(self.config)

    @property
    def runs_own_code(self) -> bool:
        return self.trust_remote_code and "AutoModel" in getattr(self.config, "auto_map", {})

    @property
    def lacks_sentencepiece(self) -> bool:
        return bool(self.family.sentencepiece) and isinstance(
            self.vocabulary.splitter, FastSplitter
        )


def open_model(settings: Settings) -> ModelFiles:
    """Find the model. If it is already open, this touches no global state."""
    states = _locate(settings)
    try:
        weights, is_local = location.sampled_digest(states), location.is_folder(str(settings.model))
        return _open(states, weights, settings.trust_remote_code, is_local)
    except (ValueError, OSError, KeyError, TypeError, ImportError) as error:
        raise ValueError(f"model {settings.model!r} cannot be used: {error}") from error


def _locate(settings: Settings) -> location.FileStates:
    model = str(settings.model)
    if location.is_folder(model):
        folder = Path(model).expanduser().resolve()
    elif model.startswith((".", "~", os.sep)) or os.path.exists(model):
        raise ValueError(f"model is {model!r}, which is not a folder")
    else:
        folder = hub_folder(settings)
    if (folder / location.ADAPTER_CONFIG).is_file():
        raise ValueError(
            f"model {model!r} holds a PEFT adapter, which no signature would describe; merge it "
            "with peft's merge_and_unload(), and save the model and its tokenizer to a new folder"
        )
    if not (folder / "config.json").is_file():
        raise ValueError(f"model {model!r} has no config.json, so it is no transformers model")
    if not (weights := location.weight_files(folder)):
        raise ValueError(
            f"model {model!r} lacks its weights: model.safetensors or pytorch_model.bin"
        )
    return location.FileStates.of(folder, tuple(weights))


@lru_cache(maxsize=4)
@undisturbed_loading()
def _open(
    states: location.FileStates, weights: str, trust_remote_code: bool, is_local: bool
) -> ModelFiles:
    from transformers import AutoConfig, AutoTokenizer

    for path in states.weights:
        location.check_header(path)
    folder = states.folder
    entries = location.read_config(folder)
    _refuse_unsupported(entries, trust_remote_code)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    depth_of(config)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"its tokenizer is missing or does not load: {error}") from error
    # Where the files are missing, transformers 5 makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 8:
        raise ValueError("its tokenizer is missing; save the tokenizer beside the weights")
    family = family_of(config.model_type)
    vocabulary = vocabulary_of(tokenizer, family, folder)
    limit = length_limit(tokenizer, config, family)
    relevant = {name: value for name, value in entries.items() if name not in _BOOKKEEPING}
    config_digest = digest(json.dumps(relevant, sort_keys=True))[:8]
    return ModelFiles(
        states,
        weights,
        trust_remote_code,
        is_local,
        config,
        config_digest,
        tokenizer,
        vocabulary,
        limit,
    )


def _refuse_unsupported(config: dict[str, Any], trust_remote_code: bool) -> None:
    import transformers

    is_old = transformers.__version__.startswith("4.")
    if (reason := family_of(config.get("model_type", "")).refusal) and not is_old:
        raise ValueError(f"{reason}; install transformers 4")
    if str(config.get("position_embedding_type")).startswith("relative_key") and not is_old:
        raise ValueError(
            "transformers 5 ignores relative-key positions, so the scores would be wrong; "
            "install transformers 4"
        )
    if config.get("pruned_heads") and not is_old:
        raise ValueError("transformers 5 cannot load pruned heads; install transformers 4")
    if "AutoModel" in config.get("auto_map", {}) and not trust_remote_code:
        raise ValueError("it needs its own Python code; pass trust_remote_code=True to run that")
    if "quantization_config" in config:
        raise ValueError("its weights are quantized; use the original, with encoder_dtype")


def depth_of(config: Any) -> int:
    for name in ("num_encoder_layers", "encoder_layers", "num_hidden_layers"):
        if isinstance(depth := getattr(config, name, None), int):
            return depth
    raise ValueError(f"a {config.model_type} config states no number of text layers")


def vocabulary_of(tokenizer: Any, family: Family, folder: Path) -> Vocabulary:
    models = [folder / name for name in location.SENTENCEPIECE_FILES if (folder / name).is_file()]
    splitter: Splitter
    if not hasattr(tokenizer, "backend_tokenizer"):
        splitter = PythonSplitter(tokenizer)
    elif family.sentencepiece and models:
        kind = AlbertSplitter if family.sentencepiece == "albert" else SentencePieceSplitter
        splitter = kind(tokenizer, models[0])
    else:
        by_class = type(tokenizer).__name__.startswith(("Roberta", "GPT2"))
        prefix_space = by_class if family.prefix_space is None else family.prefix_space
        splitter = FastSplitter(tokenizer, prefix_space or None)
    return Vocabulary(tokenizer, splitter, ends_once=family.sentencepiece == "t5")


def length_limit(tokenizer: Any, config: Any, family: Family) -> int:
    limits = [tokenizer.model_max_length]
    for name in ("max_encoder_position_embeddings", "max_position_embeddings", "n_positions"):
        if (positions := getattr(config, name, None) or 0) > 0:
            limits.append(positions - (config.pad_token_id + 1 if family.offsets_positions else 0))
            break
    return int(min((n for n in limits if 0 < n < _NO_LIMIT), default=_UNDECLARED_LIMIT))
