"""The parts of `bert_score.utils` that other packages import."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchbertscore.compat import translation
from torchbertscore.compat.bert_score import parts
from torchbertscore.compat.bert_score.parts import lang2model, model2layers
from torchbertscore.compat.own_model import OwnEncoder, device_of, own_tokenizer
from torchbertscore.compat.translation import ValueAndAssertionError
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import depth_of, load_whole_model, pad
from torchbertscore.inputs import check_texts
from torchbertscore.results.signature import get_hash
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.keywords import uncompiled
from torchbertscore.settings import Settings

__all__ = [
    "bert_cos_score_idf",
    "cache_scibert",
    "get_bert_embedding",
    "get_hash",
    "get_idf_dict",
    "get_model",
    "get_tokenizer",
    "lang2model",
    "model2layers",
    "sent_encode",
]


def cache_scibert(model_type: str, cache_folder: str = "~/.cache/torch/transformers") -> str:
    """The hub's name for one of bert-score's `scibert-*` models. Any other name stays as it is.

    Whatever loads the model then fetches it, so `cache_folder` has no effect.
    """
    is_scibert = isinstance(model_type, str) and model_type.startswith("scibert-")
    return f"allenai/{model_type.replace('-', '_')}" if is_scibert else model_type


def get_model(model_type: str, num_layers: int, all_layers: bool | None = None) -> Any:
    """transformers' encoder on the CPU, cut after `num_layers` unless `all_layers` is set."""
    files = translation.model_files(Settings(cache_scibert(model_type)))
    if not all_layers and not 0 <= num_layers <= files.depth:
        raise ValueAndAssertionError(
            f"num_layers is {num_layers}, but {model_type} has {files.depth} layers"
        )
    return load_whole_model(files, None if all_layers else num_layers)


def get_tokenizer(model_type: str, use_fast: bool = False) -> Any:
    """The model's transformers tokenizer, for the other functions here."""
    settings = Settings(cache_scibert(model_type), num_layers=0, long_text="truncate")
    files = translation.model_files(settings)
    if use_fast:
        settings = replace(settings, prefix_space=parts.prefix_space_of_fast_tokenizer(files))
    return parts.open_tokenizer(Engine(settings))


def sent_encode(tokenizer: Any, sent: str) -> list[int]:
    """The token ids that are scored for this text."""
    (tokens,) = parts.engine_for(tokenizer).tokenizer(check_texts([sent], "sent"))
    return list(tokens.ids.tolist())


def get_idf_dict(arr: Any, tokenizer: Any, nthreads: int = 4) -> defaultdict[int, float]:
    """Each token id's idf weight among these texts. `nthreads` has no effect."""
    return parts.idf_dict(parts.engine_for(tokenizer), check_texts(arr, "arr"))


@uncompiled
def bert_cos_score_idf(
    model: Any,
    refs: Any,
    hyps: Any,
    tokenizer: Any,
    idf_dict: Any,
    verbose: bool = False,
    batch_size: int = 64,
    device: Any = "cuda:0",
    all_layers: bool = False,
) -> Tensor:
    """Raw P, R and F1 from the model's last layer: `[examples, 3]`, or `[layers, examples, 3]`.

    The model runs where it is, so `device` has no effect, and neither has `batch_size`.
    """
    engine = _own_encoder(model, tokenizer, all_layers).engine(idf=False, verbose=verbose)
    examples = translation.checked(hyps, refs)
    raw = engine.score_layers(examples, Ranks(), parts.weighting_of(idf_dict))
    values = translation.as_tensor(raw, None).permute(1, 2, 0).contiguous()
    return values if all_layers else values[0]


@torch.no_grad()
def get_bert_embedding(
    all_sens: Any,
    model: Any,
    tokenizer: Any,
    idf_dict: Any,
    batch_size: int = -1,
    device: Any = "cuda:0",
    all_layers: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The padded embeddings, `[texts, tokens, width]`, with their mask and their idf weights.

    With `all_layers`, they are `[texts, tokens, layers, width]`. The model runs where it is.
    """
    encoder = _own_encoder(model, tokenizer, all_layers)
    texts = [tokens.ids for tokens in encoder.tokenizer(check_texts(all_sens, "all_sens"))]
    batch, size = pad(texts, 0, encoder.device), len(texts) if batch_size == -1 else batch_size
    ids, mask, states = batch["input_ids"], batch["attention_mask"], []
    with encoder.resident(offload=False):
        for part, own_mask in zip(ids.split(size), mask.split(size), strict=True):
            output = model(part, attention_mask=own_mask, output_hidden_states=all_layers)
            states.append(torch.stack(output.hidden_states, 2) if all_layers else output[0])
    weigh = parts.weighting_of(idf_dict)
    weights = pad_sequence([torch.tensor(weigh(text)).float() for text in texts], batch_first=True)
    return torch.cat(states), mask.long(), weights


def _own_encoder(model: Any, tokenizer: Any, all_layers: bool) -> OwnEncoder:
    def last_layer(model: Any, batch: dict[str, Tensor]) -> Any:
        return model(batch["input_ids"], attention_mask=batch["attention_mask"])[0]

    space = parts.settings_of(tokenizer).prefix_space
    own = own_tokenizer(tokenizer, model, tokenizer.model_max_length, True, space)
    forward, layers = (None, depth_of(model.config) + 1) if all_layers else (last_layer, 1)
    return OwnEncoder(model, forward, own, None, layers, device_of(model))
