from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.internals import encoder as internals
from tests.internals.encoder import (
    BOUNDS,
    FAMILIES,
    Family,
    HalfLinear,
    Int8Linear,
    Linear,
    Moments,
    PairedLinear,
    Plan,
    convert,
    has_kernel,
    kernel_fault,
    model_of,
    planned_dtype,
)
from tests.support import DISTILBERT, SMALL, assert_close, corpus, sentences
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScoreWarning, Scorer

pytestmark = pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.slow
def test_each_dtype_keeps_its_bound_on_any_batching(dtype):
    preds, refs = sentences(16, 0), sentences(16, 1)
    exact = Scorer(DISTILBERT).score(preds, refs)
    scores = Scorer(DISTILBERT, encoder_dtype=dtype, cache_bytes=0)
    together = scores.score(preds, refs)
    assert f"dtype:{dtype}" in together.signature
    assert 0 < (together.f1 - exact.f1).abs().max() < BOUNDS[dtype]
    assert_close(scores.score(preds[:2], refs[:2]).f1, together.f1[:2], BOUNDS[dtype])


def test_float16_keeps_its_bound_on_short_texts_where_plain_rounding_does_not():
    words = ["more", "Probably", "Rather", "even", "so", "well", "just", "enough", "yet"]
    texts = [".", *(f"{word}{end}" for word in words for end in ("", ".", "?", " too.", " more."))]
    exact, paired, plain = (
        Scorer(DISTILBERT, encoder_dtype=dtype).pairwise(texts, texts).f1
        for dtype in ("float32", "float16", "float16-plain")
    )
    assert_close(paired, exact, 1e-5)
    assert (plain - exact).abs().max() > BOUNDS["float16"]


@pytest.mark.parametrize("trained_in", [torch.float32, torch.float16])
def test_pairs_of_float16_multiply_like_float32(trained_in):
    x, weight = torch.randn(2, 24, 64, generator=torch.Generator().manual_seed(0))
    weight = weight.div(8).to(trained_in).float()
    layer = PairedLinear(weight, x[:, 0], native=False)
    assert_close(layer(x[None])[0], x.double() @ weight.double().T + x[:, 0], 1e-5)
    stored = sum(tensor.nbytes for tensor in layer.buffers() if tensor.ndim == 2)
    assert stored == weight.to(trained_in).nbytes


@pytest.mark.parametrize("name", MODELS)
def test_every_family_runs_in_every_dtype(name, tmp_path):
    save_tiny(name, tmp_path)
    texts = sentences(4, 0), sentences(4, 1)
    exact = Scorer(tmp_path, num_layers=2).score(*texts)
    for dtype, kind, tolerance in (
        ("float16", PairedLinear, 1e-5),
        ("bfloat16", HalfLinear, 0.01),
        ("int8", Int8Linear, 0.01),
    ):
        scorer = Scorer(tmp_path, num_layers=2, encoder_dtype=dtype)
        assert_close(scorer.score(*texts), exact, tolerance)
        kinds = set(map(type, model_of(scorer).modules()))
        assert kind in kinds or name == "squeezebert"  # which has only convolutions


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_each_kernel_of_this_cpu_passes_its_check_and_equals_the_plain_path(dtype):
    """It fails when one of torch's private operators moves, where users only lose speed."""
    if not internals.cpu_has_instructions_for(dtype):
        pytest.skip(f"this CPU has no instructions for {dtype}")
    assert kernel_fault(dtype, CPU) is None
    x, weight = torch.randn(2, 24, 64, generator=torch.Generator().manual_seed(0))
    results = []
    for native in (False, True):
        model = torch.nn.Sequential(Linear(weight / 8, x[:, 0].clone()))
        convert(model, Plan(dtype=dtype, native=native), True, partial(model, x))
        results.append(torch.stack([model[0](x), model[0](x, gelu=True)]))
    assert type(model[0]) is not Linear
    torch.testing.assert_close(
        *results, **({"atol": 0.02, "rtol": 0} if dtype == "bfloat16" else {})
    )


@pytest.mark.parametrize("fault", [lambda x: x * 1.001, None], ids=["wrong", "raises"])
def test_a_kernel_that_fails_its_check_is_not_used(fault, tmp_path, monkeypatch):
    save_tiny("bert", tmp_path)
    expected = Scorer(tmp_path, num_layers=2).score(*corpus(4))
    internals.as_in_a_new_process(monkeypatch)
    internals.pretend_cpu(monkeypatch, ["avx2"])
    internals.spoil_cpu_kernel(monkeypatch, fault)
    scorer = Scorer(tmp_path, num_layers=2)
    with pytest.warns(BERTScoreWarning, match="the CPU's float32 kernel (gave|raised)"):
        assert_close(scorer.score(*corpus(4)), expected)
    assert type(model_of(scorer).layers[0].up) is Linear


@pytest.mark.parametrize("flushes", [False, True])
def test_the_check_of_paired_float16_notices_flushed_denormals(flushes, monkeypatch):
    def mm(a, b, out_dtype):  # stands in for the CUDA kernel
        smallest = torch.finfo(torch.float16).tiny if flushes else 0
        a, b = (x.masked_fill(x.abs() < smallest, 0).to(out_dtype) for x in (a, b))
        return a @ b

    monkeypatch.setattr(torch, "mm", mm)
    internals.as_in_a_new_process(monkeypatch)
    assert kernel_fault("float16", CPU) == ("gave a wrong product" if flushes else None)


