"""Seeded random runs. On every rank, each gives the one-process value or a warning.

The usual set-ups give no warning, and another metric never notices that ours is there.
"""

import random
import warnings
from collections import Counter

import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MetricCollection, SumMetric

from tests.loops import Module, loader, predict, rows
from tests.support import SMALL
from torchbertscore import BERTScore, BERTScoreWarning, Scorer, collate
from torchbertscore.lightning import BERTScoreCallback
from torchbertscore.lightning.tracker import Tracker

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
    """It sums its samples' numbers in another metric, and may save a checkpoint on the way."""

    def __init__(self, metric, way, save_at):
        super().__init__(metric, {"collection": "dict"}.get(way, way))
        self.other, self.sums, self.values, self.save_at = SumMetric(), [], [], save_at
        self.other.persistent(True)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if batch_idx == dataloader_idx + 1:
            self.maybe_save("in a step")
        self.other.update(batch["x"].sum() + 1)
        if self.how:
            super().validation_step(batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.maybe_save("after a step")

    def on_validation_epoch_end(self):
        self.sums.append(float(self.other.compute()))
        self.other.reset()
        if self.how == "by hand":
            self.log_dict(self.bertscore.compute(), sync_dist=True)
            self.bertscore.reset()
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
        if not module.how:  # as if the package were not there
            run.callbacks = [c for c in run.callbacks if not isinstance(c, Tracker)]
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
    count = 1 if way in ("collection", "by hand") else rng.randint(1, 3)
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
    assert [m.sums for m in ours] == [m.sums for m in theirs], draw
    was_cut = any("was resumed" in message for message in said)
    doubts = [message for message in said if "was resumed" not in message]
    assert not (doubts and set(kinds) <= set(USUAL)) and (len(ours) == 2 or not was_cut), draw
    values = ours[0].values + [value for m in ours[1:] for value in m.values[was_cut:]]
    assert values, draw
    for epoch, logged in values if not doubts else ():
        for index, samples in enumerate(each.dataset for each in data):
            preds = [predict(row["pred"], row["refs"], epoch) for row in samples]
            with warnings.catch_warnings(action="ignore"):
                alone = Scorer(SMALL, idf=idf).score(preds, [row["refs"] for row in samples])
            found = logged[key + f"/dataloader_idx_{index}" * (count > 1)]
            assert abs(found - alone.mean()) < 1e-6, draw
    return "warned" if doubts else "cut" if was_cut else "resumed" if len(ours) == 2 else "exact"


def check_all(trainer, devices, runs=30):
    outcomes = Counter(check(trainer, devices, seed) for seed in range(runs))
    assert outcomes["exact"] and outcomes["cut"], outcomes
    return outcomes
