"""Us against CTranslate2 and ONNX Runtime, with no cache: python -m benchmarks.engines

Each engine takes the place of our encoder, and tokenizing and matching stay ours. It gets
token-sorted batches of the size that was fastest for it in a trial.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import ctranslate2
import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor

from benchmarks.data import DEFAULT_FOLDER, column, read_rows
from benchmarks.worker import clock
from torchbertscore import Settings
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import (
    MAX_PADDING,
    Span,
    in_batches,
    load_whole_model,
    pad,
    padded_batches,
    unpad,
)
from torchbertscore.encoder.families import LayerNames
from torchbertscore.inputs import check_examples
from torchbertscore.scoring.engine import Engine
from torchbertscore.text.tokenizer import Ids

BATCH_TOKENS = (128, 256, 512, 1024, 2048)

Forward = Callable[[Sequence[Ids]], Tensor]


@dataclass
class Runtime:
    """An engine's forward pass, as an encoder for our scorer."""

    forward: Forward
    batch_tokens: int = BATCH_TOKENS[-1]
    device = torch.device("cpu")
    layers = 1
    causal = False

    def embed(self, texts: Sequence[Ids], batch_tokens: int) -> list[Span]:
        batches = padded_batches([len(text) for text in texts], self.batch_tokens, MAX_PADDING)
        return in_batches(texts, batches, lambda batch: unpad([self.forward(batch)], batch))

    def resident(self, offload: bool) -> nullcontext:
        return nullcontext()

    def tune(self, texts: Sequence[Ids]) -> None:
        """Take the batch size with the most tokens a second, on copies of a typical text."""
        text = sorted(texts, key=len)[len(texts) // 2]

        def seconds_a_text(batch_tokens: int) -> float:
            batch = [text] * max(1, batch_tokens // len(text))
            return min(timed(partial(self.forward, batch))[0] for _ in range(2)) / len(batch)

        self.batch_tokens = min(BATCH_TOKENS, key=seconds_a_text)


def with_ctranslate2(model: Any, tokenizer: Any, folder: Path, dtype: str, threads: int) -> Forward:
    if not (folder / "converted").exists():
        model.save_pretrained(folder / "cut")
        tokenizer.save_pretrained(folder / "cut")
        converter = ctranslate2.converters.TransformersConverter(str(folder / "cut"))
        converter.convert(str(folder / "converted"))
    encoder = ctranslate2.Encoder(
        str(folder / "converted"), compute_type=dtype, intra_threads=threads
    )

    def forward(texts: Sequence[Ids]) -> Tensor:
        output = encoder.forward_batch([text.tolist() for text in texts])
        return torch.from_numpy(np.array(output.last_hidden_state))

    return forward


def with_onnxruntime(
    model: Any, names: LayerNames, folder: Path, dtype: str, threads: int
) -> Forward:
    path = folder / "float32.onnx"
    if not path.exists():
        onnx.save(fused_graph(model, names), path)
    if dtype == "int8":
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, path := folder / "int8.onnx", extra_options=types)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def forward(texts: Sequence[Ids]) -> Tensor:
        ids = pad(texts, model.config.pad_token_id, Runtime.device)["input_ids"]
        lengths = np.array([len(text) for text in texts], np.int32)
        inputs = {"embedded": model.embeddings(ids).numpy(), "lengths": lengths}
        return torch.from_numpy(session.run(None, inputs)[0])

    return forward


def fused_graph(model: Any, names: LayerNames) -> onnx.ModelProto:
    """The layers in ONNX Runtime's fused operators, which its optimizer aims at in an export."""
    helper, nodes, constants = onnx.helper, [], []

    def node(kind: str, *inputs: str | Tensor, **attributes: Any) -> str:
        named = []
        for value in inputs:
            if isinstance(value, Tensor):
                name = f"constant{len(constants)}"
                constants.append(onnx.numpy_helper.from_array(value.contiguous().numpy(), name))
            named.append(name if isinstance(value, Tensor) else value)
        domain, output = "" if kind == "MatMul" else "com.microsoft", f"node{len(nodes)}"
        nodes.append(helper.make_node(kind, named, [output], output, domain=domain, **attributes))
        return output

    def add_and_norm(x: str, linear: Any, residual: str, norm: Any) -> str:
        inputs = (node("MatMul", x, linear.weight.T), residual, norm.weight, norm.bias, linear.bias)
        return node("SkipLayerNormalization", *inputs, epsilon=norm.eps)

    hidden, heads = "embedded", model.config.num_attention_heads
    for layer in model.get_submodule(names.stack):
        *qkv, out, first_norm, up, down, second_norm = map(layer.get_submodule, names[1:-1])
        weight, bias = torch.cat([p.weight for p in qkv]).T, torch.cat([p.bias for p in qkv])
        context = node("Attention", hidden, weight, bias, "lengths", num_heads=heads)
        hidden = add_and_norm(context, out, hidden, first_norm)
        inner = node("BiasGelu", node("MatMul", hidden, up.weight.T), up.bias)
        hidden = add_and_norm(inner, down, hidden, second_norm)
    shape = ["texts", "tokens", model.config.hidden_size]
    embedded, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name in ("embedded", hidden)
    )
    lengths = helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, ["texts"])
    graph = helper.make_graph(nodes, "encoder", [embedded, lengths], [last], constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = clock()
    result = work()
    return clock() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    parser.add_argument("--pairs", type=int, default=240)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int8"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(args.threads)
    rows = read_rows(args.data, args.pairs)
    texts = column(rows, "prediction"), column(rows, "reference")
    examples, ours = (
        check_examples(*texts),
        partial(Settings, args.model, device="cpu", cache_bytes=0),
    )

    def f1_by(scorer: Engine) -> np.ndarray:
        return scorer.score_layers(examples, Ranks()).values[:, -1, 2]

    exact = Engine(ours(encoder_dtype="float32"))
    files, expected = exact.files, f1_by(exact)
    distinct = [tokens.ids for tokens in exact.tokenizer(list({*texts[0], *texts[1]}))]
    model = load_whole_model(files, exact.settings.num_layers)
    tokens = sum(map(len, distinct))
    print(f"{args.model}, {len(rows)} pairs, {tokens} tokens, {args.threads} threads")
    with tempfile.TemporaryDirectory() as folder:
        engines = {
            "CTranslate2": partial(with_ctranslate2, model, files.tokenizer),
            "ONNX Runtime": partial(with_onnxruntime, model, files.family.bert_layer),
        }
        for dtype in args.dtypes:
            scorers = {"Ours": Engine(ours(encoder_dtype=dtype))}
            scorers["Ours"].score_layers(examples.select(range(16)), Ranks())
            for name, build in engines.items():
                engine = Runtime(build(Path(folder), dtype, args.threads))
                engine.tune(distinct)
                label = f"{name}, batches of {engine.batch_tokens} tokens"
                scorers[label] = Engine.with_own_model(exact.settings, exact.tokenizer, engine)
            runs = [
                {name: timed(partial(f1_by, scorer)) for name, scorer in scorers.items()}
                for _ in range(args.runs)
            ]
            for name in scorers:
                rate = tokens / statistics.median(run[name][0] for run in runs)
                ratios = sorted(run[name][0] / run["Ours"][0] for run in runs)
                error = np.abs(runs[0][name][1] - expected).max()
                print(
                    f"{dtype} | {name} | {rate:,.0f} tokens a second | we are "
                    f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}) | "
                    f"F1 within {error:.1e}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
