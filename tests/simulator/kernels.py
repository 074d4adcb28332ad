"""CPU stand-ins for the kernels that only CUDA has, with the real ones' demands on their inputs."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.simulator import card

aten = torch.ops.aten

CUDA_ONLY = {
    aten.mm.dtype,
    aten._efficient_attention_forward.default,
    aten._flash_attention_forward.default,
}
_library = torch.library.Library("aten", "IMPL")


def install():
    _library.impl("mm.dtype", _widening_product, "CPU")
    _library.impl("_efficient_attention_forward", _efficient_attention, "CPU")
    _library.impl("_flash_attention_forward", _flash_attention, "CPU")


def _widening_product(a, b, out_dtype):
    card.kernels["widening_product"] += 1
    card.require(a.dtype == b.dtype, "the factors must have one dtype")
    sums_in_half = torch.backends.cuda.matmul.allow_fp16_accumulation
    card.require(not sums_in_half, "a float result is not supported with float16 accumulation")
    return (a.float() @ b.float()).to(out_dtype)


def _efficient_attention(q, k, v, bias, ends, _, longest, __, dropout, mask_type, *___, **options):
    card.kernels["efficient_attention"] += 1
    card.require(q.dim() == 4 and len(q) == 1 and bias is None, "cu_seqlens needs a batch of 1")
    alignment = 1 if card.CAPABILITY < (8, 0) else 16 // q.element_size()
    steps = (step for x in (q, k, v) for step in (x.stride(1), x.stride(2), x.storage_offset()))
    card.require(all(step % alignment == 0 for step in steps), "no kernel found to launch")
    result = _within_texts(q[0], k[0], v[0], ends, longest, mask_type == 1, options.get("scale"))
    return result[None], *(torch.empty(0) for _ in range(3)), longest, longest


def _flash_attention(q, k, v, ends, _, longest, __, dropout, causal, *___, **options):
    card.kernels["flash_attention"] += 1
    card.require(card.CAPABILITY >= (8, 0), "FlashAttention only supports Ampere GPUs or newer")
    card.require(q.element_size() == 2, "FlashAttention only supports fp16 and bf16")
    card.require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, "FlashAttention: wrong head size")
    window = [options.get(f"window_size_{side}") for side in ("left", "right")]
    result = _within_texts(q, k, v, ends, longest, causal, options.get("scale"), *window)
    return result, *(torch.empty(0) for _ in range(4))


def _within_texts(q, k, v, ends, longest, causal, scale, left=None, right=None):
    """All are `[tokens, heads, head width]`. A window of None or -1 has no bound."""
    is_int32_row = ends.dtype == torch.int32 and ends.dim() == 1 and ends.is_contiguous()
    card.require(is_int32_row, "cu_seqlens must be contiguous int32")
    card.require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    card.require(all(x.stride(-1) == 1 for x in (q, k, v)), "the last dimension must be contiguous")
    card.require(len(ends) - 1 <= 65535, "CUDA error: invalid configuration argument")
    result = torch.full(v.shape, torch.nan, dtype=v.dtype)  # a row that is not written is garbage
    for start, stop in pairwise(ends.tolist()):
        allowed = torch.ones(stop - start, stop - start, dtype=torch.bool)
        allowed = allowed.tril() if causal else allowed
        allowed = allowed if left in (None, -1) else allowed.triu(-left)
        allowed = allowed if right in (None, -1) else allowed.tril(right)
        text = (x[start:stop].transpose(0, 1)[None].float() for x in (q, k, v))
        rows = F.scaled_dot_product_attention(*text, allowed, scale=scale)[0].transpose(0, 1)
        result[start:stop][:longest] = rows[:longest]  # the kernel's grid covers no more rows
    return result
