"""Loading an encoder's weights into memory of our own, and cutting it after a layer."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from torchbertscore.encoder.isolation import OwnRandomNumbers, undisturbed_loading
from torchbertscore.encoder.linear import linear_layers
from torchbertscore.encoder.model_files import ModelFiles

_LARGE = 2**21  # bytes
_MOST_MAPPED = 2**24  # bytes
_UNUSED = ("pooler", "decoder", "position_ids")


class CannotCutError(ValueError):
    """The model can only run with all its layers."""


def load_model(files: ModelFiles, num_layers: int, for_fusing: bool = False) -> Any:
    """transformers' own encoder, in float32 on the CPU, with its first `num_layers` layers.

    It owns its memory, so nothing that happens to the files later can change it. With
    `for_fusing`, the word embeddings and the layers stay in the file, for the caller to copy.
    """
    import transformers

    family, config, depth = files.family, deepcopy(files.config), files.depth
    config.update(dict(family.config))
    if family.bert_layer and not getattr(config, "pruned_heads", None):  # read no other layers
        depth = config.num_hidden_layers = max(1, num_layers)
    dtype = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    options: dict[str, Any] = {dtype: torch.float32, "trust_remote_code": files.trust_remote_code}
    if family.attention:
        options["attn_implementation"] = family.attention
    with reading(files.folder), OwnRandomNumbers():
        whole, report = getattr(transformers, family.loader).from_pretrained(
            files.folder, config=config, weights_only=True, output_loading_info=True, **options
        )
    has_decoder = hasattr(whole, "encoder") and hasattr(whole, "decoder")
    model = whole.encoder if has_decoder or family.loader != "AutoModel" else whole
    optional = _UNUSED + family.computed
    if missing := [key for key in report["missing_keys"] if not any(p in key for p in optional)]:
        raise ValueError(
            f"the weights in {files.folder} lack {len(missing)} tensors of the encoder, such as "
            f"{min(missing)}, which would be random"
        )
    _cut(model, files, depth, num_layers)
    left: set[Tensor] = set()
    if for_fusing and (names := family.bert_layer):
        left = {model.get_input_embeddings().weight, *model.get_submodule(names.stack).parameters()}
    _copy_weights(model, whole, files, left)
    words = (name for name, m in model.named_modules() if isinstance(m, nn.Embedding))
    for name in [*list(words)[:1], *linear_layers(model)]:
        refuse_zeros(files.folder, name, model.get_submodule(name).weight)
    model.config.use_cache = False
    return model.eval().requires_grad_(False)


def load_whole_model(files: ModelFiles, num_layers: int | None = None) -> Any:
    """transformers' own encoder, by default with all its layers, for others to run."""
    with undisturbed_loading(), files.confirmed():
        return load_model(files, files.depth if num_layers is None else num_layers)


def _copy_weights(model: nn.Module, whole: Any, files: ModelFiles, left: set[Tensor]) -> None:
    """transformers leaves the tensors in a mapping of the file.

    Copying them through that mapping would double the peak memory, since it lasts until its last
    tensor is gone. So a tensor that safetensors holds under the same name is read separately.
    """
    checkpoint = None
    if all(path.suffix == ".safetensors" for path in files.weight_files):
        checkpoint = Checkpoint(files, whole.base_model_prefix)
    names = {id(tensor): name for name, tensor in whole.named_parameters()}
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor in left:
            continue
        name = names.get(id(tensor), "")
        stored = checkpoint.take(name) if checkpoint and name in checkpoint else None
        # transformers may have converted the tensor as it loaded it.
        is_same = stored is not None and stored.shape == tensor.shape and stored.ndim > 0
        if stored is not None and is_same and torch.equal(stored[-1].float(), tensor.data[-1]):
            tensor.data = own_copy(stored)
        else:
            tensor.data = tensor.data.clone()


def is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def find_final_norm(model: Any, inputs: dict[str, Tensor]) -> nn.Module | None:
    """The norm after the last layer, if there is one: its output is the model's."""
    outputs: dict[nn.Module, Tensor] = {}
    hooks = [
        module.register_forward_hook(lambda norm, _, output: outputs.update({norm: output}))
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and _is_outside_layers(name)
    ]
    try:
        last = model(**inputs)[0].flatten()
    finally:
        for hook in hooks:
            hook.remove()
    return next((norm for norm, out in outputs.items() if torch.equal(out.flatten(), last)), None)


def _is_outside_layers(name: str) -> bool:
    return not any(part.isdigit() for part in name.split("."))


def _cut(model: Any, files: ModelFiles, depth: int, num_layers: int) -> None:
    if files.family.layers == "repeated":
        model.encoder.config.num_hidden_layers = num_layers
        return
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth and _is_outside_layers(name)
    ]
    if files.family.layers == "parts":
        model.n_layers = num_layers
    elif len(stacks) != 1 and num_layers < depth:
        raise CannotCutError(
            f"cannot tell the layers of a {files.config.model_type} model apart, so it can only "
            f"run whole: pass num_layers={depth}"
        )
    for stack in stacks:
        del stack[num_layers:]


class Checkpoint:
    """The tensors of a folder, by the names that they have in the model without its head."""

    def __init__(self, files: ModelFiles, prefix: str) -> None:
        self._folder, self._prefix = files.folder, f"{prefix}."
        self._places: dict[str, tuple[Path, str]] = {}
        self._pickled: dict[str, Tensor] = {}  # such a file can only be read whole
        self._mapped: dict[Path, Any] = {}  # the file that was read last
        self._bytes_mapped = 0
        with reading(files.folder):
            for path in files.weight_files:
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
        """The tensor as it is stored, which follows later writes to the file until it is copied.

        Take each only once. A missing one raises `KeyError`.
        """
        if name not in self._places:
            return self._pickled.pop(name).detach()
        path, key = self._places[name]
        with reading(self._folder):
            # Pages that were read count as this process's memory for as long as their mapping
            # lasts, so the file is mapped anew from time to time.
            if path not in self._mapped or self._bytes_mapped > _MOST_MAPPED:
                self._mapped, self._bytes_mapped = {path: safe_open(path, "pt")}, 0
            tensor: Tensor = self._mapped[path].get_tensor(key)
        self._bytes_mapped += tensor.nbytes
        return tensor


def own_copy(*parts: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The parts, one after another, in memory of our own.

    A large copy gets a mapping of its own. On Linux's heap, it would leave a gap there once it is
    converted and freed.
    """
    size = sum(part.numel() for part in parts) * dtype.itemsize
    if size < _LARGE or sys.platform != "linux":
        return torch.cat(parts).to(dtype)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    copy = torch.frombuffer(memory, dtype=dtype).view(-1, *parts[0].shape[1:])
    for place, part in zip(copy.split([len(part) for part in parts]), parts, strict=True):
        place.copy_(part)
    return copy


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
