"""Random weights only, so that these run with no network."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch

from tests.loops import QUIET, Module, expected, loader
from tests.support import ROOT, assert_close, corpus, run, sentences, torchrun
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScore, Scorer
from torchbertscore.encoder.device import has_kernel
from torchbertscore.encoder.families import FAMILIES
from torchbertscore.lightning import BERTScoreCallback
from torchbertscore.scoring import stream

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning"),
]

PACKED = [name for name, (kind, _) in MODELS.items() if kind in FAMILIES and FAMILIES[kind].packing]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_tiny("bert", folder, hidden_size=128, intermediate_size=512)
    return folder


def on(device, folder, **settings):
    return Scorer(folder, num_layers=2, device=device, **({"encoder_dtype": "float32"} | settings))


def epochs(count):
    """The second has other predictions, so that it embeds them and reads the cached references."""
    preds, refs = corpus(count)
    return [(preds, refs), (preds[::-1], refs)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), ("float16", 1e-5), ("float16-plain", 2e-3), ("bfloat16", 1e-2)],
)
def test_cuda_agrees_with_the_cpu_with_tf32_on(name, dtype, tolerance, tmp_path, monkeypatch):
    save_tiny(name, tmp_path)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    exact, scorer = on("cpu", tmp_path), on("cuda", tmp_path, encoder_dtype=dtype, offload=True)
    for texts in epochs(40):
        assert_close(scorer.score(*texts), exact.score(*texts), tolerance)
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("offload", [False, True])
def test_batching_and_the_cache_move_no_score(bert, offload):
    whole = on("cuda", bert, idf=True, cache_bytes=0)
    scorer = on("cuda", bert, idf=True, offload=offload, batch_tokens=64, cache_bytes=2**21)
    for texts in epochs(300):
        assert_close(scorer.score(*texts), whole.score(*texts))


def test_the_kernels_pass_their_checks():
    device = torch.device("cuda", 0)
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        pytest.skip("not every kernel is expected on this card")
    assert all(has_kernel(dtype, device) for dtype in ("float16", "float16-plain", "bfloat16"))


def test_threads_can_share_an_encoder_that_each_offloads(bert):
    scorers = [on("cuda", bert, offload=True, cache_bytes=0, batch_tokens=64) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scorer: scorer.score(*corpus(100)), scorers * 3))
    for scores in results:
        assert_close(scores, on("cpu", bert).score(*corpus(100)), 1e-5)


def test_pairwise_alignments_and_windows_agree_with_the_cpu(bert):
    preds, refs = sentences(9, 0, longest=400), sentences(9, 1, longest=400)
    ours, exact = (on(device, bert, long_text="window", offload=True) for device in ("cuda", "cpu"))
    for _ in range(2):
        preds.reverse()  # new pairs, for cached references
        assert_close(ours.score(preds, refs), exact.score(preds, refs), 1e-5)
        assert_close(ours.pairwise(preds, refs), exact.pairwise(preds, refs), 1e-5)
        assert_close(ours.align(preds[0], refs[0]).f1, exact.align(preds[0], refs[0]).f1, 1e-5)


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("dtype", ["float32", "float16", "float16-plain"])
def test_the_loop_over_packs_never_waits_for_the_device(name, dtype, tmp_path, monkeypatch):
    save_tiny(name, tmp_path)
    scorer = on("cuda", tmp_path, encoder_dtype=dtype, offload=True, batch_tokens=64)
    scorer.score(*corpus(20))  # checks the kernel, and caches some of the references
    step, steps = stream._Stream.step, []

    def strict(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps.append(step(self))
            return steps[-1]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(stream._Stream, "step", strict)
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        scorer.score(sentences(60, 1), corpus(60)[1])
    assert len(steps) > 1


def test_offload_gives_all_memory_back(bert):
    on("cuda", bert, offload=True).score(*corpus(4))  # cuBLAS keeps a workspace
    metric = BERTScore(bert, num_layers=3, encoder_dtype="float32").cuda()
    metric.update(*corpus(2000))
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    assert len(metric.scores()) == 2000
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
    assert metric.compute()["bertscore_f1"].is_cuda


def test_a_full_device_halves_the_pack(bert):
    scorer, texts = on("cuda", bert, offload=True, cache_bytes=0), corpus(2000)
    roomy = scorer.score(*texts)
    failures = torch.cuda.memory_stats()["num_ooms"]
    room = torch.cuda.memory_reserved() + 48 * 2**20
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert_close(scorer.score(*texts), roomy)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_training_and_the_metric_leave_each_other_alone(bert, precision):
    def fit(validation):
        L.seed_everything(0)
        module = Module(BERTScore(bert, num_layers=2, encoder_dtype="float32"), "dict")
        options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 3}
        trainer = L.Trainer(**QUIET | options, callbacks=[BERTScoreCallback()])
        module.validation_step = module.validation_step if validation else lambda *_: None
        trainer.fit(module, loader(8), loader(13))
        return module, trainer.callback_metrics, torch.cuda.get_rng_state()

    (scored, logged, state), (plain, _, plain_state) = fit(True), fit(False)
    assert all(map(torch.equal, scored.parameters(), plain.parameters()))
    assert torch.equal(state, plain_state)
    assert_close(logged["bertscore_f1"].cpu(), expected(on("cpu", bert), 13, 2).mean(), 1e-5)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_ranks_agree(bert, backend):
    """NCCL needs a GPU for each rank. Under gloo, two ranks can share one."""
    ranks = min(2, torch.cuda.device_count()) if backend == "nccl" else 2
    out = run(*torchrun(ranks), ROOT / "tests/programs/cuda_ranks.py", backend, bert, cuda=True)
    assert out.count("passed") == ranks
