"""Keeping the trainer's global state away from the encoder, and the encoder's away from it.

This is the file for the private hooks of torch, transformers, Accelerate and DeepSpeed.
"""

import inspect
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_REDUCED = ("tf32", "bf16")
_RANDOM_FUNCTIONS = ("normal_", "uniform_", "normal", "rand", "randn", "randint", "randperm")
_HALF_SUMS = (
    "allow_fp16_accumulation",  # since torch 2.7
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)


_loading = threading.RLock()
# The switches are process-wide. A caller sets those in its way, and the last to leave restores all.
_switching = threading.Lock()
_callers: list[None] = []
_restore = ExitStack()


def _leave() -> None:
    with _switching:
        _callers.pop()
        if not _callers:
            _restore.close()


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Run in true float32, without gradients, whatever the trainer has switched on."""
    with ExitStack() as stack:
        with _switching:
            _callers.append(None)
            stack.callback(_leave)
            _float32_by_default(_restore)
            _exact_products(_restore, device.type == "cuda")
            _own_attention(_restore, device.type == "cuda")
            _suspend_deepspeed(_restore)
        # The rest concerns this thread alone.
        # Tensors made in inference mode would carry it into the cache and into later training.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda":  # or pinning and some kernels would start a context on another
            stack.enter_context(torch.cuda.device(device))
        # Older versions of `get_default_device` overlook `with torch.device(...)`.
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def undisturbed_loading() -> Iterator[None]:
    """Load whole weights, quietly."""
    with _loading, isolated(torch.device("cpu")), ExitStack() as undo:
        from transformers.utils import logging

        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # The public switch also rewrites the hub's own settings, which it cannot put back.
        _replace(undo, logging, "_tqdm_active", False)
        # With this set, transformers leaves the weights unloaded on all ranks but the first.
        if lazy := os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None):
            undo.callback(os.environ.__setitem__, "FSDP_CPU_RAM_EFFICIENT_LOADING", lazy)
        # transformers' pool of threads would take no work once the main thread has ended.
        if not threading.main_thread().is_alive() and "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ:
            undo.callback(os.environ.pop, "HF_DEACTIVATE_ASYNC_LOAD", None)
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        # While this names a ZeRO-3 config, transformers partitions every model over the ranks.
        integration = sys.modules.get("transformers.integrations.deepspeed")
        if getattr(integration, "_hf_deepspeed_config_weak_ref", None):
            _replace(undo, integration, "_hf_deepspeed_config_weak_ref", None)
        # Accelerate's `init_empty_weights` wraps this method, to send parameters to `meta`.
        while original := _closure(torch.nn.Module.register_parameter, "old_register_parameter"):
            _replace(undo, torch.nn.Module, "register_parameter", original)
        yield


class OwnRandomNumbers(TorchFunctionMode):
    """Within it, new modules draw their first weights from a private generator.

    It affects this thread alone. Restoring the global generator would rewind other threads' draws.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "generator" in kwargs or getattr(func, "__name__", None) in _RANDOM_FUNCTIONS:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def _replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _closure(function: Any, name: str) -> Any:
    return inspect.isfunction(function) and inspect.getclosurevars(function).nonlocals.get(name)


def _float32_by_default(undo: ExitStack) -> None:
    if (dtype := torch.get_default_dtype()) != torch.float32:
        undo.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)


def _suspend_deepspeed(undo: ExitStack) -> None:
    """`zero.Init` partitions each new module. It and `OnDevice` cast and move each new tensor."""
    zero: Any = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if zero is None:
        return
    if getattr(zero.top_level_context, "patched", False):
        undo.callback(zero.restore_init_context)
        zero.shutdown_init_context()
    for name in ("empty", "zeros", "ones", "full"):
        if original := _closure(getattr(torch, name), "fn"):
            _replace(undo, torch, name, original)


def _own_attention(undo: ExitStack, on_cuda: bool) -> None:
    """Undo a trainer's `sdpa_kernel`. cuDNN's attention is off, since it plans for each shape."""
    switches = torch.backends.cuda  # the first two govern the CPU's kernels too
    wanted = {"flash": True, "math": True}
    wanted |= {"mem_efficient": True, "cudnn": False} if on_cuda else {}
    for backend, is_on in wanted.items():
        if getattr(switches, f"{backend}_sdp_enabled")() != is_on:
            enable = getattr(switches, f"enable_{backend}_sdp")
            undo.callback(enable, not is_on)
            enable(is_on)


def _exact_products(undo: ExitStack, on_cuda: bool) -> None:
    """No TF32 or bfloat16 inside float32 products, and no half-precision sums inside half ones."""
    matmul = torch.backends.cuda.matmul
    for name in _HALF_SUMS if on_cuda else ():
        if getattr(matmul, name, False):
            _replace(undo, matmul, name, False)
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        _highest_matmul_precision(undo)
        if on_cuda and torch.backends.cudnn.allow_tf32:
            _replace(undo, torch.backends.cudnn, "allow_tf32", False)
        return
    backend = "cuda" if on_cuda else "mkldnn"
    if _precision(backend, "matmul") in _REDUCED:
        _make_exact(undo, "mkldnn", "matmul")
        if on_cuda:  # torch raises if the older switch, which covers both backends, disagrees
            _make_exact(undo, "cuda", "matmul")
            _highest_matmul_precision(undo)
    # cuDNN's convolutions start in a state that no setter brings back, so try their parent first.
    for operation in ("all", "conv") if on_cuda else ("conv",):
        if _precision(backend, "conv") in _REDUCED and _precision(backend, operation) != "ieee":
            _make_exact(undo, backend, operation)


def _highest_matmul_precision(undo: ExitStack) -> None:
    if (precision := torch.get_float32_matmul_precision()) != "highest":
        undo.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")


def _precision(backend: str, operation: str) -> str:
    return torch._C._get_fp32_precision_getter(backend, operation)


def _make_exact(undo: ExitStack, backend: str, operation: str) -> None:
    # The public setters can be frozen, and oneDNN's sets the generic switch.
    set_precision = torch._C._set_fp32_precision_setter
    undo.callback(set_precision, backend, operation, _own_precision(backend, operation))
    set_precision(backend, operation, "ieee")


def _own_precision(backend: str, operation: str) -> str:
    """The switch's value, or "none" if it inherits it. Reading alone does not tell which."""
    value = _precision(backend, operation)
    parent = ("generic" if operation == "all" else backend, "all")
    if backend == "generic" or value != _precision(*parent):
        return value
    if value not in _REDUCED:
        return "none"
    with ExitStack() as undo:
        _make_exact(undo, *parent)
        return value if _precision(backend, operation) == value else "none"
