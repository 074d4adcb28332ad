"""A small LightningModule whose predictions get better, then worse."""

import csv

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint
from torch.utils.data import DataLoader

from tests.support import SMALL, corpus
from torchbertscore import BERTScore, collate

QUIET = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "logger": False,
}


def rows(count, seed=0):
    pairs = enumerate(zip(*corpus(count, seed), strict=True))
    return [{"pred": p, "refs": r, "group": "ab"[i % 2], "x": float(i)} for i, (p, r) in pairs]


def loader(count, seed=0, batch_size=4, **options):
    return DataLoader(rows(count, seed), batch_size, collate_fn=collate, **options)


def predict(pred, refs, epoch):
    return {1: refs[0], 2: f"{refs[0]} {pred}"}.get(epoch, pred)


def expected(scorer, count, epoch=0, seed=0):
    preds, refs = corpus(count, seed)
    return scorer.score([predict(p, r, epoch) for p, r in zip(preds, refs, strict=True)], refs)


def fit(module, *callbacks, epochs=3, validation=None, resume=None, **options):
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    options = QUIET | {"enable_checkpointing": saves} | options
    trainer = L.Trainer(max_epochs=epochs, callbacks=list(callbacks), **options)
    trainer.fit(module, loader(8), validation or loader(10), ckpt_path=resume)
    return trainer


def logged(logger, key):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [float(row[key]) for row in csv.DictReader(file) if row.get(key)]


class Steps:
    def __init__(self, metric=None, log=None):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.bertscore = BERTScore(SMALL) if metric is None else metric
        self.how = log

    def training_step(self, batch, batch_idx):
        return self.net(batch["x"][:, None].to(self.dtype)).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pairs = zip(batch["pred"], batch["refs"], strict=True)
        preds = [predict(pred, refs, self.current_epoch) for pred, refs in pairs]
        self.bertscore.update(preds, batch["refs"], groups=batch["group"])
        if self.how == "dict":
            self.log_dict(self.bertscore)
        elif self.how == "view":
            self.log("f", self.bertscore.f1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.validation_step(batch, batch_idx, dataloader_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Module(Steps, L.LightningModule):
    pass


class Summarizer(Module):
    """Its summaries are true to their sources in the second epoch alone."""

    TOWNS = ("Leeds", "Porto", "Graz", "Lyon", "Turin")

    @classmethod
    def texts(cls, rows, epoch):
        towns = [cls.TOWNS[int(row)] for row in rows]
        said = "Officials in {} shut the crossing." if epoch == 1 else "The bridge in {} is open."
        source = "It rained all week. The council of {} closed the old bridge. Ferries still run."
        return {
            "preds": list(map(said.format, towns)),
            "target": [f"The bridge in {town} is closed." for town in towns],
            "sources": list(map(source.format, towns)),
        }

    def validation_step(self, batch, batch_idx):
        self.bertscore.update(**self.texts(batch["x"], self.current_epoch))
        self.log_dict(self.bertscore)
