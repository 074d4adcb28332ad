"""Reading from a dataloader how it deals its samples to the ranks."""

import inspect
from collections.abc import Sequence, Sized
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, default_collate

from torchbertscore.inputs import collate
from torchbertscore.metric.loops import TRAINING, Place, Sharding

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
    keeps_order = getattr(loader, "collate_fn", None) in (default_collate, collate)
    sharding = Sharding(
        sampler.rank, sampler.num_replicas, len(dataset), len(sampler), batch_size, keeps_order
    )
    return Place(index, run, size=len(dataset), sharding=sharding)


def drops_samples(loader: Any) -> bool:
    """Whether `drop_last` leaves out samples that one process might have seen."""
    sharding, batcher = place_in([loader], 0, 0).sharding, getattr(loader, "batch_sampler", None)
    if sharding is None or sharding.replicas == 1:
        return False
    if getattr(batcher, "drop_last", False) and sharding.samples % sharding.batch_size:
        return True
    return bool(
        getattr(batcher, "sampler", loader.sampler).drop_last and sharding.size % sharding.replicas
    )


def self_fed_batches(trainer: Any, loader: int) -> float | None:
    """How many batches the run has, if its step takes a `dataloader_iter` to fetch them from."""
    module = trainer.lightning_module
    if loader == TRAINING:
        step, batches = module.training_step, trainer.num_training_batches
    elif trainer.testing:
        step, batches = module.test_step, trainer.num_test_batches[loader]
    else:
        limits = (
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )
        step, batches = module.validation_step, limits[loader]
    return batches if "dataloader_iter" in inspect.signature(step).parameters else None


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
