"""Trying a dtype's kernel on one small product, whose exact result is known."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchbertscore.encoder import kernels
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.precision.dtypes import HALF_DTYPES
from torchbertscore.encoder.precision.paired import PairedLinear


@cache
def multiplies_rightly(dtype: str, device: torch.device) -> bool:
    """A kernel's own errors are passed on, and are not remembered."""
    with isolated(device):
        return _multiplies_rightly(dtype, device)


def _multiplies_rightly(dtype: str, device: torch.device) -> bool:
    waves = torch.arange(2 * 32 * 256, dtype=torch.float64).square().sin().view(2, 32, -1)
    if dtype == "int8":
        # Values at the ends of the range, where kernels that add in 16 bits saturate.
        x, weight = waves.mul(200).clamp(-127, 127).round().float()
        packed = kernels.prepack_int8(weight.to(torch.int8))
        product = kernels.linear_int8(x.add(128).byte(), packed, x.new_ones(len(weight)))
        return torch.equal(product, x @ weight.T)
    # At this size all low parts of paired float16 are denormal, which some cards take for 0.
    x, weight = waves.div(16).to(HALF_DTYPES.get(dtype, torch.float32))
    exact = x.double() @ weight.double().T
    if dtype == "float16":
        product = PairedLinear(weight, None, native=True).to(device)(x.to(device))
        return _is_close(product, exact, 2e-6)
    if device.type != "cpu" or dtype == "float16-plain":
        return _is_close(F.linear(x.to(device), weight.to(device)), exact, 1e-3)
    bias = weight[:, 0].contiguous()
    layouts = (weight, kernels.prepack(weight))
    product = torch.stack([kernels.linear(x, layout, bias, gelu=True) for layout in layouts])
    return _is_close(product, F.gelu(exact + bias), 1e-7 if dtype == "float32" else 1e-3)


def _is_close(found: Tensor, exact: Tensor, tolerance: float) -> bool:
    return bool((found.cpu().double() - exact).abs().max() < tolerance)
