import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import DISTILBERT, SMALL, assert_close, corpus, sentences
from tests.tiny import MODELS, save_tiny
from torchbertscore import Scorer
from torchbertscore.encoder import building, precision
from torchbertscore.encoder.families import FAMILIES, Family
from torchbertscore.encoder.half import HalfLinear
from torchbertscore.encoder.int8 import integer_product
from torchbertscore.encoder.moments import Moments
from torchbertscore.encoder.precision import BOUNDS, choose_dtype

pytestmark = pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", BOUNDS)
def test_each_dtype_keeps_its_bound_on_any_batching(dtype):
    preds, refs = sentences(16, 0), sentences(16, 1)
    exact = Scorer(DISTILBERT).score(preds, refs)
    scores = Scorer(DISTILBERT, encoder_dtype=dtype, cache_bytes=0)
    together = scores.score(preds, refs)
    assert f"dtype:{dtype}" in together.signature
    assert 0 < (together.f1 - exact.f1).abs().max() < BOUNDS[dtype]
    assert_close(scores.score(preds[:2], refs[:2]).f1, together.f1[:2], BOUNDS[dtype])


@pytest.mark.parametrize("name", MODELS)
def test_every_family_runs_in_every_dtype(name, tmp_path):
    save_tiny(name, tmp_path)
    texts = sentences(4, 0), sentences(4, 1)
    exact = Scorer(tmp_path, num_layers=2).score(*texts)
    for dtype in ("bfloat16", "int8"):
        assert_close(Scorer(tmp_path, num_layers=2, encoder_dtype=dtype).score(*texts), exact, 0.01)


def test_the_emulations_equal_the_kernels():
    x, weight = torch.randint(-127, 128, (2, 24, 64), generator=torch.Generator().manual_seed(0))
    products = [integer_product(x.char(), weight.char(), native) for native in (False, True)]
    assert torch.equal(products[0].long(), x @ weight.T)
    if precision.kernel_is_right("int8"):
        assert torch.equal(*products)
    for dtype in (torch.float16, torch.bfloat16):
        layers = [
            HalfLinear(weight / 99, None, Moments(), dtype, native, True)
            for native in (False, True)
        ]
        torch.testing.assert_close(layers[0](x / 99), layers[1](x / 99))


def test_an_overflow_is_redone_in_float32(tmp_path):
    save_tiny("bert", tmp_path)
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    weights["encoder.layer.0.intermediate.dense.weight"] *= 1e5
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    exact, half = (Scorer(tmp_path, num_layers=2, encoder_dtype=d) for d in ("float32", "float16"))
    preds, refs = sentences(5, 0), sentences(5, 1)
    for _ in range(2):  # the second time from the cache
        assert_close(half.score(preds, refs), exact.score(preds, refs))
    assert any(span.rows.isnan().any() for span in half._pipeline.engine.cache.spans.values())
    assert_close(half.pairwise(preds, refs), exact.pairwise(preds, refs))
    assert half.align(preds[0], refs[0]).f1 == pytest.approx(exact.align(preds[0], refs[0]).f1)


@pytest.mark.parametrize(
    ("flags", "right", "width", "expected"),
    [
        ([], True, 768, "float32"),
        (["avx512_vnni"], True, 768, "int8"),
        (["avx512_vnni"], False, 768, "float32"),
        (["avx512_vnni"], True, 384, "float32"),
        (["avx512_bf16"], True, 768, "bfloat16"),
        (["avx512_vnni", "amx_int8", "amx_bf16"], True, 1024, "bfloat16"),
    ],
)
def test_fastest_goes_by_the_hardware_and_the_kernels_result(
    monkeypatch, flags, right, width, expected
):
    monkeypatch.setattr(precision, "cpu_has", flags.__contains__)
    monkeypatch.setattr(precision, "kernel_is_right", lambda dtype: right)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert choose_dtype("fastest", CPU, FAMILIES["roberta"], width) == expected
    assert choose_dtype("fastest", CPU, Family(), width) == "float32"
    assert choose_dtype("auto", CPU, FAMILIES["roberta"], width) == "float32"


def test_auto_takes_float16_on_cuda_for_measured_families_only(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert choose_dtype("auto", CUDA, FAMILIES["roberta"], 1024) == "float16"
    assert choose_dtype("auto", CUDA, FAMILIES["t5"], 512) == "float32"
    with pytest.raises(ValueError, match="CPUs only"):
        choose_dtype("int8", CUDA, FAMILIES["roberta"], 1024)


def test_int8_constants_do_not_depend_on_the_users_text(monkeypatch):
    def weights(seed):
        scorer = Scorer(SMALL, encoder_dtype="int8")
        scorer.score(*corpus(4, seed))
        return [b.clone() for b in scorer._pipeline.engine.encoder.model.buffers()]

    first = weights(0)
    monkeypatch.setattr(building, "_encoders", {})
    assert all(map(torch.equal, first, weights(1)))
