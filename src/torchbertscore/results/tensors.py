"""The tensors that users get."""

from typing import Any

import torch
from torch import Tensor


def host_tensor(values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """An ordinary CPU tensor, whatever the caller's default device, dtype or inference mode."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu")
