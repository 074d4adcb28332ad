"""Seeded random runs. On every rank, each gives the one-process value or a warning.

The usual set-ups give no warning. Another metric counts each batch once, also after a resume.
"""

import random
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import MetricCollection, SumMetric

from tests.loops import Module, expected, loader, predict, rows
from tests.support import SMALL
from torchbertscore import BERTScore, BERTScoreWarning, Scorer, collate
from torchbertscore.lightning import BERTScoreCallback

USUAL = ("injected", "shuffled", "replicas")
UNUSUAL = ("own collate", "reversed", "sorted", "drop last", "own order")
COLLATES = {
    "own collate": lambda samples: collate(samples),
    "reversed": lambda samples: collate(samples[::-1]),
    "sorted": lambda samples: collate(sorted(samples, key=lambda sample: sample["pred"])),
}


class OwnOrder(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Drawn(Module):
    """It sums its batches' numbers in another metric, and may save a checkpoint on the way."""

    def __init__(self, metric, way, save_at):
        super().__init__(metric, {"collection": "dict"}.get(way, way))
        self.other, self.sums, self.values, self.save_at = SumMetric(), [], [], save_at
        self.other.persistent(True)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if batch_idx == dataloader_idx + 1:
            self.maybe_save("in a step")
        self.other.update(1 + batch_idx + 100 * dataloader_idx)
        if self.how:
            super().validation_step(batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.maybe_save("after a step")

    def on_validation_epoch_end(self):
        self.sums.append(float(self.other.compute()))
        self.other.reset()
        if self.how == "by hand":
            self.log_dict(self.bertscore.compute(), sync_dist=True)
        self.maybe_save("at the end")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.values.append((self.current_epoch, dict(self.trainer.callback_metrics)))

    def maybe_save(self, moment):
        if moment == self.save_at and not self.trainer.sanity_checking:
            self.trainer.save_checkpoint("drawn.ckpt")
            self.save_at = "done"

    on_test_epoch_end, on_test_end = on_validation_epoch_end, on_validation_end


def draw_loader(rng, kind, seed, devices):
    pool = rows(17, seed)[: rng.choice([1, 3, 17])]
    texts = rng.choices(pool, k=17) if len(pool) < 17 else pool
    samples = [row | {"x": float(k)} for k, row in enumerate(texts[: rng.randint(devices, 17)])]
    sampler = None
    if kind == "replicas":
        sampler = DistributedSampler(samples, 1, 0)
    elif kind in ("shuffled", "drop last", "own order") and devices > 1:
        make = OwnOrder if kind == "own order" else DistributedSampler
        sampler = make(samples, seed=seed, drop_last=kind == "drop last")
    options = {"sampler": sampler, "collate_fn": COLLATES.get(kind, collate)}
    return DataLoader(samples, rng.randint(1, 6), **options)


def play(trainer, stage, data, make_module, callbacks):
    """The module of the whole run, and that of the one resumed from its checkpoint."""

    def start(save_at, **options):
        run, module = trainer(callbacks=callbacks(), max_epochs=2), make_module(save_at)
        if stage in ("validate", "test"):
            getattr(run, stage)(module, data, verbose=False)
        else:
            run.fit(module, loader(4), data, **options)
        return module

    first = start(stage)
    return [first, start(None, ckpt_path="drawn.ckpt")] if first.save_at == "done" else [first]


def check(trainer, devices, seed):
    rng = random.Random(1000 * devices + seed)
    way = ["dict", "view", "callback", "collection", "by hand"][seed % 5]
    count = 1 if way == "by hand" else rng.randint(1, 3)
    kinds = rng.choices(USUAL if seed % 2 else USUAL + UNUSUAL * 2, k=count)
    data = [draw_loader(rng, kind, index, devices) for index, kind in enumerate(kinds)]
    stage = rng.choice(["fit", "validate", "test", "in a step", "after a step", "at the end"])
    idf, is_persistent, has_callback = (rng.random() < 0.5 for _ in range(3))
    key = "f" if way == "view" else "bertscore_f1"

    def scored(save_at):
        metric = BERTScore(SMALL, idf=idf, measure="f1" if way == "collection" else None)
        metric.persistent(is_persistent)
        return Drawn(
            MetricCollection({key: metric}) if way == "collection" else metric, way, save_at
        )

    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", ".*texts in")
        callbacks = has_callback or way == "callback"
        ours = play(trainer, stage, data, scored, lambda: [BERTScoreCallback()] * callbacks)
    said = [str(w.message) for w in caught if w.category is BERTScoreWarning]
    theirs = play(trainer, stage, data, lambda at: Drawn(torch.nn.Identity(), None, at), list)
    draw = f"seed {seed}: {way}, {kinds}, {stage}: {said}"
    assert ours[0].sums == theirs[0].sums, draw
    for resumed, without_us in zip(ours[1:], theirs[1:], strict=True):
        is_whole = set(resumed.sums) == {theirs[0].sums[-1]}
        # Resumed after a step, Lightning skips the validation, and pools its state with the next.
        assert is_whole or (stage == "after a step" and resumed.sums == without_us.sums), draw
    assert not (said and set(kinds) <= set(USUAL)), draw
    values = [value for module in ours for value in module.values]
    assert values, draw
    for epoch, logged in values if not said else ():
        for index, samples in enumerate(each.dataset for each in data):
            preds = [predict(row["pred"], row["refs"], epoch) for row in samples]
            with warnings.catch_warnings(action="ignore"):
                alone = Scorer(SMALL, idf=idf).score(preds, [row["refs"] for row in samples])
            found = logged[key + f"/dataloader_idx_{index}" * (count > 1)]
            assert abs(found - alone.mean()) < 1e-6, draw
    return "warned" if said else "resumed" if len(ours) == 2 else "exact"


def check_plain_loop(devices, seed):
    """With no Trainer and no ids: each rank's own rows, or all ranks' rows gathered."""
    from accelerate.data_loader import BatchSamplerShard

    rng, rank = random.Random(1000 * devices + seed), dist.get_rank()
    samples, size = rows(rng.randint(1, 17), seed), rng.randint(1, 6)
    batches, gathers = [], rng.random() < 0.3
    for other in range(devices):
        if seed % 2:
            sampler = DistributedSampler(samples, devices, other, seed=seed)
            batches.append(list(BatchSampler(sampler, size, drop_last=False)))
        else:
            whole = BatchSampler(range(len(samples)), size, drop_last=False)
            batches.append(list(BatchSamplerShard(whole, devices, other)))
    steps = batches[rank]
    if gathers:  # as `gather_for_metrics` does, which cuts the padding
        steps = [list(dict.fromkeys(k for part in batches for step in part for k in step))]
    metric = BERTScore(SMALL)
    for step in steps:
        metric.update([samples[k]["pred"] for k in step], [samples[k]["refs"] for k in step])
    found, alone = metric.scores(), expected(Scorer(SMALL), len(samples), seed=seed)
    assert len(found) == len(samples) and abs(found.mean() - alone.mean()) < 1e-6, seed


def check_all(trainer, devices, runs=30):
    outcomes = Counter(check(trainer, devices, seed) for seed in range(runs))
    assert outcomes["exact"] and outcomes["resumed"], outcomes
    for seed in range(runs if devices > 1 else 0):
        check_plain_loop(devices, seed)
    return outcomes
