"""How an encoder runs on a device: the dtype, the attention and the forward, each with a reason."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchbertscore.encoder import kernels
from torchbertscore.encoder.device import CPU, check_dtype, is_out_of_memory
from torchbertscore.encoder.families import Family
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.kernels import cpu_has
from torchbertscore.encoder.lower_dtypes import HALF_DTYPES, PairedLinear

# One kernel call for a whole pack; a few calls on padded copies; or one call for each length.
Attention = Literal["variable-length", "padded", "by length"]
# A layer of our own on packs; transformers' layers on packs; or transformers' own forward.
Forward = Literal["fused", "packed", "transformers"]

# Narrower layers spend more on converting their inputs than a lower dtype's kernel saves.
_NARROWEST = 768

# Paired float16 does three products in place of one. That pays on NVIDIA's data-centre cards
# (A100, H100, B200), whose float16 rate is about 15 times their float32 rate or more. On GeForce
# cards it is twice. A table gives the same choice in every run, which a timing would not.
_PAIRED_GAINS_ON = ((8, 0), (9, 0), (10, 0), (10, 3))

_CPU_FLAGS = {
    "float32": ("avx2",),  # for oneDNN's kernel, which replaces `F.linear` where it is faster
    "float16-plain": ("amx_fp16", "avx512_fp16"),
    "bfloat16": ("amx_bf16", "avx512_bf16"),
    "int8": ("avx2",),
}


@dataclass(frozen=True)
class Plan:
    """How an encoder runs. Printed, it gives each choice with its reason."""

    device: torch.device = CPU
    dtype: str = "float32"
    attention: Attention = "by length"
    forward: Forward = "transformers"
    native: bool = False  # whether the dtype runs on a kernel of its own
    reasons: Mapping[str, str] = field(default_factory=dict, compare=False)  # by choice
    faults: tuple[str, ...] = ()  # for which it has stepped down

    @cached_property
    def is_accelerated(self) -> bool:
        return self.device != CPU

    @cached_property
    def batch_tokens(self) -> int:
        return 16384 if self.is_accelerated else 2048

    def choices(self) -> dict[str, dict[str, str]]:
        return {
            name: {"value": str(getattr(self, name)), "reason": self.reasons.get(name, "")}
            for name in ("device", "dtype", "attention", "forward")
        }

    def __str__(self) -> str:
        rows = self.choices().items()
        return "\n".join(f"{name:10} {row['value']:16} {row['reason']}" for name, row in rows)

    def changed(self, reason: str, **choices: Any) -> "Plan":
        return replace(self, **choices, reasons={**self.reasons, **dict.fromkeys(choices, reason)})

    def stepped_down(self, fault: str) -> "Plan":
        """The next slower and safer plan after one that failed on an accelerator."""
        plan = replace(self, faults=(*self.faults, f"{self.summary} {fault}"))
        if self.attention == "variable-length":
            return plan.changed("variable-length attention failed", attention="padded")
        if self.dtype != "float32":
            return plan.in_float32(f"{self.dtype} failed")
        if self.forward != "transformers":
            return plan.changed(f"the {self.forward} forward failed", forward="transformers")
        return plan.on_cpu(f"{self.device} failed")

    def in_float32(self, reason: str) -> "Plan":
        native = has_kernel("float32", self.device) and not kernel_fault("float32", self.device)
        return self.changed(reason, dtype="float32", native=native)

    def on_cpu(self, reason: str) -> "Plan":
        return self.changed(reason, device=CPU, attention="by length").in_float32(reason)

    @property
    def summary(self) -> str:
        if self.forward == "transformers":
            return f"transformers' own forward in {self.dtype} on {self.device}"
        attention = f" with {self.attention} attention" if self.is_accelerated else ""
        return f"the {self.forward} forward in {self.dtype}{attention} on {self.device}"


def plan_for(
    device: tuple[torch.device, str], wanted: str, family: Family, config: Any, own_code: bool
) -> Plan:
    """The fastest plan that the hardware is known to have. `device` comes with its reason."""
    check_dtype(wanted, device[0])
    forward, reason = _forward(family, own_code)
    plan = Plan().changed(device[1], device=device[0]).changed(reason, forward=forward)
    try:
        plan = _with_dtype(plan, wanted, family, getattr(config, "hidden_size", 0))
        attention, reason = _attention(plan, family, config)
    except RuntimeError as error:  # such as a driver that is too old for this torch
        faults = (f"{plan.device} could not be started: {error}",)
        return replace(plan.on_cpu(f"{plan.device} failed"), faults=faults)
    return plan.changed(reason, attention=attention)


def _forward(family: Family, own_code: bool) -> tuple[Forward, str]:
    if family.bert_layer and not own_code:
        return "fused", "this family has a layer of our own"
    if family.packing in (None, "deberta"):
        return "transformers", "packing is not known to be right for this family"
    return "packed", "transformers' layers of this family can run without padding"


def _with_dtype(plan: Plan, wanted: str, family: Family, width: int) -> Plan:
    device = plan.device
    choices, reason = {wanted: "the setting names it"}, ""
    if wanted in ("auto", "fastest"):
        choices, reason = _faster_dtypes(wanted, device, width)
        if choices and not choices.keys() & family.measured:
            reason = "no faster dtype has been measured for this family"
        choices = {k: v for k, v in choices.items() if k in family.measured}
        choices["float32"] = reason
    for dtype, reason in choices.items():
        native = has_kernel(dtype, device)
        # An accelerator's kernels are tried later, together with the encoder.
        if native and device == CPU and (fault := kernel_fault(dtype, device)):
            faults = (*plan.faults, f"the CPU's {dtype} kernel {fault}")
            plan, native = replace(plan, faults=faults), False
        if native or dtype in (wanted, "float32"):
            return plan.changed(reason, dtype=dtype, native=native)
    raise AssertionError("the last choice is always taken")


def _faster_dtypes(wanted: str, device: torch.device, width: int) -> tuple[dict[str, str], str]:
    """The dtypes to prefer to float32, each with its reason, and the reason if none is taken."""
    choices, reason = {}, "the device has no kernel for a faster dtype"
    narrow = f"a model under {_NARROWEST} wide gains nothing from a lower dtype"
    if device.type == "cuda":
        if wanted == "fastest":
            choices["float16-plain"] = "it is the fastest on CUDA"
        if torch.version.hip or torch.cuda.get_device_capability(device) not in _PAIRED_GAINS_ON:
            reason = "paired float16 is not known to be faster on this card"
        elif width < _NARROWEST:
            reason = narrow
        else:
            choices["float16"] = "on this card, paired float16 is faster and nearly as exact"
    elif wanted == "auto":
        reason = "the faster dtypes of this device are less exact; 'fastest' allows them"
    elif device == CPU and width < _NARROWEST:
        reason = narrow
    elif device == CPU:
        # AMX multiplies bfloat16 so fast that preparing integers no longer pays.
        order = ("bfloat16", "int8") if cpu_has("amx_bf16") else ("int8", "bfloat16")
        choices = dict.fromkeys(order, "it is the fastest that this CPU has a kernel for")
    return choices, reason


def has_kernel(dtype: str, device: torch.device) -> bool:
    """Whether the hardware and this torch have a kernel for the dtype, right or wrong."""
    if device == CPU:
        return torch.backends.mkldnn.is_available() and any(map(cpu_has, _CPU_FLAGS.get(dtype, ())))
    if dtype in ("float32", "int8"):
        return False
    if device.type != "cuda":  # only CUDA gives the product of two float16 in float32
        return dtype != "float16"
    if dtype == "float16" and not hasattr(torch.ops.aten.mm, "dtype"):  # before torch 2.8
        return False
    return torch.cuda.get_device_capability(device)[0] >= (8 if dtype == "bfloat16" else 7)


def kernel_fault(dtype: str, device: torch.device) -> str | None:
    """What is wrong with the dtype's kernel, if anything."""
    return fault_in(lambda: None if kernel_is_correct(dtype, device) else "gave a wrong product")


