"""Keeping the trainer's global state away from the encoder, and the encoder's away from it."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Run in true float32, without gradients, whatever the trainer has switched on."""
    with ExitStack() as stack:
        # Tensors made in inference mode would carry it into the cache and into later training.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(_exact_matmul())
        stack.enter_context(_float32_sums())
        yield


@contextmanager
def _exact_matmul() -> Iterator[None]:
    """No TF32 and no bfloat16 inside float32 products. torch has two switches that must agree."""
    backends = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.mkldnn.matmul,  # type: ignore[attr-defined]
        backends.cudnn.conv,  # type: ignore[attr-defined]
    ]
    before = [switch.fp32_precision for switch in switches]
    older = "highest"
    with suppress(RuntimeError):  # unreadable once only the newer switch was set
        older = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = value


@contextmanager
def _float32_sums() -> Iterator[None]:
    """By default cuBLAS may add up a half-precision product in half precision."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        for name in (
            "allow_fp16_accumulation",
            "allow_fp16_reduced_precision_reduction",
            "allow_bf16_reduced_precision_reduction",
        ):
            if getattr(matmul, name):
                stack.callback(setattr, matmul, name, True)
                setattr(matmul, name, False)
        yield


@contextmanager
def undisturbed_loading() -> Iterator[None]:
    """Import and load quietly, and leave every global random generator where it was."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(isolated(torch.device("cpu")))

        from transformers.utils import logging

        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        # The public switch also rewrites the hub's own settings, which it cannot put back.
        stack.callback(setattr, logging, "_tqdm_active", logging.is_progress_bar_enabled())
        logging._tqdm_active = False
        # With this set, transformers leaves the weights unloaded on all ranks but the first.
        if lazy := os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None):
            stack.callback(os.environ.__setitem__, "FSDP_CPU_RAM_EFFICIENT_LOADING", lazy)
        yield
