"""`hf.generate` against batches in the data's order, and against continuous batching.

python -m benchmarks.generate
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.data import DEFAULT_FOLDER, column, read_rows
from torchbertscore import hf

Chat = list[dict[str, str]]


def prompts_of(articles: list[str], spread: str, longest: int) -> list[Chat]:
    """The articles' openings, from 10 words to `longest`, in a seeded random order."""
    space = np.geomspace if spread == "log" else np.linspace
    lengths = np.random.default_rng(0).permutation(space(10, longest, len(articles)).astype(int))
    texts = (" ".join(text.split()[:n]) for text, n in zip(articles, lengths, strict=True))
    return [[{"role": "user", "content": f"Summarize this.\n{text}"}] for text in texts]


def in_order(model: Any, tokenizer: Any, chats: list[Chat], size: int, limit: int) -> list[str]:
    answers = []
    for start in range(0, len(chats), size):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats[start : start + size], **options)
        output = model.generate(**inputs, max_new_tokens=limit)[:, inputs.input_ids.shape[1] :]
        answers += tokenizer.batch_decode(output, skip_special_tokens=True)
    return answers


def continuous(model: Any, tokenizer: Any, chats: list[Chat], size: int, limit: int) -> list[str]:
    """With the fastest of three budgets that were tried."""
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    config = transformers.GenerationConfig(
        max_new_tokens=limit, eos_token_id=tokenizer.eos_token_id
    )
    budget = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=256, max_requests_per_batch=size
    )
    outputs = model.generate_batch(ids, config, budget, warmup=False).values()
    return tokenizer.batch_decode([o.generated_tokens for o in outputs], skip_special_tokens=True)


def ours(model: Any, tokenizer: Any, chats: list[Chat], size: int, limit: int) -> list[str]:
    return hf.generate(model, tokenizer, chats, batch_size=size, max_new_tokens=limit)


CONTENDERS: dict[str, Callable[..., list[str]]] = {
    "in the data's order": in_order,
    "hf.generate": ours,
    "continuous batching": continuous,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "summeval-articles.jsonl")
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--longest", type=int, default=300, help="in words")
    parser.add_argument("--spread", choices=["log", "even"], default="log", help="of the lengths")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).float()
    articles = column(read_rows(args.data, args.prompts), "source")
    chats = prompts_of(articles, args.spread, args.longest)
    ours(model, tokenizer, chats[:1], 1, 2)  # to warm up
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    answers = {}
    for _ in range(args.rounds):
        for name, contender in CONTENDERS.items():
            start = time.process_time()
            answers[name] = contender(model, tokenizer, chats, args.batch_size, args.new_tokens)
            seconds[name].append(time.process_time() - start)
    base = next(iter(CONTENDERS))
    for name, times in seconds.items():
        ratio = statistics.median(b / t for b, t in zip(seconds[base], times, strict=True))
        same = sum(a == b for a, b in zip(answers[name], answers[base], strict=True))
        print(
            f"{name}: {statistics.median(times):.1f} s of CPU time, {ratio:.2f} times as fast, "
            f"{same} of {len(chats)} answers the same"
        )


if __name__ == "__main__":
    main()
