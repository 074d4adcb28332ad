"""Putting an encoder together on the CPU, and checking it against transformers' forward."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from torch import Tensor, nn

from torchbertscore.catalog import models
from torchbertscore.encoder.batching import MAX_PADDING
from torchbertscore.encoder.checkpoint import Checkpoint, refuse_zeros
from torchbertscore.encoder.classifier import Head
from torchbertscore.encoder.device import CPU, Plan
from torchbertscore.encoder.encoder import Encoder, pad
from torchbertscore.encoder.families import FAMILIES
from torchbertscore.encoder.loading import find_final_norm, is_causal, load_model
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.encoder.packed.attention import Pack
from torchbertscore.encoder.packed.bert import BertLayer, PackedBert
from torchbertscore.encoder.packed.deberta import PackedDeberta
from torchbertscore.encoder.packed.model import PackedModel
from torchbertscore.encoder.precision.activation import use_in_place_gelu
from torchbertscore.encoder.precision.conversion import Conversion
from torchbertscore.text.tokenizer import Ids, Tokenizer

# The last layer alone; every layer as the model gives it; each with the final norm applied; or, for
# a classifier, the probability of each label.
Output = Literal["last", "hidden", "normed", "labels"]

_log = logging.getLogger("torchbertscore")


@dataclass(frozen=True)
class Recipe:
    files: ModelFiles
    num_layers: int
    output: Output
    plan: Plan

    @property
    def layers(self) -> int:
        """How many layers' embeddings each token gets."""
        return 1 if self.output in ("last", "labels") else self.num_layers + 1


def build(recipe: Recipe) -> Encoder:
    """Build with the plan's forward, or a slower one if that disagrees with transformers."""
    plan = recipe.plan
    conversion = Conversion(plan.dtype, plan.native, not plan.is_accelerated)
    with recipe.files.confirmed():
        encoder = _fused(recipe, conversion) or _from_transformers(recipe, conversion)
        if recipe.output == "labels":
            encoder.head = Head(recipe.files)
    encoder.plan = _as_built(plan, encoder)
    encoder.width = getattr(recipe.files.config, "hidden_size", 1)
    return encoder


def _as_built(plan: Plan, encoder: Encoder) -> Plan:
    import transformers

    forward = "packed" if encoder.packed else "transformers"
    forward = "fused" if isinstance(encoder.model, PackedBert) else forward
    if forward == plan.forward:
        return plan
    attention = plan.attention if encoder.packed else "padded"
    if plan.forward == "packed" and transformers.__version__.startswith("4."):
        reason = "transformers 4 cannot pack this family"
        return plan.changed(reason, forward=forward, attention=attention)
    fault = f"the {plan.forward} forward does not give transformers' result for this model"
    plan = plan.changed(fault, forward=forward, attention=attention)
    return replace(plan, faults=(*plan.faults, fault))


def _fused(recipe: Recipe, conversion: Conversion) -> Encoder | None:
    """The BERT family or DeBERTa on our own layer, if that agrees with transformers' first layer.

    Layers are read and converted one at a time, so the model is never in memory in two dtypes.
    """
    files, names = recipe.files, recipe.files.family.bert_layer
    if names is None or recipe.plan.forward != "fused":
        return None
    stock = load_model(files, 1, copy_words=False)
    checkpoint = Checkpoint(files.folder, stock.base_model_prefix)
    kind = PackedDeberta if files.family.packing == "deberta" else PackedBert
    model = kind(stock, files.family)
    encoder = Encoder(model, recipe.layers, is_causal(stock), packed=True)

    def read(index: int) -> BertLayer:
        path = f"{names.stack}.{index}"

        def tensor(name: str) -> Tensor:
            found = checkpoint.take(f"{path}.{name}")
            if found.ndim == 2:
                refuse_zeros(files.folder, f"{path}.{name}", found)
            return found

        return model.new_layer(stock, names, tensor)

    try:
        model.layers.append(read(0))
        if not _packs_rightly(encoder, Encoder(stock, recipe.layers, encoder.causal), files):
            return None
        first = model.layers.pop(0)
        # From here on, only the shapes of transformers' layer are needed.
        del stock.embeddings
        stock.get_submodule(names.stack).to("meta")
        calibration = _Calibration(model, files)
        for index in range(recipe.num_layers):
            layer = read(index) if index else first
            conversion.apply(layer, True, partial(calibration.run, layer))
            model.layers.append(layer)
    except LookupError:  # transformers either knows this layout, or names what is missing
        return None
    return encoder