@cache
def kernel_is_correct(dtype: str, device: torch.device) -> bool:
    """Try one small product. A kernel's own errors are passed on, and are not remembered."""
    with isolated(device):
        if dtype == "int8":
            return kernels.int8_is_exact(small_pairs=True)
        waves = torch.arange(2 * 32 * 256, dtype=torch.float64).square().sin().view(2, 32, -1)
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


def fault_in(trial: Callable[[], str | None]) -> str | None:
    """The fault that a trial reports or raises. A full device says nothing about its kernels."""
    try:
        return trial()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"raised {error!r:.200}"


def _attention(plan: Plan, family: Family, config: Any) -> tuple[Attention, str]:
    if plan.forward == "transformers":
        return "padded", "transformers' own forward pads"
    if plan.device == CPU:
        return "by length", "on a CPU, one call for each length is the fastest"
    if plan.device.type != "cuda":
        return "padded", "only CUDA has a variable-length kernel"
    if family.packing in ("t5", "deberta"):
        return "padded", "the variable-length kernels take no position bias"
    head_width = config.hidden_size // config.num_attention_heads
    if head_width % 8 or head_width > 256:
        return "padded", f"the variable-length kernels take no heads of width {head_width}"
    if plan.dtype in HALF_DTYPES:
        if torch.cuda.get_device_capability(plan.device)[0] < 8:
            return "padded", "flash attention needs an Ampere card or later"
        if not _has_public_varlen():
            return "padded", "this torch has no variable-length attention in half precision"
    return "variable-length", "one kernel call serves a whole pack"


def _has_public_varlen() -> bool:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return False
    return {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys()
