"""Reading from a dataloader where its sampler pads."""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from torchbertscore.lightning.internals import classes
from torchbertscore.metric.state import Sharding

_KNOWN_ORDERS = {
    DistributedSampler.__iter__,
    *(kind.__iter__ for kind in classes("overrides.distributed", "UnrepeatedDistributedSampler")),
}


def sharding_of(loader: Any, batches: float) -> Sharding | str | None:
    """How the samples of the first `batches` were dealt, or why that cannot be known.

    None if no `DistributedSampler` is at work, so that nothing is padded.
    """
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(batcher, "sampler", getattr(loader, "sampler", None))
    if not isinstance(sampler, DistributedSampler):
        return None
    dataset: Any = sampler.dataset
    size, samples = len(dataset), len(sampler)
    # Lightning's wrapper around a user's sampler deals in the same way.
    is_known = (
        type(sampler).__iter__ in _KNOWN_ORDERS
        or type(sampler).__name__ == "DistributedSamplerWrapper"
    )
    doubt = None
    if not is_known:
        doubt = f"{type(sampler).__name__} has its own order"
    elif batcher is not None and type(batcher).__iter__ is not BatchSampler.__iter__:
        doubt = f"{type(batcher).__name__} has its own order"
    elif not getattr(loader, "in_order", True):
        doubt = "the dataloader has in_order=False"
    if doubt:
        return doubt if samples * sampler.num_replicas > size else None
    seen = min(samples, batches * (1 if batcher is None else batcher.batch_size))
    return Sharding(sampler.rank, sampler.num_replicas, size, int(seen))


def as_list(loaders: Any) -> list[Any]:
    """The dataloaders in the order of their `dataloader_idx`."""
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for part in loaders for loader in as_list(part)]
    return list(getattr(loaders, "flattened", [loaders]))
