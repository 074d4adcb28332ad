"""Linear layers in float16 and bfloat16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchbertscore.encoder import kernels
from torchbertscore.encoder.precision.linear import Linear, Moments, gelu_

HALF_DTYPES = {"float16-plain": torch.float16, "bfloat16": torch.bfloat16}

_OUTLIER = 8  # a channel's mean, in typical deviations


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
