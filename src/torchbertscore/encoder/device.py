"""All that depends on the kind of device: which one, how an encoder runs there, and its memory.

Choosing a device starts no GPU, so constructors may do it. `plan_for` asks the card for its kind.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder.families import Family
from torchbertscore.encoder.kernels import cpu_has
from torchbertscore.encoder.precision.dtypes import HALF_DTYPES
from torchbertscore.encoder.precision.trial import multiplies_rightly
from torchbertscore.notices import Once

CPU = torch.device("cpu")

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
    "float32": ("avx2",),  # for oneDNN's kernel, which takes the place of `F.linear`
    "float16-plain": ("amx_fp16", "avx512_fp16"),
    "bfloat16": ("amx_bf16", "avx512_bf16"),
    "int8": ("amx_int8", "avx512_vnni"),
}


def best_device() -> torch.device:
    if gpu_count():
        return torch.device("cuda")
    return torch.device("mps") if torch.backends.mps.is_available() else CPU


def gpu_count() -> int:
    # `torch.cuda.is_available` would start the driver, which a forked process then cannot use.
    return torch.cuda.device_count()


def choose_device(setting: str | None, owner: torch.device | None) -> tuple[torch.device, str]:
    """Where an encoder runs, and why. `owner` is the device of its metric or trainer."""
    if setting is not None:
        device, reason = torch.device(setting), "the setting names it"
    elif owner is not None:
        device = owner if owner.type in ("cuda", "mps") else CPU
        reason = "the metric or its trainer is there"
    else:
        device = best_device()
        reason = "torch sees no GPU" if device == CPU else "it is this process's GPU"
    if device.type == "cuda" and device.index is None:
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        # Every new thread and process begins on GPU 0, so there the launcher's variable decides.
        local_rank = max(0, int(os.getenv("LOCAL_RANK", 0)))
        device = torch.device("cuda", current or local_rank % max(1, gpu_count()))
    return CPU if device.type == "cpu" else device, reason


def default_device() -> torch.device:
    return choose_device(None, None)[0]


def check_device(setting: str, dtype: str) -> None:
    """Refuse a device that this machine lacks, or that cannot run the dtype."""
    device = torch.device(setting)
    count = getattr(getattr(torch, device.type, None), "device_count", int)()
    if (device.index or 0) >= count:
        raise ValueError(f"device is '{device}', but torch sees {count} {device.type} devices")
    _check_dtype(dtype, device)


def _check_dtype(dtype: str, device: torch.device) -> None:
    if dtype == "int8" and device.type != "cpu":
        raise ValueError(
            f"encoder_dtype='int8' runs on CPUs only, and the device is {device}; use 'fastest'"
        )


def warn_of_idle_gpu(setting: object, owner: torch.device, once: Once) -> None:
    """For a metric outside a trainer, which may have stayed on the CPU only by oversight."""
    if setting is None and choose_device(None, owner)[0] == CPU and torch.cuda.is_initialized():
        once.warn(
            "idle GPU",
            "the encoder runs on the CPU, although this process uses CUDA, because the metric was "
            "not moved there. Call metric.to(device), or pass device='cpu' if you mean it",
        )


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    return f"{torch.get_num_threads()} threads" if device == CPU else device.type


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

    @property
    def is_accelerated(self) -> bool:
        return self.device != CPU

    @property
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
        forward = "transformers' own" if self.forward == "transformers" else f"the {self.forward}"
        attention = f" with {self.attention} attention" * (self.forward != "transformers")
        return (
            f"{forward} forward in {self.dtype}{attention * self.is_accelerated} on {self.device}"
        )


def plan_for(
    device: tuple[torch.device, str], wanted: str, family: Family, config: Any, own_code: bool
) -> Plan:
    """The fastest plan that the hardware is known to have. `device` comes with its reason."""
    _check_dtype(wanted, device[0])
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
    return fault_in(lambda: None if multiplies_rightly(dtype, device) else "gave a wrong product")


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


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor that `send` can copy to this device without waiting."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return send(pinned(torch.from_numpy(np.ascontiguousarray(array)), device), device)


def to_host(tensor: Tensor) -> Tensor:
    """A host copy. From CUDA it is pinned, and complete only in the order of the stream."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def host_bytes(size: int, device: torch.device) -> int:
    """The memory that `to_host` takes for `size` bytes. torch pins in powers of two."""
    return 1 << (size - 1).bit_length() if device.type == "cuda" and size else size


def release_memory(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def memory_in_use(device: torch.device) -> int | None:
    """The bytes that tensors hold on an accelerator."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else None


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int | None]]:
    """Gives a reader of the most bytes in use within the block. It resets the process's record.

    On a CPU these are the bytes of the whole process, which only Linux can tell.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
    elif device.type == "mps":  # it keeps no record, but holds on to what it has once taken
        yield torch.mps.driver_allocated_memory
    else:
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            yield lambda: None
        else:
            status = Path("/proc/self/status")
            yield lambda: 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
