"""What bert-score's users reach for: its two tables, the tokenizer, the model and the idf dict."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import torch

from torchbertscore.catalog import models
from torchbertscore.encoder import ModelFiles, open_model
from torchbertscore.notices import warn
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.matching import Weighting, lookup, weighting_for
from torchbertscore.settings import Settings

USE_A_FOLDER = "save the model and its tokenizer in a folder, and pass that as model_type"

# Users add to these two tables. They are not in `utils`, because Python imports that module a
# second time when this package is registered under the name `bert_score`.
model2layers = {entry.name: entry.layer for entry in models.entries()}

# These are bert-score's choices. Our own defaults differ for some languages.
lang2model = defaultdict(
    partial(str, "bert-base-multilingual-cased"),
    {
        "en": "roberta-large",
        "zh": "bert-base-chinese",
        "tr": "dbmdz/bert-base-turkish-cased",
        "en-sci": "allenai/scibert_scivocab_uncased",
    },
)


def open_tokenizer(engine: Engine) -> Any:
    """A copy of the model's transformers tokenizer, which the user is free to change."""
    files, settings = engine.files, engine.settings
    tokenizer = copy.deepcopy(files.tokenizer)
    tokenizer.model_max_length, tokenizer.truncation_side = settings.max_length, "right"
    tokenizer.torchbertscore_settings = Settings(  # for `settings_of`
        str(files.folder),
        long_text=settings.long_text,
        trust_remote_code=settings.trust_remote_code,
        prefix_space=settings.prefix_space,
    )
    return tokenizer


def settings_of(tokenizer: Any) -> Settings:
    """The settings that split text as bert-score would with this tokenizer."""
    settings: Settings | None = getattr(tokenizer, "torchbertscore_settings", None)
    is_fast = type(tokenizer).__name__.endswith("Fast")  # only transformers 4 has both kinds
    space = getattr(tokenizer, "add_prefix_space", None) if is_fast else None
    return settings or Settings(tokenizer.name_or_path, prefix_space=space, long_text="truncate")


def engine_for(tokenizer: Any) -> Engine:
    """An engine with those settings. It loads no weights."""
    settings = replace(settings_of(tokenizer), num_layers=0, cache_bytes=0)
    return _engine(settings, tokenizer.model_max_length)


@lru_cache(maxsize=2)
def _engine(settings: Settings, limit: int) -> Engine:
    files = open_model(settings)
    return Engine(replace(settings, max_length=min(limit, files.max_length)))


def capped(limit: int, files: ModelFiles) -> int:
    if limit > files.max_length:
        warn(
            f"_tokenizer.model_max_length is {limit}, but the model states a limit of "
            f"{files.max_length} tokens, which is used; long_text='window' scores longer texts"
        )
    return min(limit, files.max_length)


def prefix_space_of_fast_tokenizer(files: ModelFiles) -> bool:
    """bert-score adds no space for a fast tokenizer, so the tokenizer's own files decide."""
    return bool(getattr(files.tokenizer, "add_prefix_space", False))


def idf_dict(engine: Engine, texts: Sequence[str]) -> defaultdict[int, float]:
    frequencies = engine.count(texts)
    weigh = weighting_for(engine.tokenizer, frequencies)
    weights = weigh(np.array(list(frequencies.counts), dtype=np.int64)).tolist()
    unseen = math.log(frequencies.documents + 1)
    return with_default(dict(zip(frequencies.counts, weights, strict=True)), unseen)


def with_default(weights: Mapping[int, float], default: float) -> defaultdict[int, float]:
    return defaultdict(partial(float, default), weights)  # a lambda would not pickle


def plain_weights(weights: Mapping[Any, float]) -> tuple[dict[int, float], float]:
    """The weights, and that of other tokens: the dict's default, or else its largest weight."""
    try:
        table = {int(k): float(value) for k, value in weights.items() if k is not None}
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(f"idf must map token ids to weights: {error}") from None
    factory = getattr(weights, "default_factory", None)
    default = float(factory()) if factory else max(table.values(), default=1.0)
    if not all(0 <= value < math.inf for value in (default, *table.values())):
        raise ValueError("idf holds a weight that is negative, infinite or NaN")
    return table, default


def weighting_of(weights: Mapping[Any, float]) -> Weighting:
    return lookup(*plain_weights(weights))


class ModelHandle:
    """What `BERTScorer._model` gives. Scorers share their encoder, so it is kept out of reach."""

    training = False

    def __init__(self, owner: Any, config: Any) -> None:
        self.owner, self.config = owner, copy.deepcopy(config)

    @property
    def device(self) -> torch.device:
        return torch.device(self.owner.device)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Score on this device from now on."""
        if isinstance(device, torch.dtype):
            raise TypeError("_model.to takes a device; for a dtype, pass encoder_dtype=")
        self.owner.device = device
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    def eval(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"_model has no {name!r}: it offers config, device, to, cpu, cuda and eval, because "
            f"scorers share their encoder. For another dtype, pass encoder_dtype=. For other "
            f"weights, {USE_A_FOLDER}"
        )
