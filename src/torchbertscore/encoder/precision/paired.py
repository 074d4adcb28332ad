"""Linear layers on float16 kernels, with nearly the accuracy of float32."""

import torch
from torch import Tensor

from torchbertscore.encoder.precision.activation import gelu_
from torchbertscore.encoder.precision.linear import Linear


class PairedLinear(Linear):
    """Each number is a pair of float16: its rounding, and what that rounding lost.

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
