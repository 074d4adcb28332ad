"""Whisper learns to name the beeps that it hears, with curves of BERTScore and word error rate."""

import argparse
import random
from typing import Any

import numpy as np
import torch
from torchmetrics.text import WordErrorRate
from transformers import (
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from torchbertscore import BERTScore, hf

RATE = 16000  # samples a second
PITCHES = {"low": 200, "high": 2000}  # in hertz
DURATIONS = {"short": 0.3, "long": 3.0}  # in seconds

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--every", type=int, default=6, help="steps between evaluations")
parser.add_argument("--examples", type=int, default=8, help="in the evaluation set")
args = parser.parse_args()

processor = AutoProcessor.from_pretrained("openai/whisper-tiny", language="en", task="transcribe")
model = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
model.freeze_encoder()


def beeps(count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        pitch, duration = rng.choice(list(PITCHES)), rng.choice(list(DURATIONS))
        time = np.arange(int(RATE * DURATIONS[duration])) / RATE
        sound = np.sin(2 * np.pi * PITCHES[pitch] * rng.uniform(0.9, 1.1) * time)
        row = processor(sound, sampling_rate=RATE, text=f"A {duration} and {pitch} beep.")
        # The model puts the first label, its start token, before the others itself.
        rows.append({"input_features": row["input_features"][0], "labels": row["labels"][1:]})
    return rows


trainer = Seq2SeqTrainer(
    model,
    Seq2SeqTrainingArguments(
        "outputs/speech",
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=2e-4,
        eval_strategy="steps",
        eval_steps=args.every,
        eval_on_start=True,
        generation_max_length=16,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=beeps(48, seed=1),  # all labels are equally long, so the default collator will do
    eval_dataset=beeps(args.examples, seed=2),
    processing_class=processor,
)
# With report_to="wandb", `worst` sends a table of examples, which holds their text.
metric = BERTScore("distilbert-base-uncased")
hf.attach(trainer, metric, extra_metrics={"wer": WordErrorRate()}, worst=5)
trainer.train()

if trainer.is_world_process_zero():
    for row in trainer.state.log_history:
        if "eval_wer" in row:
            print(
                f"step {row['step']}: F1 {row['eval_bertscore_f1']:.6f}, WER {row['eval_wer']:.3f}"
            )
