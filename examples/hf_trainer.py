"""transformers' `Seq2SeqTrainer` with BERTScore, in one process or under `torchrun`."""

import argparse
from typing import Any

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)
from weather import make_examples

from torchbertscore import BERTScore
from torchbertscore.hf import ComputeMetrics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=0, help="train before the evaluation")
epochs = parser.parse_args().epochs

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
train, validation = make_examples(16, seed=1), make_examples(11, seed=2)


def encode(examples: list[dict[str, Any]]) -> list[Any]:
    return [tokenizer(row["source"], text_target=row["references"][0]) for row in examples]


trainer = Seq2SeqTrainer(
    AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
    Seq2SeqTrainingArguments(
        "outputs/hf_trainer",
        num_train_epochs=epochs,
        learning_rate=1e-3,
        per_device_eval_batch_size=6,
        predict_with_generate=True,
        generation_max_length=24,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    ),
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=encode(train),
    eval_dataset=encode(validation),
    processing_class=tokenizer,
)
bertscore = BERTScore("distilbert-base-uncased")
# Without `references`, the labels are decoded. That gives one reference each, and may lose text.
references = [example["references"] for example in validation]
trainer.compute_metrics = ComputeMetrics(trainer, bertscore, references=references)

if epochs:
    trainer.train()
f1 = trainer.evaluate()["eval_bertscore_f1"]
if trainer.is_world_process_zero():
    print(f"F1: {f1:.6f} on {len(bertscore.scores())} examples")
