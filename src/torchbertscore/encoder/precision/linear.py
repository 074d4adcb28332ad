"""Linear layers in float32, and what the layers of all dtypes have in common."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder import kernels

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


def round_rows(count: int) -> int:
    """The number of rows that a CPU kernel gets in place of `count`.

    oneDNN compiles and keeps a kernel for every shape. Those small, lasting allocations fragment
    the heap, so memory would grow with the data unless the shapes are few.
    """
    step = max(16, 2 ** count.bit_length() // 64)
    return count + -count % step


def gelu_(x: Tensor) -> Tensor:
    """GELU in place, which saves a second copy of the layer's largest tensor."""
    rows = x.view(-1, x.shape[-1])
    if not x.is_cpu or round_rows(len(rows)) == len(rows):
        torch.ops.aten.gelu_(x)
        return x
    # oneDNN gets a round number of rows (`round_rows` says why). torch itself takes the
    # remaining rows, because they are passed as a transposed view.
    whole = len(rows) - len(rows) % 256
    torch.ops.aten.gelu_(rows[:whole])
    torch.ops.aten.gelu_(rows[whole:].T)
    return x


class InPlaceGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return gelu_(x)


def is_gelu(activation: object) -> bool:
    """Whether this is transformers' exact GELU, and not one of its approximations."""
    return type(activation).__name__ == "GELUActivation"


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
