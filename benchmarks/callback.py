"""What BERTScoreCallback adds to the metric's time, with W&B: python -m benchmarks.callback"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader

from benchmarks.data import DEFAULT_FOLDER, read_rows
from benchmarks.speed import reworded
from torchbertscore import BERTScore, collate
from torchbertscore.lightning import BERTScoreCallback


class Module(L.LightningModule):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.bertscore, self.runs = BERTScore(model), 0

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        preds = reworded(batch["prediction"], self.runs)
        self.bertscore.update(preds, batch["reference"], groups=batch["pair"])


class Timed(BERTScoreCallback):
    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        start = time.perf_counter()
        pl_module.bertscore.compute()
        self.computed = time.perf_counter()
        self.metric_seconds = self.computed - start
        super().on_validation_epoch_end(trainer, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        own, metric = time.perf_counter() - self.computed, self.metric_seconds
        pl_module.runs += 1
        print(f"run {pl_module.runs}: {own:.2f} s on top of {metric:.1f} s, {own / metric:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--groups", type=int, help="this many made-up examples, a group each")
    args = parser.parse_args()
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    module = Module(args.model)
    if args.groups:
        texts = (f"example {number} of many" for number in range(args.groups))
        rows = [{"prediction": text, "reference": text, "pair": text} for text in texts]
    else:
        rows = read_rows(args.data, args.pairs)
    loader = DataLoader(rows, 64, collate_fn=collate)
    with tempfile.TemporaryDirectory() as folder:
        logger = WandbLogger(save_dir=folder, offline=True)
        trainer = L.Trainer(
            devices=1, logger=logger, callbacks=[Timed()], enable_progress_bar=False
        )
        for _ in range(2):
            trainer.validate(module, loader, verbose=False)
        logger.experiment.finish()


if __name__ == "__main__":
    main()
