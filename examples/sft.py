"""TRL's SFTTrainer, with a curve of generated answers: a chat model learns to word a forecast."""

import argparse
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the libraries are imported

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from trl import SFTConfig, SFTTrainer
from weather import make_examples

from torchbertscore import BERTScore, hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--every", type=int, default=8, help="steps between evaluations")
parser.add_argument("--examples", type=int, default=24, help="in the evaluation set")
parser.add_argument("--output", default="outputs/sft")
args = parser.parse_args()


def chats(count: int, seed: int) -> Dataset:
    system = {"role": "system", "content": "Write the forecast."}
    return Dataset.from_list(
        [
            {
                "prompt": [system, {"role": "user", "content": example["source"]}],
                "completion": [{"role": "assistant", "content": example["references"][0]}],
            }
            for example in make_examples(count, seed)
        ]
    )


trainer = SFTTrainer(
    args.model,
    SFTConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=24,
        learning_rate=1e-4,
        eval_strategy="steps",
        eval_steps=args.every,
        eval_on_start=True,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=chats(400, seed=1),
    eval_dataset=chats(args.examples, seed=2),
)
# With report_to="wandb", `worst` and `followed` send tables of examples, which hold their text.
metric = BERTScore("distilbert-base-uncased")
scores = f"{args.output}/scores"
# A forecast is short, so a low limit saves time while the untrained model still rambles.
hf.attach(trainer, metric, max_new_tokens=64, worst=5, followed=5, save_dir=scores)
trainer.train()

if trainer.is_world_process_zero():
    key = "eval_bertscore_f1"
    rows = [row for row in trainer.state.log_history if key in row]
    steps, f1, low, high = (
        [r[k] for r in rows] for k in ("step", key, f"{key}_low", f"{key}_high")
    )
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="F1 of the generated answers")
    axes.plot(steps, f1, marker=".")
    axes.fill_between(steps, low, high, alpha=0.2)
    figure.savefig(f"{args.output}/sft.png")
    for step, value in zip(steps, f1, strict=True):
        print(f"step {step}: F1 {value:.6f}")
    print(f"To read the answers: torchbertscore compare {scores} --report report.html")
