"""torch's private operators: oneDNN's products on prepacked weights, and one CUDA attention.

Each one's answer is checked before an encoder uses it, and a public operator is the fallback.
"""

# ruff: noqa: SLF001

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
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(flag))
    if flag == "avx2":
        return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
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


def linear_int8(rows: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    """`(rows - 128) @ weight.T * scales` in float32.

    `rows` are uint8. For signed rows oneDNN has only a kernel that is hundreds of times slower.
    """
    no_offsets = torch.zeros(len(scales), dtype=torch.int64)
    result: Tensor = _onednn.qlinear_pointwise(
        rows, 1.0, 128, packed, scales, no_offsets, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return result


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
