"""Linear layers in float32, and what the layers of all dtypes have in common."""

import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder import kernels
from torchbertscore.encoder.batching import round_rows
from torchbertscore.encoder.precision.activation import gelu_

_CALLS_BEFORE_PACKING = 8  # packing takes about as long as it saves in that many calls


class Linear(nn.Module):
    """A linear layer that can apply GELU too. Each dtype's subclass overrides `multiply`."""

    weight: Tensor  # [out, in]. A subclass may leave it empty: T5 only reads its dtype
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor, gelu: bool = False) -> Tensor:
        rows = x.flatten(0, -2)
        count = len(rows)
        if rows.is_cpu and (missing := round_rows(count) - count):
            rows = F.pad(rows, (0, 0, 0, missing))
        return self.multiply(rows, gelu)[:count].view(*x.shape[:-1], -1)

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        """From `[rows, in]` to a new tensor `[rows, out]`."""
        result = F.linear(rows, self.weight, self.bias)
        return gelu_(result) if gelu else result


class PrepackedLinear(Linear):
    """On a CPU, oneDNN's kernel with the bias and GELU inside it.

    The weight is put into the kernel's own layout only once there is enough work to repay that.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.new_empty(0), bias)
        self._matrix, self._calls = weight.contiguous(), 0

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        self._calls += 1
        if self._calls == _CALLS_BEFORE_PACKING:
            self._matrix = kernels.prepack(self._matrix)
        return kernels.linear(rows, self._matrix, self.bias, gelu)
