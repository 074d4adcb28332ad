"""Choosing a dtype, and swapping an encoder's linear layers for that dtype's."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchbertscore.encoder.families import Family
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.precision.half import HalfLinear
from torchbertscore.encoder.precision.int8 import Int8Linear, integer_product
from torchbertscore.encoder.precision.moments import Moments
from torchbertscore.encoder.precision.paired import PairedLinear

# The largest error of a raw F1 against float32. Only float16 keeps to it on fragments too.
BOUNDS = {"float16": 1e-4, "float16-plain": 2e-3, "bfloat16": 2e-3, "int8": 4e-3}

# Narrower layers spend more on converting their inputs than the kernel saves.
_NARROWEST = 768

_PLAIN = {"float16-plain": torch.float16, "bfloat16": torch.bfloat16}

_CPU_FLAGS = {
    "float16-plain": ("amx_fp16", "avx512_fp16"),
    "bfloat16": ("amx_bf16", "avx512_bf16"),
    "int8": ("amx_int8", "avx512_vnni"),
}


def choose_dtype(wanted: str, device: torch.device, family: Family, width: int) -> str:
    """The dtype that a setting stands for on this device."""
    if wanted == "int8" and device.type != "cpu":
        raise ValueError(
            f"encoder_dtype='int8' runs on CPUs only, and the device is {device}; use 'fastest'"
        )
    if wanted not in ("auto", "fastest"):
        return wanted
    choices: tuple[str, ...] = ()
    if device.type == "cuda":
        choices = ("float16-plain",) if wanted == "fastest" else ()
        choices += ("float16",) if width >= _NARROWEST else ()
    elif device.type == "cpu" and wanted == "fastest" and width >= _NARROWEST:
        # AMX multiplies bfloat16 so fast that preparing integers no longer pays.
        choices = ("bfloat16", "int8") if cpu_has("amx_bf16") else ("int8", "bfloat16")
    return next((d for d in choices if d in family.measured and has_kernel(d, device)), "float32")


def cpu_has(flag: str) -> bool:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get(flag))


def has_kernel(dtype: str, device: torch.device) -> bool:
    """Whether the hardware multiplies this dtype, and gets the right answer."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= (8 if dtype == "bfloat16" else 7)
    if dtype == "float16":  # only CUDA gives the product of two float16 in float32
        return False
    if device.type != "cpu":
        return True
    has_hardware = torch.backends.mkldnn.is_available() and any(map(cpu_has, _CPU_FLAGS[dtype]))
    return has_hardware and kernel_is_right(dtype)


@cache
def kernel_is_right(dtype: str) -> bool:
    with isolated(torch.device("cpu")):
        # Values at the ends of the range, where kernels that add in 16 bits saturate.
        x, weight = (
            torch.arange(2 * 32 * 256).sin().mul(200).clamp(-127, 127).round().view(2, 32, -1)
        )
        try:
            if dtype == "int8":
                product = integer_product(x.to(torch.int8), weight.to(torch.int8), native=True)
                return torch.equal(product.float(), x @ weight.T)
            product = F.linear(*(t.div(128).to(_PLAIN[dtype]) for t in (x, weight))).float()
            return torch.allclose(product, x @ weight.T / 128**2, rtol=0.01, atol=0.05)
        except RuntimeError:
            return False


def lower_precision(
    model: nn.Module, dtype: str, native: bool, packed: bool, calibrate: Callable[[], object]
) -> None:
    """Swap the layers' linear maps. Embeddings, norms and the residual stream stay float32.

    `calibrate` runs the model on a fixed text, so that no constant depends on the user's.
    """
    linears: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and not any(part in name for part in ("embed", "pooler"))
    }
    moments = {name: Moments() for name in linears}
    if dtype != "float16":
        hooks = [linears[name].register_forward_pre_hook(moments[name]) for name in linears]
        calibrate()
        for hook in hooks:
            hook.remove()
    for name, old in linears.items():
        weight = old.weight.data if isinstance(old, nn.Linear) else old.weight.data.T
        bias = None if old.bias is None else old.bias.data
        parts = (weight, bias, moments[name])
        if dtype == "float16":
            model.set_submodule(name, PairedLinear(weight, bias, native))
        elif dtype in _PLAIN:
            model.set_submodule(name, HalfLinear(*parts, _PLAIN[dtype], native, packed))
        elif moments[name].count:
            model.set_submodule(name, Int8Linear(*parts, native))
