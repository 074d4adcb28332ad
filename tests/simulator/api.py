"""Stand-ins for the functions of `torch.cuda`."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.simulator import card
from tests.simulator.card import memory


class Stream(nullcontext):
    def __init__(self, *_, **__):
        super().__init__()

    def wait_stream(self, other):
        """There is one order of work, so nothing is left to wait for."""

    def synchronize(self):
        card.wait("synchronize")


class Device:
    """`with torch.cuda.device(...)`."""

    def __init__(self, device):
        self._place = None if device in (None, -1) else card.place_named(device)

    def __enter__(self):
        self._before = card.thread.current
        if self._place is not None:
            set_device(self._place)

    def __exit__(self, *_):
        card.thread.current = self._before


def started(result=None):
    """For the functions that start CUDA, after which a forked process cannot use it."""
    card.events["start"] += 1
    return result


def set_device(device):
    card.thread.current = started(card.place_named(device))


def empty_cache():
    card.events["empty_cache"] += 1
    memory.reserved = memory.allocated


def properties(*_):
    major, minor = card.CAPABILITY
    sizes = {"total_memory": card.TOTAL_BYTES, "multi_processor_count": 132}
    return started(SimpleNamespace(name="simulated", major=major, minor=minor, **sizes))


def set_memory_fraction(fraction, *_):
    memory.limit = int(fraction * card.TOTAL_BYTES)


def set_sync_debug_mode(mode):
    card.thread.forbids_waits = mode == "error"


def nothing(*_, **__):
    """For the generators, since simulated tensors draw from the CPU's."""


STAND_INS = {
    "_lazy_init": started,
    "is_available": lambda: True,
    "is_initialized": lambda: bool(card.events["start"] or card.contexts),
    "device_count": lambda: card.GPUS,
    "current_device": lambda: started(card.thread.current),
    "set_device": set_device,
    "device": Device,
    "get_device_capability": lambda device=None: started(card.CAPABILITY),
    "get_device_name": lambda *_: properties().name,
    "get_device_properties": properties,
    "is_bf16_supported": lambda *_, **__: True,
    "synchronize": lambda *_: card.wait("synchronize"),
    "set_sync_debug_mode": set_sync_debug_mode,
    "is_current_stream_capturing": lambda: False,
    **dict.fromkeys(("Stream", "stream", "current_stream"), Stream),
    "empty_cache": empty_cache,
    "memory_allocated": lambda *_: memory.allocated,
    "memory_reserved": lambda *_: memory.reserved,
    "max_memory_allocated": lambda *_: memory.peak,
    "reset_peak_memory_stats": lambda *_: setattr(memory, "peak", memory.allocated),
    "memory_stats": lambda *_: {"num_ooms": memory.failures},
    "mem_get_info": lambda *_: (card.TOTAL_BYTES - memory.reserved, card.TOTAL_BYTES),
    "set_per_process_memory_fraction": set_memory_fraction,
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    **dict.fromkeys(("set_rng_state", "set_rng_state_all", "manual_seed_all"), nothing),
}


def install():
    for name, stand_in in STAND_INS.items():
        setattr(torch.cuda, name, stand_in)
    torch._C._cuda_clearCublasWorkspaces = nothing
