"""GELU without a second copy of the layer's largest tensor."""

import torch
from torch import Tensor, nn

from torchbertscore.encoder.batching import round_rows


def gelu_(x: Tensor) -> Tensor:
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


def use_in_place_gelu(model: nn.Module) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if is_gelu(module):
            model.set_submodule(name, InPlaceGelu())
