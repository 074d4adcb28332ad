"""Dataloaders as users build them. `ddp.py` runs these checks on every rank."""

from itertools import chain

import lightning as L
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from tests.loops import Module, expected, loader, rows
from tests.support import SMALL, assert_close, corpus
from torchbertscore import BERTScore, Scorer, collate
from torchbertscore.lightning import BERTScoreCallback

COUNT = 11


class Stream(IterableDataset):
    def __init__(self, count, ranks=None, seed=0):
        self.rows, self.ranks = rows(count, seed), ranks

    def __iter__(self):
        if self.ranks is None:
            return iter(self.rows)
        rank = dist.get_rank()
        return iter(
            self.rows[self.ranks.index(rank) :: len(self.ranks)] if rank in self.ranks else []
        )


class OwnBatches:
    """Shards by itself, and with `pads` repeats the first samples to even out the ranks."""

    def __init__(self, pads):
        order = [*range(COUNT), *range(-COUNT % dist.get_world_size() * pads)]
        own = order[dist.get_rank() :: dist.get_world_size()]
        self.batches = [own[start : start + 3] for start in range(0, len(own), 3)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class Buckets(DistributedSampler):
    def __iter__(self):
        return iter([index] for index in super().__iter__())


class OwnOrder(SequentialSampler):
    pass


class Doubling(Module):
    def validation_step(self, batch, batch_idx):
        self.bertscore.update(batch["pred"] * 2, batch["refs"] * 2)
        self.log_dict(self.bertscore)


class Buffering(Module):
    batches = ()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches += (batch,) * (dataloader_idx == 0)

    def on_validation_epoch_end(self):
        for batch in self.batches:
            super().validation_step(batch, 0)


class OwnExamples(Module):
    """Scores examples that are not the dataloader's."""

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        own = rows(self.count)[dist.get_rank() :: dist.get_world_size()]
        super().validation_step(collate(own), 0)


class OwnLoop(Module):
    """Goes through a dataloader of its own at the end."""

    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        for batch in loader(5, sampler=self.sampler):
            super().validation_step(batch, 0)


class SelfFed(Module):
    def validation_step(self, dataloader_iter):
        for batch, _, _ in dataloader_iter:
            self.bertscore.update(batch["pred"], batch["refs"])

    def on_validation_epoch_end(self):
        self.log_dict(self.bertscore)


class Holder(L.Callback):
    def __init__(self):
        self.metrics = {"text": BERTScore(SMALL)}

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metrics["text"].update(batch["pred"], batch["refs"])


def check_all(trainer, devices):
    scorer, by_hand = Scorer(SMALL), {"use_distributed_sampler": False}

    def validate(data, module=None, **options):
        module = module or Module(log="dict")
        results = trainer(**options).validate(module, data, verbose=False)
        return results, module.bertscore.last_scores

    def assert_exact(data, count=COUNT, **options):
        (result,), scores = validate(data, **options)
        alone = expected(scorer, count)
        assert_close(
            [result["bertscore_f1"], *scores.interval()], [alone.mean(), *alone.interval()]
        )

    def batched(sampler):
        return DataLoader(rows(COUNT), batch_sampler=sampler, collate_fn=collate)

    def streamed(*arguments):
        return DataLoader(Stream(*arguments), 2, collate_fn=collate)

    def reversing(samples):
        return collate(samples[::-1])

    assert_exact(loader(COUNT))
    assert_exact(loader(COUNT), module=Buffering(log="dict"))
    assert_exact(loader(COUNT, batch_size=2), module=SelfFed())
    for count in (4, 6, 12):
        module = OwnExamples(log="dict")
        module.count = count
        (result,), _ = validate(loader(COUNT, seed=1), module)
        assert_close(result["bertscore_f1"], expected(scorer, count).mean())
    for sampler in (None, DistributedSampler(range(5))):
        (module := OwnLoop()).sampler = sampler
        validate(loader(12, seed=1), module)
        scores = module.bertscore.scores()
        assert_close([len(scores), scores.mean()], [5, expected(scorer, 5).mean()])
    validate(loader(COUNT), callbacks=[holder := Holder()])
    assert_close(holder.metrics["text"].scores(), expected(scorer, COUNT))
    own = rows(COUNT)[dist.get_rank() :: devices]
    local = DataLoader(own, 4, sampler=DistributedSampler(own, 1, 0), collate_fn=collate)
    assert_close(validate(local)[0][0]["bertscore_f1"], expected(scorer, COUNT).mean())

    def answering(seeds):
        """Each rank evaluates its own answers to the same four references."""
        answers, refs = [corpus(4, seed)[0] for seed in seeds], corpus(4)[1]
        own = [row | {"pred": p} for row, p in zip(rows(4), answers[dist.get_rank()], strict=True)]
        (result,), scores = validate(
            DataLoader(own, 2, sampler=DistributedSampler(own, 1, 0), collate_fn=collate)
        )
        assert len(scores) == 4 * devices
        assert_close(
            result["bertscore_f1"], scorer.score([*chain(*answers)], refs * devices).mean()
        )

    late = trainer()
    late.callbacks = []  # as if it had been made before the import
    (result,) = late.validate(Module(log="dict"), loader(COUNT), verbose=False)
    assert_close(result["bertscore_f1"], expected(scorer, COUNT).mean())

    answering(range(devices))
    if devices == 3:
        answering([0, 0, 1])
    assert_exact(loader(COUNT, sampler=DistributedSampler(range(COUNT), 1, 0, shuffle=False)))
    assert_exact(loader(COUNT, sampler=OwnOrder(range(COUNT))))
    assert len(validate(loader(COUNT, batch_size=2), limit_val_batches=1)[1]) == 2 * devices
    for size in (2, 4, COUNT):
        assert_exact(DataLoader(rows(COUNT), size, collate_fn=reversing))
    assert_exact(batched(OwnBatches(pads=False)), **by_hand)
    assert len(validate(batched(OwnBatches(pads=False)), Doubling(), **by_hand)[1]) == 2 * COUNT

    assert_exact(batched(OwnBatches(pads=True)), **by_hand)
    assert_exact(batched(Buckets(range(COUNT))), **by_hand)
    assert_exact(loader(COUNT), **by_hand)
    assert_exact(streamed(COUNT))
    (result,), scores = validate(loader(COUNT), Doubling())
    assert len(scores) == 2 * COUNT
    assert_close(result["bertscore_f1"], expected(scorer, COUNT).mean())
    module = Buffering()
    validate([loader(COUNT), loader(6)], module)
    assert_close(module.bertscore.scores(), expected(scorer, COUNT))

    for ranks in ([0], [devices - 1]):  # the others get no batch
        assert_exact(streamed(COUNT, ranks))
        for callbacks in ([], [BERTScoreCallback()]):
            fitted = trainer(callbacks=callbacks)
            fitted.fit(Module(log="dict"), loader(7), streamed(COUNT, ranks))
            assert_close(fitted.callback_metrics["bertscore_f1"], 1)  # the second epoch's
    streams = [streamed(5, [1], 0), streamed(4, [0], 1), streamed(6, [0, 1], 2)]
    found = {k: v for result in validate(streams)[0] for k, v in result.items()}
    for index, count in enumerate((5, 4, 6)):
        alone = expected(scorer, count, seed=index).mean()
        assert_close(found[f"bertscore_f1/dataloader_idx_{index}"], alone)
