"""The state of the simulated cards: where each tensor is, their memory, and what was counted.

A tensor's place is a GPU's index, or None for the host. It is kept on the tensor's storage, so
views and `x.data = y` follow by themselves.
"""

import os
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch

CAPABILITY = tuple(map(int, os.getenv("SIM_CC", "9.0").split(".")))
GPUS = int(os.getenv("SIM_GPUS", "1"))
TOTAL_BYTES = 80 * 2**30


@dataclass
class Memory:
    """In bytes, for all cards together."""

    allocated: int = 0
    peak: int = 0
    reserved: int = 0
    limit: int = TOTAL_BYTES
    failures: int = 0


class ThisThread(threading.local):
    current = 0  # as `torch.cuda.set_device` sets it
    ambient = None  # where the tensors go that an operation makes from nothing
    forbids_waits = False


memory, thread = Memory(), ThisThread()
events = Counter()  # "upload", "upload_bytes", "download", "wait", "empty_cache" and "start"
kernels = Counter()  # by the operator's name
contexts = set()  # the GPUs that have ever held a tensor or pinned one
_downloads = []  # storages whose copy to the host is still under way


@contextmanager
def counted():
    """Gives the events and the kernels of the block, once it has ended."""
    before, found = events + kernels, Counter()
    yield found
    found.update(events + kernels - before)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        has_one = torch._C._has_storage(tensor) and not tensor.is_meta
        return tensor.untyped_storage() if has_one else None


def place_of(tensor):
    return getattr(storage_of(tensor), "gpu", None)


def place_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    index = thread.current if device.index is None else device.index
    require(index < GPUS, "CUDA error: invalid device ordinal")
    return index


@contextmanager
def ambient(place):
    before, thread.ambient = thread.ambient, place
    try:
        yield
    finally:
        thread.ambient = before


def allocate(tensor, place):
    """Put a new tensor on a GPU."""
    storage = storage_of(tensor)
    if storage is None or hasattr(storage, "gpu"):
        return
    size = storage.nbytes()
    if memory.allocated + size > memory.limit:
        memory.failures += 1
        raise torch.OutOfMemoryError("CUDA out of memory (simulated)")
    storage.gpu = place
    contexts.add(place)
    memory.allocated += size
    memory.peak = max(memory.peak, memory.allocated)
    memory.reserved = max(memory.reserved, memory.allocated)
    weakref.finalize(storage, _free, size)


def _free(size):
    memory.allocated -= size


def pin(tensor):
    contexts.add(thread.current)
    storage_of(tensor).is_page_locked = True
    return tensor


def is_pinned(tensor):
    return getattr(storage_of(tensor), "is_page_locked", False)


def wait(cause):
    """The host waits for the stream, which ends every copy."""
    require(not thread.forbids_waits, f"called a synchronizing CUDA operation: {cause}")
    events["wait"] += 1
    while _downloads:
        if (storage := _downloads.pop()()) is not None:
            storage.is_arriving = False


def require_arrived(tensor):
    arriving = getattr(storage_of(tensor), "is_arriving", False)
    require(not arriving, "a host tensor was read before its copy from the GPU had ended")


def count_copy(tensor, source, target, non_blocking):
    if source is not None and target is not None:
        return
    kind = "upload" if source is None else "download"
    events[kind] += 1
    events[f"{kind}_bytes"] += tensor.nbytes
    if not (non_blocking and (kind == "download" or is_pinned(tensor))):
        wait(kind)


def plain_copy(tensor, dtype=None):
    with torch._C._DisableTorchDispatch():
        return tensor.to(dtype or tensor.dtype, copy=True)


def move(tensor, target, dtype=None, non_blocking=False):
    count_copy(tensor, place_of(tensor), target, non_blocking)
    moved = plain_copy(tensor, dtype)
    if target is not None:
        allocate(moved, target)
    elif non_blocking:
        storage = storage_of(pin(moved))
        storage.is_arriving = True
        _downloads.append(weakref.ref(storage))
    return moved
