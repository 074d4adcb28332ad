"""Linear layers in 8-bit integers."""

from functools import cache

import torch
from torch import Tensor

from torchbertscore.encoder import kernels
from torchbertscore.encoder.precision.linear import Linear, Moments, gelu_

_BLOCK = 64


class Int8Linear(Linear):
    """One scale for each token and each output channel, so no text affects another.

    A few input channels are far larger than the rest, and would use up the 8 bits. So the input
    is centred, each channel's size is shared with its weights (Xiao et al.'s SmoothQuant), and
    Hadamard blocks spread what remains. The weights and the bias undo all three.
    """

    bias: Tensor
    weight_scale: Tensor  # [out]
    shift: Tensor  # [in]
    shrink: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, moments: Moments, native: bool) -> None:
        mean, width = moments.mean, weight.shape[1]
        smooth = (_floored(moments.deviation) / _floored(weight.square().mean(0).sqrt())).sqrt()
        block = _hadamard(min(_BLOCK, width & -width))
        rotated = ((weight * smooth).reshape(-1, len(block)) @ block).view(-1, width)
        scale = _scales(rotated)
        integers = rotated.div_(scale).round_().to(torch.int8)
        bias = weight @ mean + (0 if bias is None else bias)
        super().__init__(integers.new_empty(0) if native else integers, bias)
        self._packed = kernels.prepack_int8(integers) if native else None
        self._block = kernels.prepack(block) if native else block
        self.register_buffer("weight_scale", scale[:, 0])
        self.register_buffer("shrink", 1 / smooth)
        self.register_buffer("shift", -mean / smooth)

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        blocks = torch.addcmul(self.shift, rows, self.shrink).reshape(-1, self._block.shape[0])
        native = self._packed is not None
        rotated = kernels.linear(blocks, self._block, None) if native else blocks @ self._block
        rotated = rotated.view(rows.shape)
        scale = _scales(rotated)
        torch.addcmul(_rounder(rows.shape[1]), rotated, scale.reciprocal(), out=rotated)
        integers = rotated.view(torch.int32).byte()
        if self._packed is not None:
            sums = kernels.linear_int8(integers, self._packed, self.weight_scale)
        else:  # floats hold the same whole numbers
            sums = ((integers.float() - 128) @ self.weight.float().T).mul_(self.weight_scale)
        torch.addcmul(self.bias, sums, scale, out=sums)
        return gelu_(sums) if gelu else sums


def _floored(sizes: Tensor) -> Tensor:
    """A channel near 0 on the calibration text may be large on other text."""
    return sizes.clamp(min=0.25 * float(sizes.mean()) + 1e-12)


def _scales(rows: Tensor) -> Tensor:
    """For each row, the step that fits it into 127 steps on either side of 0: `[rows, 1]`."""
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return largest.clamp_(min=1e-20) / 127


@cache
def _rounder(width: int) -> Tensor:
    """Adding this to a float32 leaves it, rounded and plus 128, in the lowest byte.

    That is several times as fast as torch's cast from float to uint8.
    """
    return torch.full((width,), 2**23 + 128, dtype=torch.float32)


@cache
def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix.div(size**0.5)
