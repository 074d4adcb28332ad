"""Reading from a dataloader how it deals its samples to the ranks."""

from collections.abc import Sequence, Sized
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from torchbertscore.metric.loops import Place, Sharding

# Lightning's own samplers deal as torch's does. They go by name, for both of its spellings.
_KNOWN_ORDERS = {
    "DistributedSampler.__iter__",
    "DistributedSamplerWrapper.__iter__",
    "UnrepeatedDistributedSampler.__iter__",
    "UnrepeatedDistributedSamplerWrapper.__iter__",
}
_KNOWN_PACKAGES = ("torch.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def place_in(loaders: Sequence[Any], index: int, run: int) -> Place:
    """What is known of the dataloaders that feed one step, as if all their batches had come."""
    if len(loaders) != 1 or is_stream(loader := loaders[0]):
        return Place(index, run)
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(batcher, "sampler", getattr(loader, "sampler", None))
    is_distributed = isinstance(sampler, DistributedSampler)
    dataset = getattr(sampler if is_distributed else loader, "dataset", None)
    if not isinstance(dataset, Sized):
        return Place(index, run)
    order = getattr(type(sampler), "__iter__", None)
    if not (
        isinstance(sampler, DistributedSampler)
        and getattr(order, "__qualname__", "") in _KNOWN_ORDERS
        and order.__module__.startswith(_KNOWN_PACKAGES)
        and (batcher is None or type(batcher).__iter__ is BatchSampler.__iter__)
        and getattr(loader, "in_order", True)
    ):
        return Place(index, run, size=len(dataset))
    batch_size = 1 if batcher is None else batcher.batch_size
    sharding = Sharding(sampler.rank, sampler.num_replicas, len(dataset), len(sampler), batch_size)
    return Place(index, run, size=len(dataset), sharding=sharding)


def is_stream(loader: Any) -> bool:
    """Whether nothing tells beforehand how many batches a rank gets."""
    dataset = getattr(loader, "dataset", None)
    return isinstance(dataset, IterableDataset) or not isinstance(loader, Sized)


def as_list(loaders: Any) -> list[Any]:
    """The dataloaders in the order of their `dataloader_idx`."""
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    if isinstance(loaders, list | tuple):
        return [loader for part in loaders for loader in as_list(part)]
    return list(getattr(loaders, "flattened", [loaders]))
