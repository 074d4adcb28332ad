"""Putting an encoder together, checking it, and sharing it within the process."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchbertscore.catalog import models
from torchbertscore.encoder.batching import MAX_PADDING
from torchbertscore.encoder.encoder import Encoder, pad
from torchbertscore.encoder.isolation import undisturbed_loading
from torchbertscore.encoder.loading import find_final_norm, is_causal, load_model
from torchbertscore.encoder.packed.activation import use_in_place_gelu
from torchbertscore.encoder.packed.deberta import PackedDeberta
from torchbertscore.encoder.packed.model import PackedModel
from torchbertscore.encoder.precision.choice import BOUNDS, has_kernel, lower_precision
from torchbertscore.encoder.source import Source
from torchbertscore.notices import warn
from torchbertscore.text.tokenizer import Ids, Tokenizer

# The last layer alone; every layer as the model gives it; or each with the final norm applied.
Output = Literal["last", "hidden", "normed"]

_log = logging.getLogger("torchbertscore")


@dataclass(frozen=True)
class Recipe:
    source: Source
    num_layers: int
    output: Output
    dtype: str
    device: torch.device


_encoders: WeakValueDictionary[Recipe, Encoder] = WeakValueDictionary()
_lock = threading.Lock()


def shared_encoder(recipe: Recipe) -> Encoder:
    """One encoder for all who ask for the same, freed when the last lets go."""
    with _lock:
        encoder = _encoders.get(recipe)
        if encoder is None:
            with undisturbed_loading():
                encoder = _encoders[recipe] = _build(recipe)
        return encoder


def _build(recipe: Recipe) -> Encoder:
    encoder = _packed(recipe) or _padded(recipe)
    source, dtype = recipe.source, recipe.dtype
    if dtype != "float32":
        native = has_kernel(dtype, recipe.device)
        if not native:
            warn(
                f"this {recipe.device.type} has no {dtype} kernel, so it is emulated, which is "
                "slower than float32; encoder_dtype='fastest' picks by the hardware"
            )
        if dtype not in source.family.measured:
            warn(
                f"{dtype} is not known to keep F1 within {BOUNDS[dtype]:g} for "
                f"{source.config.model_type} models; compare it with float32 on your data"
            )
        lower_precision(
            encoder.model, dtype, native, encoder.packed, lambda: _calibrate(encoder, source)
        )
    encoder.device = recipe.device
    return encoder


def _calibrate(encoder: Encoder, source: Source) -> None:
    lines = models.data_file("calibration.txt").splitlines()
    encoder.embed([t.ids for t in Tokenizer(source.vocabulary, source.max_length)(lines)], 2048)


def _stock(recipe: Recipe, num_layers: int) -> Encoder:
    """transformers' own forward, on padded batches."""
    model = load_model(recipe.source, num_layers)
    final_norm = None
    if recipe.output == "normed":
        final_norm = find_final_norm(model, pad(_probes(recipe.source)[:1], 0, torch.device("cpu")))
    layers = 1 if recipe.output == "last" else recipe.num_layers + 1
    return Encoder(model, layers, is_causal(model), final_norm)


def _packed(recipe: Recipe) -> Encoder | None:
    """The packed encoder, if the family has one and it agrees with texts run alone."""
    import transformers

    source, family = recipe.source, recipe.source.family
    is_deberta = family.packing == "deberta"
    if not (is_deberta or (family.packing and hasattr(transformers, "AttentionInterface"))):
        return None
    # DeBERTa's own forward needs a layer, so its check does too.
    encoder = _stock(recipe, max(1, recipe.num_layers) if is_deberta else recipe.num_layers)
    probes = _probes(source)
    expected = _alone(encoder, probes)
    try:
        if is_deberta:
            encoder.model = PackedDeberta(encoder.model, source.max_length)
        else:
            encoder.model = PackedModel(encoder.model, family)
        encoder.packed = True
        use_in_place_gelu(encoder.model)
        if _agrees(encoder, probes, expected):
            if is_deberta:
                del encoder.model.layers[recipe.num_layers :]
            return encoder
    except Exception:  # whatever this version of transformers makes of being packed
        _log.debug("packing raised an error", exc_info=True)
    _log.info("%s does not pack on this transformers; padding it", source.config.model_type)
    return None


def _padded(recipe: Recipe) -> Encoder:
    encoder, probes = _stock(recipe, recipe.num_layers), _probes(recipe.source)
    if recipe.source.family.pads:
        expected = _alone(encoder, probes)
        encoder.padding = 1.0  # so that the probes share a batch
        encoder.padding = MAX_PADDING if _agrees(encoder, probes, expected) else 0.0
    return encoder


def _probes(source: Source) -> list[Ids]:
    """Two texts. The first outreaches a sliding window, where there is one."""
    vocabulary = source.vocabulary
    words = vocabulary.splitter.ids(["the ferry left the harbour at nine, and nobody was late"])[0]
    longest = min(getattr(source.config, "local_attention", 0) // 2 + 12, source.max_length)
    wrapped = np.array([*vocabulary.prefix, *words, *vocabulary.suffix], dtype=np.int64)
    return [np.resize(wrapped, longest), np.resize(wrapped[::-1], max(1, longest // 2))]


def _alone(encoder: Encoder, probes: Sequence[Ids]) -> list[Tensor]:
    return [encoder.embed([probe], len(probe))[0].rows for probe in probes]


def _agrees(encoder: Encoder, probes: Sequence[Ids], expected: Sequence[Tensor]) -> bool:
    found = [span.rows for span in encoder.embed(probes, 2**20)]
    return all(
        ours.shape == theirs.shape and float((ours - theirs).norm(dim=-1).max()) < 1e-4
        for ours, theirs in zip(found, expected, strict=True)
    )
