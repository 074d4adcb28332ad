"""The parts of `bert_score.utils` that other packages import."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torchbertscore.compat.bert_score import parts
from torchbertscore.compat.bert_score.tables import lang2model, model2layers
from torchbertscore.encoder import open_model
from torchbertscore.inputs import check_texts
from torchbertscore.results.signature import get_hash
from torchbertscore.scoring.engine import Engine
from torchbertscore.settings import Settings

__all__ = ["get_hash", "get_idf_dict", "get_tokenizer", "lang2model", "model2layers", "sent_encode"]


def get_tokenizer(model_type: str, use_fast: bool = False) -> Any:
    """The model's transformers tokenizer, for `sent_encode` and `get_idf_dict`."""
    settings = Settings(model_type, num_layers=0, long_text="truncate")
    files = open_model(settings)
    if use_fast:
        space = parts.prefix_space_of_fast_tokenizer(files)
        settings = replace(settings, prefix_space=space)
    return parts.open_tokenizer(Engine(settings))


def sent_encode(tokenizer: Any, sent: str) -> list[int]:
    """The token ids that are scored for this text."""
    (tokens,) = parts.engine_for(tokenizer).tokenizer(check_texts([sent], "sent"))
    return list(tokens.ids.tolist())


def get_idf_dict(arr: Any, tokenizer: Any, nthreads: int = 4) -> defaultdict[int, float]:
    """Each token id's idf weight among these texts. `nthreads` has no effect."""
    return parts.idf_dict(parts.engine_for(tokenizer), check_texts(arr, "arr"))
