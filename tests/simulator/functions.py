"""What Python sees of a simulated tensor: its device, moving it, pinning it and reading it."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode

from tests.simulator import card


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return _attribute(func, name, args)
        if name in _METHODS and args and isinstance(args[0], torch.Tensor) and not args[0].is_meta:
            return _METHODS[name](func, *args, **kwargs)
        return _any_function(func, name, args, kwargs)


def _attribute(func, name, args):
    key = getattr(func.__self__, "__name__", "")
    is_asked = name == "__get__" and key in ("device", "is_cuda", "is_cpu")
    if is_asked and (place := card.place_of(args[0])) is not None:
        return {"device": torch.device("cuda", place), "is_cuda": True, "is_cpu": False}[key]
    return func(*args)


def _read(func, tensor, *args, **kwargs):
    if (place := card.place_of(tensor)) is None:
        card.require_arrived(tensor)
    elif func.__name__ == "tolist":
        card.wait("tolist")
    else:
        raise TypeError(f"can't convert cuda:{place} device type tensor to numpy")
    with card.ambient(None):
        return func(tensor, *args, **kwargs)


def _pin_memory(func, tensor, *_, **__):
    card.require(card.place_of(tensor) is None, "cannot pin a CUDA tensor")
    return tensor if card.is_pinned(tensor) else card.pin(card.plain_copy(tensor))


def _get_device(func, tensor):
    return -1 if (place := card.place_of(tensor)) is None else place


def _cuda(func, tensor, device=None, non_blocking=False, **_):
    target = card.place_named("cuda" if device is None else device)
    return _moved(tensor, target, None, non_blocking)


def _to(func, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return func(tensor, *args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        target = card.place_of(args[0])
    else:
        target = card.place_of(tensor) if device is None else card.place_named(device)
    return _moved(tensor, target, dtype, non_blocking, copy)


def _moved(tensor, target, dtype=None, non_blocking=False, copy=False):
    if target != card.place_of(tensor):
        return card.move(tensor, target, dtype, non_blocking)
    with card.ambient(target):
        return tensor.to(dtype or tensor.dtype, copy=copy)


_METHODS = {
    **dict.fromkeys(("numpy", "__array__", "tolist"), _read),
    **dict.fromkeys(("to", "type_as"), _to),
    "cpu": lambda func, tensor, **_: _moved(tensor, None),
    "cuda": _cuda,
    "get_device": _get_device,
    "is_pinned": lambda func, tensor, *_: card.is_pinned(tensor),
    "pin_memory": _pin_memory,
}


def _any_function(func, name, args, kwargs):
    """Run on the CPU, and let the results lie where the inputs do, or where `device` says."""
    first = args[0] if args and isinstance(args[0], torch.Tensor) else None
    places = map(card.place_of, card.tensors_in(args, kwargs))
    input_place = place = next((p for p in places if p is not None), None)
    if kwargs.get("device") is not None and not name.startswith("_parse"):
        if (place := card.place_named(kwargs["device"])) is not None:
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor") and (place, input_place) != (None, None):
            with card.ambient(None):
                values = func(*args, **kwargs) if first is None else first
            return _moved(values, place, kwargs.get("dtype"), copy=name == "tensor")
    if name in ("__getitem__", "__setitem__") and place is not None:
        on_gpu = card.place_of(first) is not None
        card.require(on_gpu, "indices should be on the cpu, like the indexed tensor")
    autocast = nullcontext()
    if place is not None and torch.is_autocast_enabled("cuda"):
        autocast = torch.autocast("cpu", torch.get_autocast_dtype("cuda"))
    with card.ambient(place), autocast:
        return func(*args, **kwargs)
