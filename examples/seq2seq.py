"""A sequence-to-sequence model that generates in validation and logs BERTScore."""

from typing import Any

import lightning as L
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from torchbertscore import BERTScore, hf


class Seq2Seq(L.LightningModule):
    def __init__(
        self,
        name: str,
        bertscore: BERTScore,
        learning_rate: float,
        max_source_length: int,
        max_target_length: int,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="bertscore")
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(name).train()
        self.bertscore = bertscore

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        # Dropout depends on the step alone, so a resumed run repeats an unbroken one.
        torch.manual_seed(hash((self.hparams.seed, self.global_step, self.global_rank)))
        targets = [references[0] for references in batch["references"]]
        labels = self._encode(self.hparams.max_target_length, text_target=targets)
        loss = self.model(
            **self._encode(self.hparams.max_source_length, text=batch["source"]),
            labels=labels.input_ids.masked_fill(labels.attention_mask == 0, -100),
        ).loss
        self.log("train/loss", loss, prog_bar=True, batch_size=len(targets))
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        # `generate` takes texts too. As ids, the sources are cut just as in training.
        limit = self.hparams.max_source_length
        prompts = self.tokenizer(batch["source"], truncation=True, max_length=limit).input_ids
        options = {"batch_size": len(prompts), "max_new_tokens": self.hparams.max_target_length}
        predictions = hf.generate(self.model, self.tokenizer, prompts, **options)
        self.bertscore.update(
            predictions, batch["references"], groups=batch.get("group"), sources=batch["source"]
        )
        self.log_dict(self.bertscore)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)

    def _encode(self, max_length: int, **texts: list[str]) -> Any:
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        return self.tokenizer(**texts, max_length=max_length, **options).to(self.device)
