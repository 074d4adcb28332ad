"""Our encoder against CTranslate2, ONNX Runtime and OpenVINO, with no cache.

Each engine takes the place of our encoder, and tokenizing and matching stay ours. It gets
token-sorted batches of the size that was fastest for it in a trial.
"""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed import Setup, against
from benchmarks.timing import by_turns, clock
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

BATCH_TOKENS = (256, 512, 1024, 2048)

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
            start = clock()
            self.forward(batch)
            return (clock() - start) / len(batch)

        self.forward([text])  # warms it up
        self.batch_tokens = min(BATCH_TOKENS, key=seconds_a_text)


def with_ctranslate2(model: Any, tokenizer: Any, folder: Path, dtype: str, threads: int) -> Forward:
    import ctranslate2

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
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    onnxruntime.disable_telemetry_events()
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


def with_openvino(model: Any, folder: Path, dtype: str, threads: int) -> Forward:
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("uninstall openvino-telemetry, which would report on this run")
    import openvino

    class LastLayer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    def inputs(texts: Sequence[Ids]) -> list[Tensor]:
        return list(pad(texts, model.config.pad_token_id, Runtime.device).values())

    example = inputs(
        [np.arange(5, 14), np.arange(5, 9)]
    )  # with padding, so that the mask is traced
    converted = openvino.convert_model(LastLayer().eval(), example_input=tuple(example))
    # Left alone, it takes bfloat16 where the CPU has that.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(converted, "CPU", options)
    return lambda texts: torch.from_numpy(compiled([part.numpy() for part in inputs(texts)])[0])


def fused_graph(model: Any, names: LayerNames) -> Any:
    """The layers in ONNX Runtime's fused operators, which its optimizer aims at in an export."""
    import onnx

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


def compare(setup: Setup) -> None:
    args, examples = setup.args, check_examples(*setup.pairs(setup.args.pairs // 2))

    def f1_by(scorer: Engine, run: int) -> np.ndarray:
        return scorer.score_layers(examples, Ranks()).values[:, -1, 2]

    def ours(dtype: str) -> Engine:
        options = {"device": "cpu", "encoder_dtype": dtype, "long_text": "truncate"}
        scorer = Engine(Settings(setup.model, num_layers=setup.layers, cache_bytes=0, **options))
        scorer.score_layers(examples.select(range(min(16, len(examples)))), Ranks())
        return scorer

    exact = ours("float32")
    texts = [tokens.ids for tokens in exact.tokenizer(examples.predictions)]
    files, model = exact.files, load_whole_model(exact.files, setup.layers)
    builders = {
        "ctranslate2": partial(with_ctranslate2, model, files.tokenizer),
        "onnxruntime": partial(with_onnxruntime, model, files.family.bert_layer),
        "openvino": partial(with_openvino, model),
    }
    for name in list(builders):
        if importlib.util.find_spec(name) is None:
            print(f"{name} is left out, since it is not installed; `make benchmark` installs it")
            del builders[name]
    # Both multiply with Microsoft's MLAS, which asks the CPU itself what it has.
    for name in ("onnxruntime", "openvino") if args.avx2 else ():
        if builders.pop(name, None):
            print(f"{name} is left out, since no variable caps it; see benchmarks/hide_avx512.c")
    # OpenVINO's int8 would need NNCF and data to calibrate on.
    for own, dtype, skipped in (("float32", "float32", ""), ("fastest", "int8", "openvino")):
        scorers = {"ours": ours(own)}
        for name in filter(skipped.__ne__, builders):
            runtime = Runtime(builders[name](setup.folder, dtype, args.threads))
            runtime.tune(texts)
            scorers[name] = Engine.with_own_model(exact.settings, exact.tokenizer, runtime)
        found = by_turns({name: partial(f1_by, s) for name, s in scorers.items()}, args.runs)
        timed, used = found.pop("ours"), scorers["ours"].embedder.encoder.plan.dtype
        for place, name in enumerate(sorted(found, key=lambda name: median(found[name].seconds))):
            other = f"{name}'s {dtype}" + (", the fastest other" if place == 0 else "")
            against(f"{own} ({used}) over {other}", timed, found[name])
