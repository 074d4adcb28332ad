"""torch's private operators: oneDNN's products on prepacked weights, and one CUDA attention.

Each one's answer is checked before an encoder uses it, and a public operator is the fallback.
"""

# ruff: noqa: SLF001

from functools import cache
from typing import Any

import torch
from torch import Tensor

_mkldnn: Any = torch.ops.mkldnn
_onednn: Any = torch.ops.onednn

_TYPICAL_ROWS = 1024  # a hint for the layout; any number of rows works

# Before `torch.cpu.get_capabilities`, each flag had a function.
_OLDER_FLAGS = {
    "amx_bf16": "_is_amx_tile_supported",
    "amx_int8": "_is_amx_tile_supported",
    "avx512_bf16": "_is_avx512_bf16_supported",
    "avx512_vnni": "_is_vnni_supported",
}


def cpu_has(flag: str) -> bool:
    """Whether torch may use these instructions. `ATEN_CPU_CAPABILITY=avx2` hides the later ones."""
    level = torch.backends.cpu.get_cpu_capability()
    if flag == "avx2":
        return level in ("AVX2", "AVX512")
    if flag == "avx512" or level != "AVX512":
        return level == "AVX512"
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(flag))
    return bool(getattr(torch.cpu, _OLDER_FLAGS.get(flag, ""), bool)())


def prepack(weight: Tensor) -> Tensor:
    """An opaque copy of a float32 or bfloat16 weight `[out, in]`, for `linear`."""
    packed: Tensor = _mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    return packed


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """The weight may be prepacked or plain."""
    activation, variant = ("gelu", "none") if gelu else ("none", "")
    result: Tensor = _mkldnn._linear_pointwise(rows, weight, bias, activation, [], variant)
    return result


def prepack_int8(weight: Tensor) -> Tensor:
    """An opaque copy of an int8 weight `[out, in]`, for `linear_int8`."""
    packed: Tensor = _onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.shape[1]])
    return packed


def linear_int8(rows: Tensor, packed: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    """`rows @ weight.T * scales + bias` in float32.

    `rows` are uint8. For signed rows oneDNN has only a kernel that is hundreds of times slower.
    """
    no_offsets = torch.zeros(len(scales), dtype=torch.int64)
    result: Tensor = _onednn.qlinear_pointwise(
        rows, 1.0, 0, packed, scales, no_offsets, bias, 1.0, 0, torch.float32, "none", [], ""
    )
    return result


@cache
def int8_is_exact(small_pairs: bool) -> bool:
    """Whether `linear_int8` adds up exactly, for any weights or only for those in small pairs.

    Without VNNI, a CPU first adds each two neighbouring products in 16 bits. That sum cannot
    overflow if their two weights add up to at most 128 in size.
    """
    waves = torch.arange(2 * 32 * 256, dtype=torch.float64).square().sin().view(2, 32, -1)
    rows, weight = waves.mul(200).clamp(-127, 127).round().float()  # many at the ends of the range
    if small_pairs:
        weight[:, 1::2].clamp_(-128 - weight[:, ::2], 128 - weight[:, ::2])
    packed, ones = prepack_int8(weight.to(torch.int8)), rows.new_ones(len(weight))
    product = linear_int8(rows.add(128).byte(), packed, ones, -128 * weight.sum(1))
    return torch.equal(product, rows @ weight.T)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, ends: Tensor, longest: int, causal: bool, scale: float | None
) -> Tensor:
    """Attention within each text on CUDA, in float32. The public kernel takes only half dtypes."""
    outputs: list[Tensor] = torch.ops.aten._efficient_attention_forward(
        *(q[None], k[None], v[None], None, ends, ends, longest, longest),
        dropout_p=0.0,
        custom_mask_type=int(causal),
        scale=scale,
    )
    return outputs[0][0]
