"""Putting a network together on the CPU, and checking it against transformers' forward."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from torchbertscore.catalog import models
from torchbertscore.encoder.batching import MAX_PADDING, pad
from torchbertscore.encoder.classifier import Head
from torchbertscore.encoder.device import CPU
from torchbertscore.encoder.families import FAMILIES
from torchbertscore.encoder.kernels import cpu_has
from torchbertscore.encoder.linear import (
    FewRowsLinear,
    Linear,
    PrepackedLinear,
    is_conv1d,
    linear_layers,
)
from torchbertscore.encoder.loading import (
    Checkpoint,
    find_final_norm,
    is_causal,
    load_model,
    refuse_zeros,
)
from torchbertscore.encoder.lower_dtypes import (
    HALF_DTYPES,
    HalfLinear,
    Int8Linear,
    Moments,
    PairedLinear,
)
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.encoder.network import Network
from torchbertscore.encoder.packed.attention import Pack
from torchbertscore.encoder.packed.bert import BertLayer, PackedBert
from torchbertscore.encoder.packed.deberta import DebertaLayer
from torchbertscore.encoder.packed.model import PackedModel, PaddedModel
from torchbertscore.encoder.plan import Plan
from torchbertscore.text.tokenizer import Ids, Tokenizer

# The last layer alone; every layer as the model gives it; each with the final norm applied; or, for
# a classifier, the probability of each label.
Output = Literal["last", "hidden", "normed", "labels"]
EVERY_LAYER = ("hidden", "normed")

_log = logging.getLogger("torchbertscore")


def build(files: ModelFiles, num_layers: int, output: Output, plan: Plan) -> Network:
    """Build with the plan's forward, or a slower one if that disagrees with transformers."""
    with files.confirmed():
        network = _fused(files, num_layers, output, plan) if plan.forward == "fused" else None
        network = network or _from_transformers(files, num_layers, output, plan)
        if output == "labels":
            network.head = Head(files)
    network.plan = _as_built(plan, network.model)
    return network


def _as_built(plan: Plan, model: nn.Module) -> Plan:
    import transformers

    forward = "fused" if isinstance(model, PackedBert) else "packed"
    attention = plan.attention
    if isinstance(model, PaddedModel):
        forward, attention = "transformers", "padded"
    if forward == plan.forward:
        return plan
    if plan.forward == "packed" and transformers.__version__.startswith("4."):
        reason = "transformers 4 cannot pack this family"
        return plan.changed(reason, forward=forward, attention=attention)
    fault = f"the {plan.forward} forward does not give transformers' result for this model"
    plan = plan.changed(fault, forward=forward, attention=attention)
    return replace(plan, faults=(*plan.faults, fault))


def _fused(files: ModelFiles, num_layers: int, output: Output, plan: Plan) -> Network | None:
    """The BERT family or DeBERTa on our own layer, if that agrees with transformers' first layer.

    Layers are read and converted one at a time, so the model is never in memory in two dtypes.
    """
    names = files.family.bert_layer
    assert names is not None
    stock = load_model(files, 1, for_fusing=True)
    checkpoint = Checkpoint(files, stock.base_model_prefix)
    kind = DebertaLayer if files.family.packing == "deberta" else BertLayer
    model = PackedBert(stock, files.family)
    network = Network(model, files, output in EVERY_LAYER, is_causal(stock))

    def read(name: str) -> Tensor:
        found = checkpoint.take(name)
        if found.ndim == 2:
            refuse_zeros(files.folder, name, found)
        return found

    # The calibration text's hidden states and pack. They are made on first use: float32 needs none.
    calibration: tuple[Tensor, Pack] | None = None

    def calibrate(layer: nn.Module) -> None:
        nonlocal calibration
        if calibration is None:
            texts = sorted(calibration_texts(files), key=len, reverse=True)
            pack = Pack([len(text) for text in texts], CPU)
            calibration = model.embed(np.concatenate(texts), pack)[: pack.offsets[-1]], pack
        calibration = layer(*calibration), calibration[1]

    try:
        model.layers.append(kind(stock, names, read, 0))
        if not _agrees(network, Network(PaddedModel(stock), files, network.every_layer, False)):
            return None
        first = model.layers.pop(0)
        # From here on, only the shapes of transformers' layer are needed.
        del stock.embeddings
        stock.get_submodule(names.stack).to("meta")
        for index in range(num_layers):
            layer = kind(stock, names, read, index) if index else first
            convert(layer, plan, True, partial(calibrate, layer))
            model.layers.append(layer)
    except LookupError:  # transformers either knows this layout, or names what is missing
        return None
    return network


