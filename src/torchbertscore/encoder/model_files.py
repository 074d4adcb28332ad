"""A model as far as it is known without loading its weights: config, tokenizer and identity."""

import json
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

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
from torchbertscore.text.tokenizer import SECOND_TYPE, Vocabulary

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


class ModelFiles:
    """A model's folder as it was when `open_model` read it. No weights are loaded."""

    def __init__(self, folder: Path, is_local: bool, trust_remote_code: bool) -> None:
        self.folder, self.trust_remote_code = folder, trust_remote_code
        self.is_local = is_local  # whether it was named by its folder, and not by its hub name
        self.weight_files = location.weight_files(folder)
        self._states = location.file_states(folder, self.weight_files)
        self.weights = location.sampled_digest(self.weight_files)
        # Equal for two that were read from the same files, with no write in between.
        self.identity = self._states, self.weights, trust_remote_code

    def read(self) -> None:
        """Read and check the config and the tokenizer."""
        from transformers import AutoConfig, AutoTokenizer

        for path in self.weight_files:
            location.check_header(path)
        folder, trust = self.folder, self.trust_remote_code
        entries = location.read_config(folder)
        _refuse_unsupported(entries, trust)
        relevant = {name: value for name, value in entries.items() if name not in _BOOKKEEPING}
        self.config_digest = digest(json.dumps(relevant, sort_keys=True))[:8]
        self.config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        self.depth = depth_of(self.config)
        self.family = family_of(self.config.model_type, self.weights)
        self.runs_own_code = trust and "AutoModel" in getattr(self.config, "auto_map", {})
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"its tokenizer is missing or does not load: {error}") from error
        # Where the files are missing, transformers 5 makes a tokenizer of special tokens alone.
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder) + 8:
            raise ValueError("its tokenizer is missing; save the tokenizer beside the weights")
        self.known_ids: int = getattr(self.config, "vocab_size", None) or SECOND_TYPE
        # A few added tokens may lie beyond them, as `<mask>` does in some BARTs, and be unused.
        added_beyond = sum(i >= self.known_ids for i in self.tokenizer.added_tokens_decoder)
        if len(self.tokenizer) - added_beyond > self.known_ids:
            raise ValueError(
                f"its tokenizer has {len(self.tokenizer):,} tokens, but it has embeddings for "
                f"{self.known_ids:,}; save the tokenizer that it was trained with beside it"
            )
        self.vocabulary = vocabulary_of(self.tokenizer, self.family, folder)
        self.max_length = length_limit(self.tokenizer, self.config, self.family)
        is_fast = isinstance(self.vocabulary.splitter, FastSplitter)
        self.lacks_sentencepiece = bool(self.family.sentencepiece) and is_fast

    def has_changed(self) -> bool:
        """Whether the weights, config or tokenizer were written to since. It reads no file."""
        return self._states != location.file_states(self.folder, self.weight_files)

    def _check_unchanged(self) -> None:
        if self.has_changed():
            raise ValueError(
                f"the model's files in {self.folder} changed while they were in use; once they "
                "are completely written, make a new scorer or metric"
            )

    @cached_property
    def checksum(self) -> str:
        """Of all the weights. Once it is known, it outlasts a later write to them."""
        self._check_unchanged()
        checksum = location.checksum(self.weight_files, self._states)
        self._check_unchanged()
        return checksum

    @contextmanager
    def confirmed(self) -> Iterator[None]:
        """After a block that reads the weights, make sure that the signature describes them."""

        def take_checksum() -> None:
            with suppress(ValueError, OSError):  # the caller's own call raises it again
                location.checksum(self.weight_files, self._states)

        thread = threading.Thread(target=take_checksum, name="torchbertscore", daemon=True)
        with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            thread.start()
        yield
        if thread.is_alive():
            thread.join()
        self.checksum  # noqa: B018
        self._check_unchanged()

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


_in_use: WeakValueDictionary[Hashable, ModelFiles] = WeakValueDictionary()


def open_model(settings: Settings) -> ModelFiles:
    """Find the model. All who use it at one time share one reading of its files."""
    is_local = location.is_folder(str(settings.model))
    folder = _locate(settings, is_local)
    try:
        files = ModelFiles(folder, is_local, settings.trust_remote_code)
        key = files.identity, is_local
        if (shared := _in_use.get(key)) is not None:
            return shared
        with undisturbed_loading():  # which lets one thread in at a time
            if (shared := _in_use.get(key)) is not None:
                return shared
            files.read()
            _in_use[key] = files
        return files
    except (ValueError, OSError, KeyError, TypeError, ImportError) as error:
        raise ValueError(f"model {settings.model!r} cannot be used: {error}") from error


def _locate(settings: Settings, is_local: bool) -> Path:
    model = str(settings.model)
    if is_local:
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
    if not location.weight_files(folder):
        raise ValueError(
            f"model {model!r} lacks its weights: model.safetensors or pytorch_model.bin"
        )
    return folder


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
    is_offset = family.roberta_positions or family.positions_after_padding
    for name in ("max_encoder_position_embeddings", "max_position_embeddings", "n_positions"):
        if (positions := getattr(config, name, None) or 0) > 0:
            limits.append(positions - (config.pad_token_id + 1 if is_offset else 0))
            break
    return int(min((n for n in limits if 0 < n < _NO_LIMIT), default=_UNDECLARED_LIMIT))
