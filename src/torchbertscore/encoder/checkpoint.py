"""Reading single tensors from a model's weight files, into memory of our own."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from torchbertscore.encoder.location import weight_files

_HUGE_PAGE = 2**21


class Checkpoint:
    """The tensors of a folder, by the names that they have in the model without its head."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, f"{prefix}."
        self._places: dict[str, tuple[Path, str]] = {}
        self._pickled: dict[str, Tensor] = {}  # such a file can only be read whole
        with reading(folder):
            for path in weight_files(folder):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        keys = file.keys()
                    self._places |= {self._name(key): (path, key) for key in keys}
                else:
                    tensors = torch.load(path, map_location="cpu", weights_only=True)
                    self._pickled |= {self._name(key): value for key, value in tensors.items()}

    def _name(self, key: str) -> str:
        name = key.removeprefix(self._prefix)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def __contains__(self, name: str) -> bool:
        return name in self._places or name in self._pickled

    def take(self, name: str) -> Tensor:
        """The tensor in float32. Take each only once. A missing one raises `KeyError`."""
        if name not in self._places:
            return own_copy(self._pickled.pop(name).detach())
        path, key = self._places[name]
        # The file is mapped anew each time, since pages that were read count as this process's
        # memory for as long as their mapping lasts.
        with reading(self._folder), safe_open(path, "pt") as file:
            return own_copy(file.get_tensor(key))


def own_copy(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Most of a copy's time goes to page faults, so a large one asks Linux for huge pages."""
    size = tensor.numel() * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return tensor.to(dtype, copy=True)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(tensor.shape).copy_(tensor)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, pickle and torch each raise their own
        raise ValueError(f"the weights in {folder} do not load: {error}") from error


def refuse_zeros(folder: Path, name: str, weight: Tensor) -> None:
    """An interrupted download can leave a file of the right size that ends in zeros."""
    if not (weight[-1].any() or weight.any()):
        raise ValueError(
            f"the weights in {folder} are damaged: {name} is all zeros; download or save them again"
        )
