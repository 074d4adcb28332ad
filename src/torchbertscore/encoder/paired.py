"""Linear layers on float16 kernels, with nearly the accuracy of float32."""

import torch
from torch import Tensor, nn

_BIAS_COLUMNS = 64  # two are used, and the rest keep the rows aligned


class PairedLinear(nn.Module):
    """Each number is a pair of float16: its rounding, and what that rounding lost.

    Rounding alone moves the F1 of some short texts by far more than 1e-4. The parts lie side by
    side, so one product adds up `low * high + high * low + high * high + bias` in float32. The
    small terms come first, since a GPU truncates its running sum. The second is left out for
    weights that were trained in float16. Without the kernel, float32 multiplies the same parts.
    """

    weight_parts: Tensor  # [out, terms * in + bias columns]

    def __init__(self, weight: Tensor, bias: Tensor | None, native: bool) -> None:
        super().__init__()
        self._native = native
        high, low = _split(weight)
        terms = [high, low, high] if low.any() else [high, high]
        columns = high.new_zeros(len(weight), _BIAS_COLUMNS)
        if bias is not None:
            columns[:, :2] = torch.stack(_split(bias), 1)
        self.register_buffer("weight_parts", torch.cat([*terms, columns], 1))
        self.weight = weight.new_empty(0)  # T5 casts a layer's input to the dtype of this

    def forward(self, x: Tensor) -> Tensor:
        rows, weight = x.flatten(0, -2), self.weight_parts
        parts = weight.new_empty(len(rows), weight.shape[1])
        parts[:, -_BIAS_COLUMNS:].fill_(1)
        terms = parts[:, :-_BIAS_COLUMNS].unflatten(1, (-1, rows.shape[1]))
        terms[:, 1:] = rows[:, None]
        torch.sub(rows, terms[:, 1], out=terms[:, 0])
        if self._native:
            result = torch.mm(parts, weight.T, out_dtype=torch.float32)
        else:
            result = parts.float() @ weight.float().T
        return result.view(*x.shape[:-1], -1)


def _split(values: Tensor) -> tuple[Tensor, Tensor]:
    high = values.half()
    return high, (values - high).half()
