"""Reading from a dataloader how it deals its samples to the ranks."""

from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, default_collate

from torchbertscore.inputs import collate
from torchbertscore.metric.loops import Place, Sharding

# Lightning's own samplers deal as torch's does. They go by name, for both of its spellings.
_KNOWN_ORDERS = {
    "DistributedSampler.__iter__",
    "DistributedSamplerWrapper.__iter__",
    "UnrepeatedDistributedSampler.__iter__",
    "UnrepeatedDistributedSamplerWrapper.__iter__",
}
_KNOWN_PACKAGES = ("torch.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def place_in(loaders: Sequence[Any]) -> Place:
    """What is known of the dataloaders that feed one step."""
    if len(loaders) != 1:
        # We can't tell which of them an example came from, so the texts must show the padding.
        shardings = (place_in([loader]).sharding for loader in loaders)
        padded = next((s for s in shardings if s and s.has_padding), None)
        return Place(sharding=padded and _in_any_order(padded))
    if is_stream(loader := loaders[0]):
        return Place()
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(batcher, "sampler", batcher or getattr(loader, "sampler", None))
    dataset = getattr(sampler if isinstance(sampler, DistributedSampler) else loader, "dataset", 0)
    if not isinstance(dataset, Sized):
        return Place()
    if not isinstance(sampler, DistributedSampler):
        return Place(size=len(dataset))
    sharding = Sharding(sampler.rank, sampler.num_replicas, len(dataset), sampler.num_samples)
    order = type(sampler).__iter__
    if not (
        order.__qualname__ in _KNOWN_ORDERS
        and order.__module__.startswith(_KNOWN_PACKAGES)
        and (batcher is None or type(batcher).__iter__ is BatchSampler.__iter__)
        and getattr(loader, "in_order", True)
    ):
        return Place(size=len(dataset), sharding=_in_any_order(sharding))
    keeps_order = getattr(loader, "collate_fn", None) in (default_collate, collate)
    sharding = replace(sharding, batch_size=batch_size(loader) or 1, keeps_order=keeps_order)
    return Place(size=len(dataset), sharding=sharding)


def _in_any_order(sharding: Sharding) -> Sharding:
    """As if all of the rank's samples came in one batch, which may have been reordered."""
    return replace(sharding, batch_size=sharding.samples, keeps_order=False)


def batch_size(loader: Any) -> int:
    """How many samples a full batch has, or 0 if that is unknown."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or 0


def transposes(loader: Any) -> bool:
    """Whether it turns each sample's list of texts into columns."""
    return getattr(loader, "collate_fn", None) is default_collate


def drops_samples(loader: Any) -> bool:
    """Whether `drop_last` leaves out samples that one process might have seen."""
    sharding, batcher = place_in([loader]).sharding, getattr(loader, "batch_sampler", None)
    if sharding is None or sharding.replicas == 1:
        return False
    if getattr(batcher, "drop_last", False) and sharding.samples % (batch_size(loader) or 1):
        return True
    sampler = getattr(batcher, "sampler", batcher or loader.sampler)
    return bool(sampler.drop_last and sharding.size % sharding.replicas)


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