def _from_transformers(files: ModelFiles, num_layers: int, output: Output, plan: Plan) -> Network:
    """transformers' own layers: packed where that gives the same result, and else padded."""
    padded, final_norm = PaddedModel(load_model(files, num_layers)), None
    if output == "normed":
        final_norm = find_final_norm(padded.model, pad(_probes(files)[:1], 0, CPU))
    network = Network(padded, files, output in EVERY_LAYER, is_causal(padded), final_norm)
    can_pack = plan.forward != "transformers" and files.family.packing != "deberta"
    if can_pack and (packed := _packed(network)):
        network = packed
    elif files.family.pads:
        padded.padding = 1.0  # so that the probes share a batch
        padded.padding = MAX_PADDING if _agrees(network, network) else 0.0
    is_packed = network.model is not padded
    del padded  # which would keep the float32 weights while they are converted
    # Unknown code may read a layer's weight directly, so its float32 layers stay as they are.
    is_known = files.config.model_type in FAMILIES and not files.runs_own_code
    if is_known or plan.dtype != "float32":
        calibrate = partial(network.embed, calibration_texts(files), 2048)
        convert(network.model, plan, is_packed, calibrate)
    return network


def calibration_texts(files: ModelFiles) -> list[Ids]:
    lines = models.data_file("calibration.txt").splitlines()
    return [tokens.ids for tokens in Tokenizer(files.vocabulary, files.max_length)(lines)]


def _packed(stock: Network) -> Network | None:
    """The packed network, if it agrees with texts run alone."""
    # Packing rewires the model. It gets a copy that shares the weights, in case it fails.
    shared = {id(tensor): tensor for tensor in stock.model.parameters()}
    try:
        padded, final_norm = deepcopy((stock.model, stock.final_norm), shared)
        model = PackedModel(padded.model, stock.files.family)
    except Exception:  # whatever this version of transformers makes of being packed
        _log.info("%s does not pack; padding it", stock.files.config.model_type, exc_info=True)
        return None
    network = Network(model, stock.files, stock.every_layer, stock.causal, final_norm)
    return network if _agrees(network, stock) else None


def _agrees(network: Network, stock: Network) -> bool:
    """Whether two texts in one batch come out as they do from transformers, one at a time."""
    probes = _probes(stock.files)
    expected = [stock.embed([probe], len(probe))[0].rows for probe in probes]
    try:
        found = [span.rows for span in network.embed(probes, 2**20)]
    except Exception:  # as above
        _log.info("%s raised an error", type(network.model).__name__, exc_info=True)
        return False
    return all(
        ours.shape == theirs.shape and float((ours - theirs).norm(dim=-1).max()) < 1e-4
        for ours, theirs in zip(found, expected, strict=True)
    )


def _probes(files: ModelFiles) -> list[Ids]:
    """Two texts. The first is longer than the model's sliding window, if it has one."""
    vocabulary = files.vocabulary
    words = vocabulary.splitter.ids(["the ferry left the harbour at nine, and nobody was late"])[0]
    longest = min(getattr(files.config, "local_attention", 0) // 2 + 12, files.max_length)
    wrapped = np.array([*vocabulary.prefix, *words, *vocabulary.suffix], dtype=np.int64)
    return [np.resize(wrapped, longest), np.resize(wrapped[::-1], max(1, longest // 2))]


def convert(model: nn.Module, plan: Plan, packed: bool, calibrate: Callable[[], object]) -> None:
    """Swap the linear layers. Embeddings, norms and the residual stream stay float32.

    `calibrate` runs the model on a fixed text, so that no constant depends on the user's.
    """
    if plan.dtype == "float32" and not plan.native:
        return
    moments = {name: Moments() for name in linear_layers(model)}
    if plan.dtype not in ("float32", "float16"):
        hooks = [model.get_submodule(n).register_forward_pre_hook(moments[n]) for n in moments]
        calibrate()
        for hook in hooks:
            hook.remove()
    for name, seen in moments.items():  # by name, so that each old weight is freed at once
        if seen.count or plan.dtype != "int8":
            model.set_submodule(name, _converted(model.get_submodule(name), plan, seen, packed))


def _converted(old: Any, plan: Plan, seen: Moments, packed: bool) -> Linear:
    weight: Tensor = old.weight.data.T if is_conv1d(old) else old.weight.data
    bias = None if old.bias is None else old.bias.data
    if plan.dtype == "float32":
        return (PrepackedLinear if cpu_has("avx512") else FewRowsLinear)(weight.contiguous(), bias)
    if plan.dtype == "float16":
        return PairedLinear(weight, bias, plan.native)
    if plan.dtype == "int8":
        return Int8Linear(weight, bias, seen, plan.native)
    prepack = plan.native and plan.dtype == "bfloat16" and not plan.is_accelerated
    return HalfLinear(weight, bias, seen, HALF_DTYPES[plan.dtype], plan.native, packed, prepack)
