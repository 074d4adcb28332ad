"""What happens to each of torch's operators: the checks of its inputs, TF32, and the counting."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulator import card
from tests.simulator.kernels import CUDA_ONLY

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs these results, or their sizes, before it can go on.
_WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero"),
    *("nonzero", "masked_select", "_unique2", "unique_consecutive"),
}


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if _is_made_of_others(func):
                with self:
                    return func.decompose(*args, **kwargs)
            inputs = card.tensors_in(args, kwargs)
            places = {card.place_of(tensor) for tensor in inputs} - {None}
            if not places and (inputs or card.thread.ambient is None):
                return _on_host(func, args, kwargs, inputs)
            return _on_gpu(func, args, kwargs, inputs, places)


def _is_made_of_others(func):
    """In inference mode, such operators arrive whole. Elsewhere autograd has taken them apart."""
    key = "CompositeImplicitAutograd"
    return torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(key)


def _on_host(func, args, kwargs, inputs):
    if func in CUDA_ONLY and not all(tensor.is_meta for tensor in inputs):
        raise NotImplementedError(f"{func} has no CPU kernel")
    for tensor in () if func.is_view else inputs:
        card.require_arrived(tensor)
    return func(*args, **kwargs)


def _on_gpu(func, args, kwargs, inputs, places):
    name = func.overloadpacket.__name__
    if name == "copy_" and (target := card.place_of(args[0])) != (source := card.place_of(args[1])):
        if args[1].dim():
            card.count_copy(args[1], source, target, non_blocking=any(args[2:]))
        return func(*args, **kwargs)
    indices = card.tensors_in(args[1]) if name in _INDEXING else []
    if name in _WAITING or any(card.place_of(i) is None or i.dtype == torch.bool for i in indices):
        card.wait(name)
    # A scalar or an index may stay on the host.
    on_host = [
        tensor
        for tensor in inputs
        if card.place_of(tensor) is None
        and tensor.dim()
        and not tensor.is_meta
        and not any(tensor is index for index in indices)
    ]
    if len(places) > 1 or on_host:
        raise RuntimeError(f"Expected all tensors on one device, but found two devices ({func})")
    if func.namespace in ("mkldnn", "onednn") or "mkldnn" in name:
        raise NotImplementedError(f"{func} has no CUDA kernel")
    if func in _PRODUCTS and args[-1].dtype == torch.float32 and _is_tf32_on():
        args = (*args[:-2], _rounded_to_tf32(args[-2]), _rounded_to_tf32(args[-1]))
    result = func(*args, **kwargs)
    for tensor in card.tensors_in(result):
        card.allocate(tensor, next(iter(places), card.thread.ambient))
    if not func.is_view and func not in CUDA_ONLY:  # those count themselves
        card.kernels[name] += 1
    return result


def _is_tf32_on():
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _rounded_to_tf32(values):
    """To 10 of float32's 23 bits of mantissa."""
    return (values.contiguous().view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)
