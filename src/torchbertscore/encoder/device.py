"""Choosing a device, and moving and freeing memory on it.

Choosing a device starts no GPU, so constructors may do it.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.distributed import own_gpu
from torchbertscore.notices import Once

CPU = torch.device("cpu")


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
        device = own_gpu()
    return CPU if device.type == "cpu" else device, reason


def check_device(setting: str, dtype: str) -> None:
    """Refuse a device that this machine lacks, or that cannot run the dtype."""
    device = torch.device(setting)
    count = getattr(getattr(torch, device.type, None), "device_count", int)()
    if (device.index or 0) >= count:
        raise ValueError(f"device is '{device}', but torch sees {count} {device.type} devices")
    check_dtype(dtype, device)


def check_dtype(dtype: str, device: torch.device) -> None:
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


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor that `send` can copy to this device without waiting."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return send(pinned(torch.from_numpy(np.ascontiguousarray(array)), device), device)


def release_memory(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )
