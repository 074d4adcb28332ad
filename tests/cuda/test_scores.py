"""Scores on a GPU against those on the CPU."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda.devices import IS_AMPERE, ON_GPU, PAIRED_GAINS, on
from tests.internals.encoder import FAMILIES, cached_embeddings, encoder_of, model_of, plan_of
from tests.support import assert_close, corpus, sentences
from tests.tiny import MODELS, save_tiny, save_tiny_nli
from torchbertscore import BERTScoreReward, calibrate

pytestmark = ON_GPU


def epochs(count):
    """The second has other predictions, so that it embeds them and reads the cached references."""
    preds, refs = corpus(count)
    return [(preds, refs), (preds[::-1], refs)]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    @cache
    def folder_and_scores(name):
        save_tiny(name, folder := tmp_path_factory.mktemp(name))
        scorer = on("cpu", folder)
        return folder, [scorer.score(*texts) for texts in epochs(40)]

    return folder_and_scores


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), ("float16", 1e-5), ("float16-plain", 2e-3), ("bfloat16", 1e-2)],
)
@pytest.mark.parametrize("name", MODELS)
def test_cuda_agrees_with_the_cpu_with_tf32_on(name, dtype, tolerance, on_cpu, tf32):
    folder, expected = on_cpu(name)
    scorer = on("cuda", folder, encoder_dtype=dtype, offload=True)
    for texts, exact in zip(epochs(40), expected, strict=True):
        assert_close(scorer.score(*texts), exact, tolerance)
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("offload", [False, True])
def test_batching_and_the_cache_move_no_score(bert, offload):
    whole = on("cuda", bert, idf=True, cache_bytes=0)
    scorer = on("cuda", bert, idf=True, offload=offload, batch_tokens=64, cache_bytes=2**20)
    for texts in epochs(100):
        assert_close(scorer.score(*texts), whole.score(*texts))


def test_auto_at_a_real_width_takes_what_the_card_is_good_at(wide):
    scorer = on("cuda", wide, encoder_dtype="auto")
    scores, plan = scorer.score(*corpus(20)), plan_of(scorer)
    assert_close(scores, on("cpu", wide).score(*corpus(20)), 1e-5)
    dtype = "float16" if PAIRED_GAINS else "float32"
    assert (plan.dtype, plan.attention, plan.forward) == (dtype, "variable-length", "fused")
    assert f"|dtype:{dtype}|" in scores.signature
    assert all(row["reason"] and row["reason"] in str(plan) for row in plan.choices().values())


@pytest.mark.parametrize("name", ["bert", "deberta-v3", "t5", "albert"])
def test_no_layer_and_every_layer_agree_with_the_cpu(name, on_cpu):
    folder, (preds, refs) = on_cpu(name)[0], corpus(6)
    ours, exact = (
        on(device, folder, num_layers=0).score(preds, refs) for device in ("cuda", "cpu")
    )
    assert_close(ours, exact, 1e-5)
    ours, exact = (calibrate.baseline(folder, preds, device=d).values for d in ("cuda", "cpu"))
    assert_close(ours, exact, 1e-5)


@pytest.mark.parametrize("width", [26, 64])
def test_flash_attention_is_planned_only_where_it_can_run(width, tmp_path):
    save_tiny("bert", tmp_path, hidden_size=2 * width)
    scorer = on("cuda", tmp_path, encoder_dtype="fastest")
    assert_close(scorer.score(*corpus(8)), on("cpu", tmp_path).score(*corpus(8)), 2e-3)
    assert (plan_of(scorer).attention == "variable-length") == (IS_AMPERE and width == 64)


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if row.head])
def test_the_nli_model_agrees_with_the_cpu(bert, family, tmp_path, tf32):
    save_tiny_nli(family, tmp_path)
    ours, exact = (on(d, bert, entailment=tmp_path).score(*corpus(9)) for d in ("cuda", "cpu"))
    for name in ("entailment", "contradiction", "checked_f1"):
        assert_close(getattr(ours, name), getattr(exact, name), 1e-5)


def test_support_agrees_with_the_cpu_also_from_the_cache(bert, tmp_path, tf32):
    save_tiny_nli("deberta-v2", tmp_path)
    pool = [text.capitalize() for text in sentences(18, 3, longest=9)]
    sources = [" ".join(pool[k::3]) for k in range(3)] * 2
    ours, exact = (on(d, bert, support=tmp_path, offload=True) for d in ("cuda", "cpu"))
    for texts in epochs(6):
        found, expected = (scorer.score(*texts, sources=sources) for scorer in (ours, exact))
        assert_close(found.support, expected.support, 1e-5)
        assert found.support.std() > 1e-3


def test_the_reward_finds_the_gpu_from_any_thread(bert):
    reward, (preds, refs) = BERTScoreReward(bert, num_layers=2), corpus(12)
    before = torch.cuda.memory_allocated()
    with ThreadPoolExecutor(4) as pool:
        rewards = list(pool.map(lambda p, r: reward([p], reference=[r])[0], preds, refs))
    assert_close(rewards, on("cpu", bert).score(preds, refs).f1, 1e-5)
    assert torch.cuda.memory_allocated() > before


@pytest.mark.parametrize("dtype", ["float16", "float16-plain"])
def test_an_overflow_is_redone_in_float32(dtype, tmp_path):
    save_tiny("bert", tmp_path)
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    weights["encoder.layer.2.intermediate.dense.weight"] *= 1e5  # beyond the layers of the proof
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    half = on("cuda", tmp_path, num_layers=3, encoder_dtype=dtype)
    for texts in epochs(6):
        assert_close(half.score(*texts), on("cpu", tmp_path, num_layers=3).score(*texts), 1e-5)
    assert plan_of(half).dtype == dtype and any(
        rows.isnan().any() for rows in cached_embeddings(half)
    )


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
@pytest.mark.parametrize("name", ["bert", "t5", "mpnet"])
def test_a_trainers_sdpa_kernel_does_not_reach_the_encoder(name, backend, on_cpu):
    folder, (expected, _) = on_cpu(name)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        scores = on("cuda", folder, encoder_dtype="float16-plain").score(*corpus(40))
    assert_close(scores, expected, 2e-3)


def test_threads_can_share_an_encoder_that_each_offloads(bert):
    scorers = [on("cuda", bert, offload=True, cache_bytes=0, batch_tokens=64) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scorer: scorer.score(*corpus(20)), scorers * 3))
    for scores in results:
        assert_close(scores, on("cpu", bert).score(*corpus(20)), 1e-5)


def test_no_thread_offloads_the_weights_while_another_uses_them(bert):
    scorer, other = on("cuda", bert), on("cuda", bert, offload=True)
    with ThreadPoolExecutor(1) as pool:
        with encoder_of(scorer).running():
            scoring = pool.submit(other.score, *corpus(2))
            wait([scoring], timeout=0.5)
            assert all(weight.is_cuda for weight in model_of(scorer).buffers())
        scoring.result()
    assert not any(weight.is_cuda for weight in model_of(scorer).buffers())


def test_pairwise_alignments_and_windows_agree_with_the_cpu(bert):
    preds, refs = sentences(9, 0, longest=400), sentences(9, 1, longest=400)
    ours, exact = (on(device, bert, long_text="window", offload=True) for device in ("cuda", "cpu"))
    for _ in range(2):
        preds.reverse()  # new pairs, for cached references
        assert_close(ours.score(preds, refs), exact.score(preds, refs), 1e-5)
        assert_close(ours.pairwise(preds, refs), exact.pairwise(preds, refs), 1e-5)
        assert_close(ours.align(preds[0], refs[0]).f1, exact.align(preds[0], refs[0]).f1, 1e-5)
