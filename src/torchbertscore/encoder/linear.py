"""Linear layers in float32, and what the layers of all dtypes have in common."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder import kernels

_CALLS_BEFORE_PACKING = 8  # packing takes about as long as it saves in that many calls
_FEW_ROWS = 64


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
    """On a CPU with AVX-512, oneDNN's kernel with the bias and GELU inside it.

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


class FewRowsLinear(Linear):
    """On a CPU without AVX-512, where `F.linear` is the faster kernel for all but a few rows.

    `F.linear` copies the weight into its own layout in every call, which a few rows do not repay.
    So oneDNN multiplies those with the roles swapped: it copies the rows and only reads the weight.
    """

    def multiply(self, rows: Tensor, gelu: bool) -> Tensor:
        if len(rows) > _FEW_ROWS:
            return super().multiply(rows, gelu)
        result = kernels.linear(self.weight, rows.contiguous(), None).T.contiguous()
        if self.bias is not None:
            result += self.bias
        return gelu_(result) if gelu else result


def round_rows(count: int) -> int:
    """The number of rows that a CPU kernel gets in place of `count`.

    oneDNN compiles and keeps a kernel for every shape. Those small, lasting allocations fragment
    the heap, so memory would grow with the data unless the shapes are few.
    """
    step = 4 if count < 128 else max(16, 2 ** count.bit_length() // 64)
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


def linear_layers(model: nn.Module) -> list[str]:
    """The names of the linear layers within the model's transformer layers."""
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear | Linear) or is_conv1d(module))
        and not any(part in name for part in ("embed", "pooler"))
    ]


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`."""
    return type(module).__name__ == "Conv1D"
