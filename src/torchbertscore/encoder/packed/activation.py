"""GELU without a second copy of the layer's largest tensor."""

import torch
from torch import Tensor, nn


class InPlaceGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            torch.ops.aten.gelu_(x)
            return x
        # On a CPU, oneDNN caches a kernel for every shape. Those small, lasting blocks split the
        # heap, so that memory would grow with the data. It gets a few round shapes only, and
        # the other rows as a transposed view, which torch handles itself.
        rows = x.view(-1, x.shape[-1])
        whole = len(rows) - len(rows) % 256
        torch.ops.aten.gelu_(rows[:whole])
        torch.ops.aten.gelu_(rows[whole:].T)
        return x


def use_in_place_gelu(model: nn.Module) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module).__name__ == "GELUActivation":
            model.set_submodule(name, InPlaceGelu())
