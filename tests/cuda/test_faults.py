"""With a fault planted in the device, the score is still the CPU's, and the user is told."""

import gc
from contextlib import contextmanager

import pytest
import torch

from tests.cuda import faults
from tests.cuda.devices import ON_GPU, on
from tests.internals import encoder as internals
from tests.internals.encoder import load, plan_of
from tests.support import assert_close, corpus, sentences
from tests.tiny import save_tiny, save_tiny_nli
from torchbertscore import BERTScoreWarning, compare

pytestmark = [*ON_GPU, pytest.mark.usefixtures("fresh")]

TEXTS = sentences(6, 0, longest=110), sentences(6, 1, longest=110)


@pytest.fixture(scope="module")
def expected(wide):
    return on("cpu", wide).score(*TEXTS)


def test_without_a_fault_there_is_no_warning(wide, expected):
    scores = on("cuda", wide, encoder_dtype="float16").score(*TEXTS)
    assert_close(scores, expected, 1e-4)
    assert scores.warnings == ()


@pytest.mark.parametrize(
    ("fault", "cause", "landing"),
    [
        ("long_attention", "was off by", ("cuda", "float16", "fused")),
        ("raising_kernel", "raised .*no kernel image", ("cuda", "float16", "fused")),
        ("wide_half_product", "was off by", ("cuda", "float32", "fused")),
        ("nan_kernel", "gave NaN", ("cuda", "float32", "fused")),
        ("flushed_denormals", "gave a wrong product", ("cuda", "float32", "fused")),
        ("packed_attention", "was off by", ("cuda", "float32", "transformers")),
        ("every_wide_product", "was off by", ("cpu", "float32", "fused")),
    ],
)
def test_a_planted_fault_is_stepped_around(wide, expected, monkeypatch, fault, cause, landing):
    getattr(faults, fault)(monkeypatch)
    scorer = on("cuda", wide, encoder_dtype="float16")
    with pytest.warns(BERTScoreWarning, match=f"{cause}.*stepped down") as warned:
        scores, again = scorer.score(*TEXTS), scorer.score(*TEXTS)
    assert_close(scores, expected, 1e-4)
    plan = plan_of(scorer)
    assert (plan.device.type, plan.dtype, plan.forward) == landing
    assert len(warned) == 1 and scores.warnings == again.warnings == (str(warned[0].message),)
    assert scores.signature == scorer.signature and f"|dtype:{plan.dtype}|" in scores.signature
    assert abs(compare(scores, expected).difference) < 1e-4  # a step down keeps them comparable


@pytest.mark.parametrize("fault", ["long_attention", "wide_half_product"])
def test_without_the_proof_the_planted_faults_would_show(wide, expected, monkeypatch, fault):
    getattr(faults, fault)(monkeypatch)
    internals.skip_the_proof(monkeypatch)
    scores = on("cuda", wide, encoder_dtype="float16").score(*TEXTS)
    assert (scores.f1 - expected.f1).abs().max() > 1e-3


def test_the_nli_model_is_proven_too(tmp_path, monkeypatch):
    save_tiny("mpnet", encoder := tmp_path / "mpnet")  # which does not use the faulty kernel
    nli = save_tiny_nli("roberta", tmp_path / "nli")
    faults.long_attention(monkeypatch)
    with pytest.warns(BERTScoreWarning, match="the NLI model for entailment failed its check"):
        scores = on("cuda", encoder, entailment=nli).score(*TEXTS)
    exact = on("cpu", encoder, entailment=nli).score(*TEXTS)
    assert_close(scores.entailment, exact.entailment, 1e-5)


def test_a_model_that_can_only_run_whole_is_proven_whole(tmp_path, monkeypatch):
    save_tiny("llama", tmp_path)
    internals.refuse_to_cut(monkeypatch)
    ours, exact = (on(device, tmp_path, num_layers=3).score(*TEXTS) for device in ("cuda", "cpu"))
    assert_close(ours, exact, 1e-5)


def test_a_gpu_that_cannot_be_started_is_named(wide, expected, monkeypatch):
    def too_old(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "get_device_capability", too_old)
    on_cpu = on("cpu", wide)
    load(on_cpu)  # its encoder, which knows of no fault, must not be shared
    with pytest.warns(BERTScoreWarning, match="driver on your system is too old"):
        assert_close(on("cuda", wide, encoder_dtype="auto").score(*TEXTS), expected)
    assert on_cpu.score(*TEXTS).warnings == ()


@contextmanager
def room_for(mebibytes):
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + mebibytes * 2**20
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.parametrize("is_loaded", [True, False])
def test_weights_that_do_not_fit_run_on_the_cpu_until_they_do(wide, expected, is_loaded, offload):
    scorer = on("cuda", wide, encoder_dtype="float16", offload=offload, cache_bytes=0)
    if is_loaded:  # before the optimizer has made its state
        load(scorer)
    with room_for(12):  # the weights take 31
        before = torch.cuda.memory_allocated()
        with pytest.warns(BERTScoreWarning, match="does not fit into the free memory of cuda"):
            assert_close(scorer.score(*TEXTS), expected, 1e-4)
        assert_close(scorer.explain(expected)[0].f1, expected.f1[0], 1e-4)
        gc.collect()
        assert torch.cuda.memory_allocated() == before
    scores = scorer.score(*TEXTS)
    assert_close(scores, expected, 1e-4)
    assert scores.warnings == () and plan_of(scorer).dtype == "float16"


def test_a_full_device_halves_the_pack(bert):
    scorer, texts = on("cuda", bert, offload=True, cache_bytes=0), corpus(2000)
    roomy = scorer.score(*texts)
    failures = torch.cuda.memory_stats()["num_ooms"]
    with room_for(48):
        assert_close(scorer.score(*texts), roomy)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
