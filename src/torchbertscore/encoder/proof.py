"""Whether an encoder is right on its device, by comparison with float32 on the CPU."""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor

from torchbertscore.encoder.device import Plan, fault_in, kernel_fault
from torchbertscore.encoder.encoder import Encoder
from torchbertscore.encoder.isolation import isolated
from torchbertscore.text.tokenizer import Ids, Vocabulary

LAYERS = 2  # every layer calls the same kernels with the same shapes

_LONGEST = 4096  # tokens. Beyond it, the CPU's part would take minutes
_MATCHED = 64  # tokens that are multiplied with each other, as in matching

# How far a token's unit-length embedding may lie from the CPU's. With the rounding simulated, seven
# trained models lay within 2e-6, 5e-6, 5e-3 and 3e-2. A real card's float16 sums are coarser.
_TOLERANCES = {"float32": 1e-4, "float16": 3e-4, "float16-plain": 0.02, "bfloat16": 0.12}


def probe_texts(sentences: Sequence[Ids], vocabulary: Vocabulary, limit: int) -> list[Ids]:
    """Stretches of the sentences, with lengths from 1 to the limit, on and off kernels' tiles."""
    prefix, suffix, longest = vocabulary.prefix, vocabulary.suffix, min(limit, _LONGEST)
    words = np.concatenate([ids[len(prefix) : len(ids) - len(suffix)] for ids in sentences])
    texts = []
    for length in {longest, longest // 2 + 1, 1, 3, 8, 21, 64, 67, 130}:
        content = np.resize(np.roll(words, -length), max(0, length - len(prefix) - len(suffix)))
        if length <= longest:
            texts.append(np.r_[prefix, content, suffix].astype(np.int64)[:length])
    return sorted(texts, key=len)


def outputs_of(encoder: Encoder, texts: Sequence[Ids]) -> list[Tensor]:
    """On the host: all tokens' embeddings, some of their cosines, and a classifier's results."""
    headless, budget = copy(encoder), sum(map(len, texts))
    headless.head = None
    with isolated(encoder.device), encoder.resident(offload=True):
        rows = torch.cat([span.rows for span in headless.embed(texts, budget)])[:, -1]
        some = rows[-_MATCHED:].expand(2, -1, -1)  # a batch, as in matching
        found = [rows, (some @ some.mT).flatten()[:, None]]
        if encoder.head is not None:
            found.append(torch.cat([span.rows[0] for span in encoder.embed(texts, budget)]))
        return [tensor.cpu() for tensor in found]


def fault_of(
    plan: Plan, build: Callable[[Plan], Encoder], texts: Sequence[Ids], expected: Sequence[Tensor]
) -> str | None:
    """What goes wrong under this plan, if anything. `expected` are the CPU's `outputs_of`."""

    def compare() -> str | None:
        pairs = zip(outputs_of(build(plan), texts), expected, strict=True)
        error = torch.cat([(ours - theirs).norm(dim=-1) for ours, theirs in pairs]).max()
        if not error.isfinite():
            return "gave NaN or infinity"
        allowed = _TOLERANCES[plan.dtype]
        return f"was off by {error:.2g}, where {allowed:g} is allowed" if error > allowed else None

    # The small product is the sharper test of a card that takes float16's denormals for 0.
    return (kernel_fault(plan.dtype, plan.device) if plan.native else None) or fault_in(compare)