class _Calibration:
    """The calibration text's hidden states, on their way through the layers."""

    def __init__(self, model: PackedBert, files: ModelFiles) -> None:
        self._model, self._files = model, files
        self._state: tuple[Tensor, Pack] | None = None  # made on first use: float32 needs none

    def run(self, layer: nn.Module) -> None:
        if self._state is None:
            texts = sorted(calibration_texts(self._files), key=len, reverse=True)
            pack = Pack([len(text) for text in texts], CPU)
            self._state = self._model.embed(np.concatenate(texts), pack)[: pack.offsets[-1]], pack
        self._state = layer(*self._state), self._state[1]


def _from_transformers(recipe: Recipe, conversion: Conversion) -> Encoder:
    """transformers' own layers: packed where that gives the same result, and else padded."""
    files = recipe.files
    encoder = _stock(recipe)
    can_pack = recipe.plan.forward != "transformers" and files.family.packing != "deberta"
    encoder = (_packed(encoder, files) if can_pack else None) or _padded(encoder, files)
    # Unknown code may read a layer's weight directly, so its float32 layers stay as they are.
    is_known = files.config.model_type in FAMILIES and not files.runs_own_code
    if is_known or recipe.plan.dtype != "float32":
        calibrate = partial(encoder.embed, calibration_texts(files), 2048)
        conversion.apply(encoder.model, encoder.packed, calibrate)
    return encoder


def calibration_texts(files: ModelFiles) -> list[Ids]:
    lines = models.data_file("calibration.txt").splitlines()
    return [tokens.ids for tokens in Tokenizer(files.vocabulary, files.max_length)(lines)]


def _stock(recipe: Recipe) -> Encoder:
    """transformers' own forward, on padded batches."""
    model = load_model(recipe.files, recipe.num_layers)
    final_norm = None
    if recipe.output == "normed":
        final_norm = find_final_norm(model, pad(_probes(recipe.files)[:1], 0, CPU))
    return Encoder(model, recipe.layers, is_causal(model), final_norm)


def _packed(stock: Encoder, files: ModelFiles) -> Encoder | None:
    """The packed encoder, if it agrees with texts run alone."""
    # Packing rewires the model. It gets a copy that shares the weights, in case it fails.
    shared = {id(tensor): tensor for tensor in stock.model.parameters()}
    try:
        model, final_norm = deepcopy((stock.model, stock.final_norm), shared)
        model = PackedModel(model, files.family)
        use_in_place_gelu(model)
    except Exception:  # whatever this version of transformers makes of being packed
        _log.info("%s does not pack; padding it", files.config.model_type, exc_info=True)
        return None
    encoder = Encoder(model, stock.layers, stock.causal, final_norm, packed=True)
    return encoder if _packs_rightly(encoder, stock, files) else None


def _packs_rightly(encoder: Encoder, stock: Encoder, files: ModelFiles) -> bool:
    probes = _probes(files)
    expected = _alone(stock, probes)
    try:
        if _agrees(encoder, probes, expected):
            return True
    except Exception:  # as above
        _log.debug("packing raised an error", exc_info=True)
    _log.info("%s differs from transformers' forward", type(encoder.model).__name__)
    return False


def _padded(encoder: Encoder, files: ModelFiles) -> Encoder:
    if files.family.pads:
        probes = _probes(files)
        expected = _alone(encoder, probes)
        encoder.padding = 1.0  # so that the probes share a batch
        encoder.padding = MAX_PADDING if _agrees(encoder, probes, expected) else 0.0
    return encoder


def _probes(files: ModelFiles) -> list[Ids]:
    """Two texts. The first is longer than the model's sliding window, if it has one."""
    vocabulary = files.vocabulary
    words = vocabulary.splitter.ids(["the ferry left the harbour at nine, and nobody was late"])[0]
    longest = min(getattr(files.config, "local_attention", 0) // 2 + 12, files.max_length)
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
