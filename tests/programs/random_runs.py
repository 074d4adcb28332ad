"""Seeded random runs, which must give the one-process value and no warning, on every rank."""

import random

from torch.utils.data import DistributedSampler
from torchmetrics import MetricCollection

from tests.loops import Module, expected, loader
from tests.support import SMALL, assert_close
from torchbertscore import BERTScore, Scorer
from torchbertscore.lightning import BERTScoreCallback


class ByHand(Module):
    def on_validation_epoch_end(self):
        self.log_dict(self.bertscore.compute(), sync_dist=True)
        self.bertscore.reset()

    on_test_epoch_end = on_validation_epoch_end


def check_all(trainer, devices, runs=24):
    for seed in range(runs):
        rng = random.Random(1000 * devices + seed)
        way = ["dict", "view", "callback", "collection", "by hand"][seed % 5]
        loaders = 1 if way in ("collection", "by hand") else rng.randint(1, 3)
        counts, idf = [rng.randint(1, 17) for _ in range(loaders)], rng.random() < 0.5
        data = []
        for index, count in enumerate(counts):
            shuffled = DistributedSampler(range(count), seed=seed) if rng.random() < 0.5 else None
            data.append(loader(count, index, rng.randint(1, 6), sampler=shuffled))
        metric, key = BERTScore(SMALL, idf=idf), "f" if way == "view" else "bertscore_f1"
        if way == "collection":
            metric = MetricCollection({key: BERTScore(SMALL, idf=idf, measure="f1")})
        how = {"dict": "dict", "view": "view", "collection": "dict"}.get(way)
        module = (ByHand if way == "by hand" else Module)(metric, how)
        has_callback = way == "callback" or rng.random() < 0.5
        run = trainer(callbacks=[BERTScoreCallback()] * has_callback, max_epochs=3)
        stage = rng.choice(["fit", "validate", "test"])
        if stage == "fit":
            run.fit(module, loader(4), data)
        else:
            getattr(run, stage)(module, data, verbose=False)
        for index, count in enumerate(counts):
            alone = expected(Scorer(SMALL, idf=idf), count, 2 * (stage == "fit"), index)
            suffix = f"/dataloader_idx_{index}" * (loaders > 1)
            assert_close(run.callback_metrics[key + suffix], alone.mean())
