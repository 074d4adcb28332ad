"""transformers' `Seq2SeqTrainer` with BERTScore and chrF, in one process or under `torchrun`."""

import argparse
from typing import Any

import torch
from torchmetrics.text import CHRFScore
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)
from weather import make_examples

from torchbertscore import BERTScore, hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=0, help="train before the evaluation")
epochs = parser.parse_args().epochs

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")


def rows(count: int, seed: int) -> list[dict[str, Any]]:
    """Without `references`, the labels would be decoded, which gives one reference each."""
    return [
        {
            **tokenizer(example["source"], text_target=example["references"][0]),
            "references": example["references"],
        }
        for example in make_examples(count, seed)
    ]


trainer = Seq2SeqTrainer(
    AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
    Seq2SeqTrainingArguments(
        "outputs/hf_trainer",
        num_train_epochs=epochs,
        learning_rate=1e-3,
        per_device_eval_batch_size=6,
        generation_max_length=24,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    ),
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=rows(16, seed=1),
    eval_dataset=rows(11, seed=2),
    processing_class=tokenizer,
)
# With report_to="wandb", `worst` sends a table of examples, which holds their text.
metric = BERTScore("distilbert-base-uncased")
hf.attach(trainer, metric, extra_metrics={"chrf": CHRFScore()}, worst=5)

if epochs:
    trainer.train()
figures = trainer.evaluate()
if trainer.is_world_process_zero():
    count = figures["eval_bertscore_examples"]
    print(f"F1: {figures['eval_bertscore_f1']:.6f} on {count:.0f} examples")
    print(f"chrF: {figures['eval_chrf']:.6f}")
