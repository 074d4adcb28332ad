"""Linear layers in 8-bit integers."""

from functools import cache

import torch
from torch import Tensor, nn

from torchbertscore.encoder.precision.moments import Moments

_BLOCK = 64

# The temporaries of a whole pack are so large that the allocator maps fresh pages for each.
_ROWS_AT_ONCE = 1024


class Int8Linear(nn.Module):
    """One scale for each token and each output channel, so no text affects another.

    A few input channels are far larger than the rest, and would use up the 8 bits. So the input
    is centred, each channel's size is shared with its weights (Xiao et al.'s SmoothQuant), and
    Hadamard blocks spread what remains. The weights and the bias undo all three.
    """

    weight: Tensor  # [out, in], int8
    weight_scale: Tensor  # [out]
    bias: Tensor
    shift: Tensor  # [in]
    shrink: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, moments: Moments, native: bool) -> None:
        super().__init__()
        self._native = native
        mean = moments.mean
        smooth = (_floored(moments.deviation) / _floored(weight.square().mean(0).sqrt())).sqrt()
        integers, scale = _quantize(_rotate(weight * smooth))
        self.register_buffer("weight", integers)
        self.register_buffer("weight_scale", scale[:, 0])
        self.register_buffer("bias", weight @ mean + (0 if bias is None else bias))
        self.register_buffer("shrink", 1 / smooth)
        self.register_buffer("shift", -mean / smooth)

    def forward(self, x: Tensor) -> Tensor:
        result = x.new_empty(*x.shape[:-1], len(self.bias))
        parts = (tensor.flatten(0, -2).split(_ROWS_AT_ONCE) for tensor in (x, result))
        for rows, sums in zip(*parts, strict=True):
            integers, scale = _quantize(_rotate(torch.addcmul(self.shift, rows, self.shrink)))
            sums.copy_(integer_product(integers, self.weight, self._native)).mul_(scale)
            torch.addcmul(self.bias, sums, self.weight_scale, out=sums)
        return result


def integer_product(x: Tensor, weight: Tensor, native: bool) -> Tensor:
    """`x @ weight.T` in int32. Without the kernel, floats hold the same whole numbers."""
    return torch._int_mm(x, weight.T) if native else x.float() @ weight.float().T


def _floored(sizes: Tensor) -> Tensor:
    """A channel that the fixed text left silent may speak in the user's."""
    return sizes.clamp(min=0.25 * float(sizes.mean()) + 1e-12)


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Integers `[n, width]` and a scale `[n, 1]`. It overwrites `rows`."""
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    scale = largest.clamp_(min=1e-20) / 127
    return rows.div_(scale).round_().to(torch.int8), scale


def _rotate(rows: Tensor) -> Tensor:
    width = rows.shape[1]
    size = min(_BLOCK, width & -width)
    return (rows.reshape(-1, size) @ _hadamard(size)).view(-1, width)


@cache
def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.div(size**0.5)
