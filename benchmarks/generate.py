"""A whole evaluation with `hf.attach`, against `predict_with_generate` and bert-score.

t5-small translates English sentences into German, and both trainers also compute the loss. The
data have no German side, so another English wording of each sentence stands in for its reference:
it tells the answer's length about as well, and costs about as much to score.

python -m benchmarks.generate
"""

import argparse
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from bert_score import BERTScorer

from benchmarks.data import DEFAULT_FOLDER, rows_of
from benchmarks.timing import by_turns, show
from torchbertscore import BERTScore, BERTScoreWarning, hf

MODEL, ENCODER = "google-t5/t5-small", "distilbert-base-uncased"
TASK = "translate English to German: "

Evaluation = Callable[[], list[str]]  # runs the trainer's evaluation, and gives the answers


def ours(trainer: Any) -> Evaluation:
    metric = hf.attach(trainer, BERTScore(ENCODER))
    metric.engine.load()  # before the timing, as bert-score's constructor does

    def evaluate() -> list[str]:
        trainer.evaluate()
        return list(metric.scores().predictions)

    return evaluate


def theirs(trainer: Any, references: list[str]) -> Evaluation:
    scorer, tokenizer = BERTScorer(ENCODER, device=trainer.args.device), trainer.processing_class
    answers: list[str] = []

    def compute_metrics(output: Any) -> dict[str, float]:
        ids = np.maximum(output.predictions, 0)  # the trainer pads with -100
        answers[:] = tokenizer.batch_decode(ids, skip_special_tokens=True)
        # bert-score fails on an empty text.
        return {"f1": float(scorer.score([text or "." for text in answers], references)[2].mean())}

    def evaluate() -> list[str]:
        trainer.evaluate()
        return answers

    trainer.compute_metrics, trainer.args.predict_with_generate = compute_metrics, True
    return evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--sentences", type=int, default=196)
    parser.add_argument("--max-length", type=int, default=128, help="of an answer, in tokens")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    warnings.simplefilter("ignore", BERTScoreWarning)  # the answers are not in English
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    pairs = rows_of("wmt16-da", args.data, args.sentences)
    references = [pair["prediction"] for pair in pairs]
    rows = [
        {**tokenizer(TASK + pair["reference"], text_target=text), "references": [text]}
        for pair, text in zip(pairs, references, strict=True)
    ]
    steps = [0]  # of the evaluation that is running

    def count_step(module: Any, _: Any, keywords: dict[str, Any]) -> None:
        steps[0] += "labels" not in keywords

    model.register_forward_pre_hook(count_step, with_kwargs=True)

    def counted(evaluate: Evaluation) -> Callable[[int], tuple[list[str], int]]:
        def run(_: int) -> tuple[list[str], int]:
            steps[0] = 0
            return evaluate(), steps[0]

        return run

    with tempfile.TemporaryDirectory() as folder:

        def trainer() -> Any:
            made = transformers.Seq2SeqTrainer(
                model,
                transformers.Seq2SeqTrainingArguments(
                    folder,
                    generation_max_length=args.max_length,
                    report_to="none",
                    disable_tqdm=True,
                    dataloader_pin_memory=False,
                ),
                data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
                eval_dataset=rows,
                processing_class=tokenizer,
            )
            made.remove_callback(transformers.PrinterCallback)
            return made

        contenders = {"ours": ours(trainer()), "theirs": theirs(trainer(), references)}
        own, other = by_turns({k: counted(v) for k, v in contenders.items()}, args.runs).values()
    (answers, own_steps), (expected, other_steps) = own.result, other.result
    same = sum(a.strip() == b.strip() for a, b in zip(answers, expected, strict=True))
    work = "a whole evaluation, over predict_with_generate and bert-score"
    show(work, own.seconds, other.seconds, f"{same} of {len(rows)} answers are the same")
    print(f"{other_steps / own_steps:5.2f}  its decoding steps: {own_steps} against {other_steps}")


if __name__ == "__main__":
    main()
