"""Linear layers in float32, and what the layers of all dtypes have in common."""

import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder import kernels
from torchbertscore.encoder.batching import round_rows
from torchbertscore.encoder.precision.activation import gelu_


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
    """On a CPU, oneDNN's kernel with the bias and GELU inside it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.new_empty(0), bias)
        self._packed = kernels.prepack(weight)

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        return kernels.linear(rows, self._packed, self.bias, gelu)
