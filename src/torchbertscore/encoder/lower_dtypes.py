"""Linear layers in float16, bfloat16 and 8-bit integers."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder import kernels
from torchbertscore.encoder.linear import Linear, gelu_

HALF_DTYPES = {"float16-plain": torch.float16, "bfloat16": torch.bfloat16}

_OUTLIER = 8  # a channel's mean, in typical deviations
_BLOCK = 64  # channels that int8 mixes with each other


class Moments:
    """The mean and spread of each input channel of a layer, gathered by a forward hook."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = self.squares = torch.zeros((), dtype=torch.float64)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2).double()
        self.count += len(rows)
        self.sum = self.sum + rows.sum(0)
        self.squares = self.squares + rows.square().sum(0)

    @property
    def mean(self) -> Tensor:
        return (self.sum / self.count).float()

    @property
    def deviation(self) -> Tensor:
        variance = self.squares / self.count - (self.sum / self.count).square()
        return variance.clamp(min=0).sqrt().float()


class HalfLinear(Linear):
    """Without the dtype's kernel, it rounds just the same and multiplies in float32.

    Where some input channels are far from 0, their rounding errors would swamp the other
    channels. So the input is centred as it is cast, and the bias makes up for that. A channel
    whose mean comes from rare spikes is left alone, since centring would move its usual values
    away from 0.
    """

    centre: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        moments: Moments,
        dtype: torch.dtype,
        native: bool,
        stays_half: bool,  # until it is added to the float32 residual stream
        prepack: bool = False,  # for oneDNN, on a CPU
    ) -> None:
        centre = None
        if moments.count:
            steady = moments.mean * (moments.mean.abs() > moments.deviation)
            if steady.abs().max() > _OUTLIER * moments.deviation.mean():
                centre = steady
                bias = weight @ centre + (0 if bias is None else bias)
        weight = weight.to(dtype).contiguous()
        super().__init__(
            weight.new_empty(0) if prepack else weight, None if bias is None else bias.to(dtype)
        )
        self.register_buffer("centre", centre)
        self._packed = kernels.prepack(weight) if prepack else None
        self._native, self._stays_half = native, stays_half

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        dtype = self.weight.dtype
        if self.centre is not None:
            rows = torch.sub(rows, self.centre, out=torch.empty_like(rows, dtype=dtype))
        rows = rows.to(dtype)
        if self._packed is not None:
            result = kernels.linear(rows, self._packed, self.bias, gelu)
        elif self._native:
            result = super().multiply(rows, gelu)
        else:
            bias = None if self.bias is None else self.bias.float()
            result = F.linear(rows.float(), self.weight.float(), bias).to(dtype)
            result = gelu_(result) if gelu else result
        return result if self._stays_half else result.float()


class PairedLinear(Linear):
    """Runs on float16 kernels, with nearly the accuracy of float32.

    Each number is a pair of float16: its rounding, and what that rounding lost.
    Rounding alone moves the F1 of some short texts by far more than 1e-4. The parts lie side by
    side, so one product adds up `low * high + high * low + high * high` in float32. The small
    terms come first, since a GPU truncates its running sum. The second is left out for weights
    that were trained in float16. Without the kernel, float32 multiplies the same parts.
    """

    high: Tensor  # [out, in]
    low: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, native: bool) -> None:
        super().__init__(weight.new_empty(0), bias)
        self._native = native
        high = weight.half().contiguous()
        low = (weight - high).half().contiguous()
        self.register_buffer("high", high)
        self.register_buffer("low", low if low.any() else None)

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        # Joined for each product, which costs little beside it, so that `high` is stored once.
        weight = torch.cat([w for w in (self.high, self.low, self.high) if w is not None], 1)
        count, width = rows.shape
        parts = weight.new_empty(count, weight.shape[1] // width, width)
        parts[:, 1:] = rows[:, None]
        torch.sub(rows, parts[:, 1], out=parts[:, 0])
        if self._native:
            result = torch.mm(parts.flatten(1), weight.T, out_dtype=torch.float32)
        else:
            result = parts.flatten(1).float() @ weight.float().T
        if self.bias is not None:
            result += self.bias
        return gelu_(result) if gelu else result


class Int8Linear(Linear):
    """One scale for each token and each output channel, so no text affects another.

    A few input channels are far larger than the rest, and would use up the 8 bits. So the input
    is centred, each channel's size is shared with its weights (Xiao et al.'s SmoothQuant), and
    Hadamard blocks spread what remains. The weights and the bias undo all three.
    """

    bias: Tensor
    weight_scale: Tensor  # [out]
    offset: Tensor
    shift: Tensor  # [in]
    shrink: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, moments: Moments, native: bool) -> None:
        mean, width = moments.mean, weight.shape[1]
        smooth = (_floored(moments.deviation) / _floored(weight.square().mean(0).sqrt())).sqrt()
        block = _hadamard(min(_BLOCK, width & -width))
        rotated = ((weight * smooth).reshape(-1, len(block)) @ block).view(-1, width)
        scale = _scales(rotated)
        if native and not kernels.int8_is_exact(small_pairs=False):  # it costs about half a bit
            scale = torch.maximum(scale, _scales(rotated[:, :-1:2] + rotated[:, 1::2]))
        integers = rotated.div_(scale).round_().to(torch.int8)
        bias = weight @ mean + (0 if bias is None else bias)
        super().__init__(integers.new_empty(0) if native else integers, bias)
        self._packed = kernels.prepack_int8(integers) if native else None
        self._block = kernels.prepack(block) if native else block
        self.register_buffer("weight_scale", scale[:, 0])
        # The kernel takes unsigned rows, so they get 128 added, and this takes it off again.
        self.register_buffer("offset", -128 * rotated.sum(1) * scale[:, 0])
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
            sums = kernels.linear_int8(integers, self._packed, self.weight_scale, self.offset)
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
