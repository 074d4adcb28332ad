"""Using a model and a tokenizer in the middle of training, and leaving no trace."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")


def unwrapped(model: Any) -> Any:
    """The model inside DDP and the like. `torch.compile` and FSDP pass attributes through."""
    while not hasattr(model, "generate") and hasattr(model, "module"):
        model = model.module
    if not (hasattr(model, "generate") and getattr(model, "generation_config", None)):
        raise TypeError(
            f"the model is of type {type(model).__name__}, which cannot generate; expected one "
            "from AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    return model


def is_sharded(model: Any) -> bool:
    """Whether ZeRO-3 or FSDP holds the weights, which makes every forward a collective."""
    return bool(_fsdp_modules(model)) or any(hasattr(p, "ds_id") for p in model.parameters())


def _fsdp_modules(model: Any) -> list[Any]:
    """Those of either version of FSDP, with the outermost first."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    return [m for m in model.modules() if isinstance(m, FSDPModule | FullyShardedDataParallel)]


def as_forward(model: Any, work: Callable[[], T]) -> T:
    """Run `work` as the forward pass of the model's FSDP root, if it has one.

    `generate` calls an encoder, or the model inside PEFT, directly. That bypasses the hook in which
    the root gathers its own weights.
    """
    root = next(iter(_fsdp_modules(model)), None)
    if root is None or not hasattr(root, "generate"):
        return work()
    inner = root if hasattr(root, "reshard") else root.module  # FSDP 1 is a wrapper
    results: list[T] = []

    def forward(ticket: torch.Tensor) -> torch.Tensor:
        undo.close()  # since `work` calls the real forward
        results.append(work())
        return ticket

    with ExitStack() as undo:
        if "forward" in vars(inner):  # Accelerate's mixed precision puts its own there
            undo.callback(setattr, inner, "forward", inner.forward)
        undo.callback(delattr, inner, "forward")
        inner.forward = forward
        root(torch.empty(0))
    return results[0]


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout, no gradients and no gradient checkpointing, which acts in training mode only."""
    # `model.train()` would not do to go back: it also wakes the modules that were kept in eval.
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), random_state_kept(*{p.device for p in model.parameters()}):
            yield
    finally:
        for module in training:
            module.training = True
        # FSDP 2 keeps some weights gathered for a backward pass. An optimizer or a checkpoint that
        # came next would take those copies for the real ones.
        for module in _fsdp_modules(model):
            if hasattr(module, "reshard"):
                module.reshard()


@contextmanager
def random_state_kept(*devices: torch.device) -> Iterator[None]:
    """Put back the global generators, and those of these devices."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            backend: Any = getattr(torch, device.type, None)
            if hasattr(backend, "get_rng_state"):
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def tokenizer_state_kept(tokenizer: Any) -> Iterator[None]:
    """A fast tokenizer remembers its last call's padding and truncation, and saves them too."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    with ExitStack() as undo:
        if padding := getattr(backend, "padding", None):
            undo.callback(backend.enable_padding, **padding)
        if truncation := getattr(backend, "truncation", None):
            undo.callback(backend.enable_truncation, **truncation)
        yield
