"""Linear layers in float16 and bfloat16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder.precision.moments import Moments

_OUTLIER = 8  # a channel's mean, in typical deviations
_ROUND_ROWS = 128


class HalfLinear(nn.Module):
    """Without the dtype's kernel, it rounds just the same and multiplies in float32.

    Where some input channels sit far from 0, their rounding would swamp the rest. So the input
    is centred as it is cast, and the bias makes up for that.
    """

    weight: Tensor
    bias: Tensor | None
    centre: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        moments: Moments,
        dtype: torch.dtype,
        native: bool,
        stays_half: bool,  # until it is added to the float32 residual stream
    ) -> None:
        super().__init__()
        self._native, self._stays_half = native, stays_half
        centre = None
        if moments.count and moments.mean.abs().max() > _OUTLIER * moments.deviation.mean():
            centre = moments.mean
            bias = weight @ centre + (0 if bias is None else bias)
        self.register_buffer("weight", weight.to(dtype).contiguous())
        self.register_buffer("bias", None if bias is None else bias.to(dtype))
        self.register_buffer("centre", centre)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype
        if self.centre is not None:
            x = torch.sub(x, self.centre, out=torch.empty_like(x, dtype=dtype))
        x = x.to(dtype)
        if self._native:
            linear = _linear_of_round_shape if x.is_cpu else F.linear
            result = linear(x, self.weight, self.bias)
        else:
            bias = None if self.bias is None else self.bias.float()
            result = F.linear(x.float(), self.weight.float(), bias).to(dtype)
        return result if self._stays_half else result.float()


def _linear_of_round_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN caches a kernel for every shape, so memory would grow with each new pack size."""
    rows = x.flatten(0, -2)
    padded = F.pad(rows, (0, 0, 0, -len(rows) % _ROUND_ROWS))
    return F.linear(padded, weight, bias)[: len(rows)].view(*x.shape[:-1], -1)
