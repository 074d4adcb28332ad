"""Swapping a model's linear layers for those of a dtype."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torchbertscore.encoder.precision.dtypes import HALF_DTYPES
from torchbertscore.encoder.precision.half import HalfLinear
from torchbertscore.encoder.precision.int8 import Int8Linear
from torchbertscore.encoder.precision.linear import Linear, PrepackedLinear
from torchbertscore.encoder.precision.moments import Moments
from torchbertscore.encoder.precision.paired import PairedLinear


@dataclass(frozen=True)
class Conversion:
    dtype: str
    native: bool  # whether the device has the dtype's kernel
    on_cpu: bool

    def apply(self, model: nn.Module, packed: bool, calibrate: Callable[[], object]) -> None:
        """Swap the linear layers. Embeddings, norms and the residual stream stay float32.

        `calibrate` runs the model on a fixed text, so that no constant depends on the user's.
        """
        if self.dtype == "float32" and not self.native:
            return
        moments = {name: Moments() for name in linear_layers(model)}
        if self.dtype not in ("float32", "float16"):
            hooks = [
                model.get_submodule(name).register_forward_pre_hook(moments[name])
                for name in moments
            ]
            calibrate()
            for hook in hooks:
                hook.remove()
        for name, seen in moments.items():  # by name, so that each old weight is freed at once
            if seen.count or self.dtype != "int8":
                old: Any = model.get_submodule(name)
                weight = old.weight.data.T if _is_conv1d(old) else old.weight.data
                bias = None if old.bias is None else old.bias.data
                model.set_submodule(name, self._layer(weight, bias, seen, packed))
                del old, weight

    def _layer(self, weight: Tensor, bias: Tensor | None, seen: Moments, packed: bool) -> Linear:
        if self.dtype == "float32":
            return PrepackedLinear(weight, bias)
        if self.dtype == "float16":
            return PairedLinear(weight, bias, self.native)
        if self.dtype == "int8":
            return Int8Linear(weight, bias, seen, self.native)
        prepack = self.native and self.on_cpu and self.dtype == "bfloat16"
        return HalfLinear(weight, bias, seen, HALF_DTYPES[self.dtype], self.native, packed, prepack)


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
