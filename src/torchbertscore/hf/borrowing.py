"""Using a model and a tokenizer in the middle of training, and leaving no trace."""

import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")

_SMALL_BUFFER = 2**16  # elements. Larger ones are weights or tables, and are not copied
_samplings: Counter[int] = Counter()  # how often the latest random state has been sampled from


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


def base_model(model: Any) -> Any:
    """transformers' own model inside PEFT and the like. Its signatures say what it takes."""
    from transformers import PreTrainedModel

    return next(
        (module for module in model.modules() if isinstance(module, PreTrainedModel)), model
    )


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

    def forward(placeholder: torch.Tensor) -> torch.Tensor:
        undo.close()  # since `work` calls the real forward
        results.append(work())
        return placeholder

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
        with torch.no_grad(), random_state_kept(*_devices_of(model)):
            yield
    finally:
        for module in training:
            module.training = True
        # FSDP 2 keeps some weights gathered for a backward pass. An optimizer or a checkpoint that
        # came next would take those copies for the real ones.
        for module in _fsdp_modules(model):
            if hasattr(module, "reshard"):
                module.reshard()


def _devices_of(model: Any) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


@contextmanager
def module_state_kept(model: Any) -> Iterator[None]:
    """Put back what generating leaves in modules: position offsets, recurrent states and caches."""
    is_flattened = any(not hasattr(module, "reshard") for module in _fsdp_modules(model))
    modules = [] if is_flattened else list(model.modules())  # FSDP 1 keeps weights as attributes
    before = list(map(_attributes, modules))
    buffers = [
        (b, b.clone()) for b in model.buffers() if b.numel() <= _SMALL_BUFFER and not b.is_meta
    ]
    try:
        yield
    finally:
        for module, old in zip(modules, before, strict=True):
            new = _attributes(module)
            changed = [name for name in new if name not in old or new[name] is not old[name]]
            # A number or a flag alone may describe the weights, as RWKV's does, so it must stay.
            if all(isinstance(new[name], int | float) for name in changed):
                continue
            for name in changed:
                if name in old:
                    setattr(module, name, old[name])
                else:
                    delattr(module, name)
        for buffer, copy in buffers:
            if not torch.equal(buffer, copy):
                buffer.copy_(copy)


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module) | dict(module.named_buffers(recurse=False))


def seed_sampling(model: Any) -> None:
    """Give sampling a random stream of its own. Call it inside `evaluating`.

    The seed follows from the program's own random state, so a seeded or resumed run repeats its
    samples. Calls that meet the same state are counted, so that each draws new ones.
    """
    devices = [device for device in _devices_of(model) if _has_generator(device)]
    states = [torch.get_rng_state(), *(getattr(torch, d.type).get_rng_state(d) for d in devices)]
    state = zlib.crc32(torch.cat(states).numpy().tobytes())
    count = _samplings[state]
    _samplings.clear()
    _samplings[state] = count + 1
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    seed = zlib.crc32(f"{state} {count} {rank}".encode())
    seed_generators(seed)
    for device in devices:
        fresh = torch.Generator(device).manual_seed(seed)
        getattr(torch, device.type).set_rng_state(fresh.get_state(), device)


def seed_generators(seed: int) -> None:
    """Those of Python, NumPy and torch on the CPU. `torch.manual_seed` would seed every GPU too."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


def _has_generator(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "get_rng_state")


@contextmanager
def random_state_kept(*devices: torch.device) -> Iterator[None]:
    """Put back the global generators, and those of these devices."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in filter(_has_generator, devices):
            backend = getattr(torch, device.type)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def tokenizer_state_kept(tokenizer: Any) -> Iterator[None]:
    """A fast tokenizer remembers its last call's padding and truncation, and saves them too."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    before = {name: getattr(backend, name, None) for name in ("padding", "truncation")}
    try:
        yield
    finally:
        for name, settings in before.items():
            if getattr(backend, name, None) == settings:
                continue
            if settings is None:
                getattr(backend, f"no_{name}")()
            else:
                getattr(backend, f"enable_{name}")(**settings)
