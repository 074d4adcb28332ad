"""Evaluating a chat model in Lightning. W&B's table shows each prompt, answer and reference."""

import argparse
from typing import Any

import lightning as L
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from weather import make_examples

from torchbertscore import BERTScore, collate, hf
from torchbertscore.lightning import BERTScoreCallback


class Forecaster(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).float()
        self.bertscore = BERTScore("distilbert-base-uncased", prefix="val/bertscore_")

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        answers = hf.generate(self.model, self.tokenizer, batch["prompt"], max_new_tokens=24)
        self.bertscore.update(answers, batch["references"], sources=batch["prompt"])


def as_chat(example: dict[str, Any]) -> dict[str, Any]:
    question = f"Write this weather forecast as one sentence.\n{example['source']}"
    return {"prompt": [{"role": "user", "content": question}], "references": example["references"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=8)
    parser.add_argument("--online", action="store_true", help="upload the run to W&B")
    args = parser.parse_args()

    logger = WandbLogger(project="torchbertscore", save_dir="outputs", offline=not args.online)
    callback = BERTScoreCallback(worst=5, followed=5)  # these tables hold the examples' text
    trainer = L.Trainer(devices=1, logger=logger, callbacks=[callback])
    rows = [as_chat(example) for example in make_examples(args.examples, seed=2)]
    trainer.validate(Forecaster(args.model), DataLoader(rows, 8, collate_fn=collate))
    print(f"F1: {trainer.callback_metrics['val/bertscore_f1']:.6f}")
    logger.experiment.finish()