def test_a_full_device_does_not_change_the_choice(monkeypatch):
    def mm(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch, "mm", mm)
    internals.as_in_a_new_process(monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        kernel_fault("float16", CPU)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpus_half_kernel_sees_few_shapes_however_many_pack_sizes(dtype, monkeypatch):
    x = torch.randn(1, 300, 16, generator=torch.Generator().manual_seed(0))
    layer = HalfLinear(x[0, :8], x[0, 8, :8], Moments(), dtype, True, True)
    whole = torch.nn.functional.linear(x.to(dtype), layer.weight, layer.bias)
    shapes, linear = set(), torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, *rest: shapes.add(x.shape) or linear(x, *rest)
    )
    for tokens in range(1, 301):
        torch.testing.assert_close(layer(x[:, :tokens]), whole[:, :tokens])
    assert len(shapes) == 43


def test_bfloat16_centres_a_steady_outlier_but_not_a_channel_with_rare_spikes():
    x = torch.randn(400, 64, generator=torch.Generator().manual_seed(0))
    x[:, 0] += 1000
    x[:4, 1] = 20_000
    moments, weight = Moments(), torch.zeros(2, 64)
    moments(None, (x,))
    weight[0, 0] = weight[1, 1] = 1
    bias = torch.tensor([-1000.0, 0.0])
    layer = HalfLinear(weight, bias, moments, torch.bfloat16, native=False, stays_half=False)
    assert_close(layer(x[4:]), x[4:, :2] + bias, 0.03)


@pytest.mark.parametrize("native", {False, has_kernel("int8", CPU)})
def test_int8_is_right_in_every_row_of_a_long_batch(native):
    x = torch.randn(5, 450, 64, generator=torch.Generator().manual_seed(0))
    moments = Moments()
    moments(None, (x,))
    layer = Int8Linear(x[0, :24] / 8, x[1, 0, :24], moments, native)
    assert_close(layer(x), x @ x[0, :24].T / 8 + x[1, 0, :24], 0.1)


@pytest.mark.parametrize("dtype", ["float16", "float16-plain"])
def test_an_overflow_is_redone_in_float32(dtype, tmp_path):
    save_tiny("bert", tmp_path)
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    weights["encoder.layer.0.intermediate.dense.weight"] *= 1e5
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    exact, half = (Scorer(tmp_path, num_layers=2, encoder_dtype=d) for d in ("float32", dtype))
    preds, refs = sentences(5, 0), sentences(5, 1)
    for texts in (preds, preds, preds[::-1]):  # then cached scores, then cached references
        assert_close(half.score(texts, refs), exact.score(texts, refs))
    assert any(rows.isnan().any() for rows in internals.cached_embeddings(half))
    assert_close(half.pairwise(preds, refs), exact.pairwise(preds, refs))
    assert half.align(preds[0], refs[0]).f1 == pytest.approx(exact.align(preds[0], refs[0]).f1)


@pytest.mark.parametrize(
    ("flags", "right", "width", "expected"),
    [
        ([], True, 768, "float32"),
        (["avx2"], True, 768, "int8"),
        (["avx2"], False, 768, "float32"),
        (["avx2"], True, 384, "float32"),
        (["avx2", "avx512_bf16"], True, 768, "int8"),
        (["avx2", "avx512_bf16", "amx_bf16"], True, 1024, "bfloat16"),
    ],
)
def test_fastest_goes_by_the_hardware_and_the_kernels_result(
    monkeypatch, flags, right, width, expected
):
    internals.pretend_cpu(monkeypatch, flags, right)
    assert planned_dtype("fastest", CPU, FAMILIES["roberta"], width) == expected
    assert planned_dtype("fastest", CPU, Family(), width) == "float32"
    assert planned_dtype("auto", CPU, FAMILIES["roberta"], width) == "float32"


@pytest.mark.parametrize(
    ("capability", "hip", "expected"),
    [
        ((9, 0), None, "float16"),
        ((8, 0), None, "float16"),
        ((7, 5), None, "float32"),
        ((8, 6), None, "float32"),
        ((8, 9), None, "float32"),
        ((12, 0), None, "float32"),
        ((9, 0), "6.2", "float32"),  # AMD's MI200 has the H100's number
    ],
)
def test_auto_takes_float16_only_on_cards_where_it_gains(monkeypatch, capability, hip, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert planned_dtype("auto", CUDA, FAMILIES["roberta"], 1024) == expected


def test_auto_takes_float16_on_cuda_for_measured_families_only(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert planned_dtype("auto", CUDA, FAMILIES["roberta"], 1024) == "float16"
    assert planned_dtype("fastest", CUDA, FAMILIES["roberta"], 1024) == "float16-plain"
    assert planned_dtype("auto", CUDA, FAMILIES["bert"], 384) == "float32"
    assert planned_dtype("auto", CUDA, FAMILIES["t5"], 1024) == "float32"
    with pytest.raises(ValueError, match="CPUs only"):
        planned_dtype("int8", CUDA, FAMILIES["roberta"], 1024)


def test_int8_constants_do_not_depend_on_the_users_text(monkeypatch):
    def weights(seed):
        scorer = Scorer(SMALL, encoder_dtype="int8")
        scorer.score(*corpus(4, seed))
        return [b.clone() for b in model_of(scorer).buffers()]

    first = weights(0)
    internals.as_in_a_new_process(monkeypatch)
    assert len(first) > 2 * 4 * 3  # each linear layer of both layers has its scales and shift
    assert all(torch.equal(a, b) for a, b in zip(first, weights(1), strict=True))
