"""Trainers that are made before the metric is imported, under both spellings of Lightning."""

import logging
import sys
import warnings

import lightning as L
import pytorch_lightning as pl
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

said = []
for name in ("lightning.fabric.utilities.registry", "lightning_fabric.utilities.registry"):
    logging.getLogger(name).addFilter(said.append)
options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "max_steps": 1}
plain, *early = (package.Trainer(**options) for package in (L, L, pl))
plain.fit(BoringModel())
plain.save_checkpoint("plain.ckpt")
assert not said and "BERTScore" not in str([plain.callbacks, torch.load("plain.ckpt")])
loaded = [
    name for name in sys.modules if name.startswith("torchbertscore.") and name.count(".") > 1
]
assert [name for name in loaded if "__file__" in vars(sys.modules[name])] == [
    "torchbertscore.lightning.hook"
]

from tests.loops import Module, Steps, expected, loader  # noqa: E402
from tests.support import SMALL, assert_close  # noqa: E402
from torchbertscore import BERTScoreWarning, Scorer  # noqa: E402

warnings.simplefilter("error", BERTScoreWarning)
for trainer, kind in zip(
    early, [Module, type("Old", (Steps, pl.LightningModule), {})], strict=True
):
    trainer.validate(kind(log="dict"), [loader(10), loader(5, seed=1)], verbose=False)
    found = trainer.callback_metrics["bertscore_f1/dataloader_idx_1"]
    assert_close(found, expected(Scorer(SMALL), 5, seed=1).mean())
print("passed")
