"""A decoder-only model in Lightning. Only what it generates is scored, not the prompt."""

from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from weather import make_examples

from torchbertscore import BERTScore, collate
from torchbertscore.lightning import BERTScoreCallback


class Forecaster(L.LightningModule):
    def __init__(self, name: str = "distilbert/distilgpt2") -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = AutoModelForCausalLM.from_pretrained(name).train()
        self.bertscore = BERTScore(
            "distilbert-base-uncased", prefix="val/bertscore_", decode_with=self.tokenizer
        )

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        pairs = zip(batch["source"], batch["references"], strict=True)
        texts = [f"{source} => {refs[0]}{self.tokenizer.eos_token}" for source, refs in pairs]
        inputs = self.tokenizer(texts, padding=True, return_tensors="pt").to(self.device)
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        return self.model(**inputs, labels=labels).loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        # Padded on the left, all prompts end in the same column, and one slice removes them.
        prompts = self.tokenizer(
            [f"{source} =>" for source in batch["source"]],
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(self.device)
        pad = self.tokenizer.pad_token_id
        output = self.model.generate(**prompts, max_new_tokens=24, pad_token_id=pad)
        self.bertscore.update(output[:, prompts.input_ids.shape[1] :], batch["references"])

    def on_validation_epoch_end(self) -> None:
        self.print("Worst:", repr(self.bertscore.scores().worst(1).predictions[0]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(
        max_epochs=1,
        devices=1,
        num_sanity_val_steps=0,
        callbacks=[BERTScoreCallback()],
        enable_checkpointing=False,
        logger=False,
    )
    train = DataLoader(make_examples(12, seed=1), 4, collate_fn=collate)
    trainer.fit(Forecaster(), train, DataLoader(make_examples(8, seed=2), 8, collate_fn=collate))
    print(f"F1: {trainer.callback_metrics['val/bertscore_f1']:.6f}")
