"""Swapping a model's linear layers for those of a dtype."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchbertscore.encoder.plan import Plan
from torchbertscore.encoder.precision.half import HALF_DTYPES, HalfLinear, PairedLinear
from torchbertscore.encoder.precision.int8 import Int8Linear
from torchbertscore.encoder.precision.linear import Linear, Moments, PrepackedLinear


def convert(model: nn.Module, plan: Plan, packed: bool, calibrate: Callable[[], object]) -> None:
    """Swap the linear layers. Embeddings, norms and the residual stream stay float32.

    `calibrate` runs the model on a fixed text, so that no constant depends on the user's.
    """
    if plan.dtype == "float32" and not plan.native:
        return
    moments = {name: Moments() for name in linear_layers(model)}
    if plan.dtype not in ("float32", "float16"):
        hooks = [model.get_submodule(n).register_forward_pre_hook(moments[n]) for n in moments]
        calibrate()
        for hook in hooks:
            hook.remove()
    for name, seen in moments.items():  # by name, so that each old weight is freed at once
        if seen.count or plan.dtype != "int8":
            model.set_submodule(name, _converted(model.get_submodule(name), plan, seen, packed))


def _converted(old: Any, plan: Plan, seen: Moments, packed: bool) -> Linear:
    weight: Tensor = old.weight.data.T if _is_conv1d(old) else old.weight.data
    bias = None if old.bias is None else old.bias.data
    if plan.dtype == "float32":
        return PrepackedLinear(weight, bias)
    if plan.dtype == "float16":
        return PairedLinear(weight, bias, plan.native)
    if plan.dtype == "int8":
        return Int8Linear(weight, bias, seen, plan.native)
    prepack = plan.native and plan.dtype == "bfloat16" and not plan.is_accelerated
    return HalfLinear(weight, bias, seen, HALF_DTYPES[plan.dtype], plan.native, packed, prepack)


def linear_layers(model: nn.Module) -> list[str]:
    """The names of the linear layers within the model's transformer layers."""
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear | Linear) or _is_conv1d(module))
        and not any(part in name for part in ("embed", "pooler"))
    ]


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`."""
    return type(module).__name__ == "Conv1D"
