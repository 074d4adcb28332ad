"""The time that `compute` spends outside the encoder's products: python -m benchmarks.host

A GPU waits for this work. With an encoder 16 wide and one layer deep, it is nearly all there is.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from benchmarks.data import DEFAULT_FOLDER, read_rows
from torchbertscore import BERTScore


def real_pairs(folder: Path) -> list[tuple[str, str]]:
    """Pairs from several data sets, for their vocabulary. Two numbers make each text distinct."""
    pairs = []
    for name in ("wmt16-da", "wmt17-da", "wmt21-ted-mqm", "systems"):
        for row in read_rows(folder / f"{name}.jsonl"):
            preds = row["predictions"].values() if "predictions" in row else [row["prediction"]]
            refs = row.get("references") or [row["reference"]]
            pairs += [(pred, ref) for pred in preds for ref in refs]
    return [tuple(f"{text} {i // 200} {i % 200}" for text in pair) for i, pair in enumerate(pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--pairs", type=int, default=20_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    preds, refs = zip(*real_pairs(args.data)[: args.pairs], strict=True)
    with tempfile.TemporaryDirectory() as folder:
        AutoTokenizer.from_pretrained("distilbert-base-uncased").save_pretrained(folder)
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        BertModel(BertConfig(num_hidden_layers=1, **shape)).save_pretrained(folder)
        metric = BERTScore(folder, num_layers=1, device="cpu")
        metric(["loads the model"], ["before the timing"])
        for epoch, ending in (("first epoch", ""), ("later epoch", " again")):
            metric.reset()
            for i in range(0, len(preds), 32):
                metric.update([pred + ending for pred in preds[i : i + 32]], refs[i : i + 32])
            gc.collect()
            start = time.process_time()  # of all threads, the tokenizer's included
            metric.compute()
            micros = 1e6 * (time.process_time() - start) / len(preds)
            print(f"{len(preds)} pairs, {epoch}: {micros:.0f} us of CPU time an example")


if __name__ == "__main__":
    main()
