"""Whether an encoder is right on its device, by comparison with float32 on the CPU."""

from copy import copy
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torchbertscore.encoder.building import Output, build, calibration_texts
from torchbertscore.encoder.device import release_memory
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.loading import CannotCutError
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.encoder.network import Network
from torchbertscore.encoder.plan import Plan, fault_in, kernel_fault
from torchbertscore.text.tokenizer import Ids

_LAYERS = 2  # every layer calls the same kernels with the same shapes
_LONGEST = 4096  # tokens. Beyond it, the CPU's part would take minutes
_MATCHED = 64  # tokens that are multiplied with each other, as in matching

# How far a token's unit-length embedding may lie from the CPU's. With the rounding simulated, seven
# trained models lay within 2e-6, 5e-6, 5e-3 and 3e-2. A real card's float16 sums are coarser.
_TOLERANCES = {"float32": 1e-4, "float16": 3e-4, "float16-plain": 0.02, "bfloat16": 0.12}

# The CPU's results for each model in use, by the number of layers and the output.
_expected: WeakKeyDictionary[ModelFiles, dict[tuple[int, Output], list[Tensor]]]
_expected = WeakKeyDictionary()


def proven_plan(files: ModelFiles, num_layers: int, output: Output, wanted: Plan) -> Plan:
    """The first plan, from the wanted one down, under which the first layers are right."""
    if not wanted.is_accelerated:
        return wanted
    layers = min(max(1, num_layers), _LAYERS)
    try:
        _on_the_cpu(files, layers, output)
    except CannotCutError:
        _on_the_cpu(files, layers := num_layers, output)
    plan = wanted
    while plan.is_accelerated and (fault := fault_of(files, layers, output, plan)):
        plan = plan.stepped_down(fault)
    release_memory(wanted.device)
    if not plan.is_accelerated:  # the device was at fault, so the CPU may use the fast forward
        plan = plan.changed(wanted.reasons["forward"], forward=wanted.forward)
    return plan


def fault_of(files: ModelFiles, layers: int, output: Output, plan: Plan) -> str | None:
    """What goes wrong under this plan, if anything."""

    def compare() -> str | None:
        found = _outputs_of(build(files, layers, output, plan))
        pairs = zip(found, _on_the_cpu(files, layers, output), strict=True)
        error = torch.cat([(ours - theirs).norm(dim=-1) for ours, theirs in pairs]).max()
        if not error.isfinite():
            return "gave NaN or infinity"
        allowed = _TOLERANCES[plan.dtype]
        return f"was off by {error:.2g}, where {allowed:g} is allowed" if error > allowed else None

    # The small product is the sharper test of a card that takes float16's denormals for 0.
    return (kernel_fault(plan.dtype, plan.device) if plan.native else None) or fault_in(compare)


def _on_the_cpu(files: ModelFiles, layers: int, output: Output) -> list[Tensor]:
    """What transformers' own forward gives in float32."""
    known = _expected.setdefault(files, {})
    if (layers, output) not in known:
        known[layers, output] = _outputs_of(build(files, layers, output, Plan()))
    return known[layers, output]


def _outputs_of(network: Network) -> list[Tensor]:
    """On the host: all tokens' embeddings, some of their cosines, and a classifier's results."""
    texts = _probe_texts(network.files)
    headless, budget = copy(network), sum(map(len, texts))
    headless.head = None
    with isolated(network.plan.device), network.resident(offload=True):
        rows = torch.cat([span.rows for span in headless.embed(texts, budget)])[:, -1]
        some = rows[-_MATCHED:].expand(2, -1, -1)  # a batch, as in matching
        found = [rows, (some @ some.mT).flatten()[:, None]]
        if network.head is not None:
            found.append(torch.cat([span.rows[0] for span in network.embed(texts, budget)]))
        return [tensor.cpu() for tensor in found]


def _probe_texts(files: ModelFiles) -> list[Ids]:
    """Stretches of a fixed text, with lengths from 1 to the limit, on and off kernels' tiles."""
    prefix, suffix = files.vocabulary.prefix, files.vocabulary.suffix
    sentences, longest = calibration_texts(files), min(files.max_length, _LONGEST)
    words = np.concatenate([ids[len(prefix) : len(ids) - len(suffix)] for ids in sentences])
    texts = []
    for length in {longest, longest // 2 + 1, 1, 3, 8, 21, 64, 67, 130}:
        content = np.resize(np.roll(words, -length), max(0, length - len(prefix) - len(suffix)))
        if length <= longest:
            texts.append(np.r_[prefix, content, suffix].astype(np.int64)[:length])
    return sorted(texts, key=len)
