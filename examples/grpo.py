"""GRPO with TRL and BERTScore as the reward: a small chat model learns to word a forecast."""

import argparse
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the libraries are imported

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from trl import GRPOConfig, GRPOTrainer
from weather import make_examples

from torchbertscore import BERTScoreReward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--output", default="outputs/grpo")
args = parser.parse_args()

rows = [
    {
        "prompt": [
            {"role": "system", "content": "Write the forecast."},
            {"role": "user", "content": example["source"]},
        ],
        "reference": example["references"],
    }
    for example in make_examples(200, seed=1)
]
trainer = GRPOTrainer(
    args.model,
    reward_funcs=BERTScoreReward("distilbert-base-uncased", lang="en", rescale_with_baseline=True),
    train_dataset=Dataset.from_list(rows),
    args=GRPOConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=8,  # one prompt's samples make a step
        num_generations=8,
        max_completion_length=20,
        learning_rate=3e-5,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    ),
)
trainer.train()

if trainer.is_world_process_zero():
    key = "rewards/bertscore_f1/mean"
    rewards = [row[key] for row in trainer.state.log_history if key in row]
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="mean reward (rescaled F1)")
    axes.plot(range(1, len(rewards) + 1), rewards, marker=".")
    figure.savefig(f"{args.output}/reward.png")
    quarter = max(1, len(rewards) // 4)
    first, last = (sum(part) / quarter for part in (rewards[:quarter], rewards[-quarter:]))
    print(f"Mean reward: {first:.3f} in the first quarter of the steps, {last:.3f} in the last")
