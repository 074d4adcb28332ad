"""A model as far as it is known without loading its weights: config, tokenizer and identity."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from torchbertscore.encoder import location
from torchbertscore.encoder.families import Family, family_of
from torchbertscore.encoder.isolation import undisturbed_loading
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


@dataclass(frozen=True)
class Source:
    """Two sources are equal if they hold the same weights."""

    folder: Path
    weights: str  # a digest
    trust_remote_code: bool
    config: Any = field(compare=False)
    vocabulary: Vocabulary = field(compare=False)
    max_length: int = field(compare=False)

    def has_changed(self) -> bool:
        """Whether the folder now holds other weights."""
        return location.weights_digest(self.folder) != self.weights

    @property
    def family(self) -> Family:
        return family_of(self.config.model_type)

    @property
    def depth(self) -> int:
        return depth_of(self.config)

    @property
    def lacks_sentencepiece(self) -> bool:
        return bool(self.family.sentencepiece) and isinstance(
            self.vocabulary.splitter, FastSplitter
        )


def open_source(settings: Settings) -> Source:
    model, trust_remote_code = str(settings.model), settings.trust_remote_code
    with undisturbed_loading():
        folder = location.locate(model, settings.revision, trust_remote_code)
        weights = location.weights_digest(folder)
        touched = max(path.stat().st_mtime_ns for path in folder.glob("*.json"))
        try:
            return _open(folder, weights, trust_remote_code, touched)
        except (ValueError, OSError, KeyError, TypeError, ImportError) as error:
            raise ValueError(f"model {model!r} cannot be used: {error}") from error


@lru_cache(maxsize=4)
def _open(folder: Path, weights: str, trust_remote_code: bool, _touched: int) -> Source:
    from transformers import AutoConfig, AutoTokenizer

    _refuse_unsupported(location.read_config(folder), trust_remote_code)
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
    return Source(folder, weights, trust_remote_code, config, vocabulary, limit)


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
            skips = family.roberta_positions or config.model_type == "prophetnet"
            limits.append(positions - (config.pad_token_id + 1 if skips else 0))
            break
    return int(min((n for n in limits if 0 < n < _NO_LIMIT), default=_UNDECLARED_LIMIT))
