"""Choosing a dtype, and checking that the hardware's kernel for it gives the right answer."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchbertscore.encoder import kernels
from torchbertscore.encoder.families import Family
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.kernels import cpu_has
from torchbertscore.encoder.precision.paired import PairedLinear

# The largest error of a raw F1 against float32. Only float16 keeps to it on very short texts too.
BOUNDS = {"float16": 1e-4, "float16-plain": 2e-3, "bfloat16": 2e-3, "int8": 4e-3}

HALF_DTYPES = {"float16-plain": torch.float16, "bfloat16": torch.bfloat16}

# Narrower layers spend more on converting their inputs than the kernel saves.
_NARROWEST = 768

# Paired float16 does three products in place of one. That pays on NVIDIA's data-centre cards
# (A100, H100, B200), whose float16 rate is about 15 times their float32 rate or more. On GeForce
# cards it is twice. A table gives the same choice in every run, which a timing would not.
_PAIRED_GAINS_ON = ((8, 0), (9, 0), (10, 0), (10, 3))

_CPU_FLAGS = {
    "float32": ("avx2",),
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
        is_nvidia = torch.version.hip is None
        gains = is_nvidia and torch.cuda.get_device_capability(device) in _PAIRED_GAINS_ON
        choices += ("float16",) if gains and width >= _NARROWEST else ()
    elif device.type == "cpu" and wanted == "fastest" and width >= _NARROWEST:
        # AMX multiplies bfloat16 so fast that preparing integers no longer pays.
        choices = ("bfloat16", "int8") if cpu_has("amx_bf16") else ("int8", "bfloat16")
    return next((d for d in choices if d in family.measured and has_kernel(d, device)), "float32")


def has_kernel(dtype: str, device: torch.device) -> bool:
    """Whether the hardware has a kernel for this dtype, and it gets the right answer.

    For float32 this means oneDNN's kernel, which takes the place of `F.linear` on a CPU.
    """
    if device.type == "cpu":
        flags = _CPU_FLAGS.get(dtype, ())
        has_hardware = torch.backends.mkldnn.is_available() and any(map(cpu_has, flags))
    elif dtype == "float32":
        return False
    elif device.type == "cuda":
        oldest = 8 if dtype == "bfloat16" else 7
        has_hardware = torch.cuda.get_device_capability(device)[0] >= oldest
    else:  # only CUDA gives the product of two float16 in float32
        return dtype != "float16"
    return has_hardware and kernel_is_right(dtype, device)


@cache
def kernel_is_right(dtype: str, device: torch.device) -> bool:
    with isolated(device):
        try:
            return _multiplies_rightly(dtype, device)
        except (AttributeError, TypeError, RuntimeError) as error:
            # A full device says nothing about the kernel, and must not change the choice.
            if any(sign in str(error).lower() for sign in ("out of memory", "alloc")):
                raise
            return False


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
    product = kernels.linear(x, kernels.prepack(weight), bias, gelu=True)
    return _is_close(product, F.gelu(exact + bias), 1e-7 if dtype == "float32" else 1e-3)


def _is_close(found: Tensor, exact: Tensor, tolerance: float) -> bool:
    return bool((found.cpu().double() - exact).abs().max() < tolerance)
