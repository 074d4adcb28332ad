"""Which kernels run, what is uploaded and waited for, and what stays on the device."""

import gc
import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.cuda.devices import IS_AMPERE, ON_GPU, SIMULATED, on
from tests.internals.core import around_steps, before_embedding
from tests.internals.encoder import FAMILIES, load, model_of
from tests.support import corpus, run, sentences, with_cuda
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScore

pytestmark = ON_GPU

PACKED = [name for name, (kind, _) in MODELS.items() if kind in FAMILIES and FAMILIES[kind].packing]
KERNELS = ("widening_product", "efficient_attention", "flash_attention")


@SIMULATED
@pytest.mark.parametrize(
    ("dtype", "calls"),
    [("float32", (0, 2, 0)), ("float16", (8, 2, 0)), ("float16-plain", (0, 0, 2 * IS_AMPERE))],
)
def test_one_pack_through_two_layers_calls_these_kernels(bert, dtype, calls, counted):
    scorer = on("cuda", bert, encoder_dtype=dtype)
    load(scorer)
    with counted() as counts:
        scorer.score(*corpus(20))
    assert tuple(counts[name] for name in KERNELS) == calls


@SIMULATED
def test_a_compute_uploads_the_weights_once_and_its_waits_do_not_grow(bert, counted):
    metric, found = BERTScore(bert, num_layers=2, batch_tokens=512).cuda(), []
    model = model_of(metric)
    weights = len([*model.parameters(), *model.buffers()])
    for count in (10, 1000):
        metric.reset()
        metric.update(*corpus(count, seed=count))
        with counted() as counts:
            metric.compute()
        found.append(counts)
    few, many = found
    # One wait for the scores, and one for each of the three means on its way to the device.
    assert few["wait"] == many["wait"] == 4
    assert few["empty_cache"] == many["empty_cache"] == 1
    assert few["upload"] == weights + 11


@pytest.mark.parametrize("name", PACKED)
def test_the_loop_over_packs_never_waits_for_the_device(name, tmp_path, monkeypatch):
    save_tiny(name, tmp_path)
    steps = []

    @contextmanager
    def strict():
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    around_steps(monkeypatch, strict)
    before_embedding(monkeypatch, lambda *given: steps.append(given))
    for dtype in ("float32", "float16", "float16-plain"):
        scorer = on("cuda", tmp_path, encoder_dtype=dtype, offload=True, batch_tokens=128)
        for seed in range(2):  # the second call finds the references in the cache
            steps.clear()
            scorer.score(sentences(12, seed), corpus(12)[1])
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


CONSTRUCTORS = """
import pickle, sys, torch
from torchbertscore import BERTScore, BERTScoreReward, Scorer
from torchbertscore.compat import bert_score, torchmetrics

torch.cuda.is_available = None  # asking the driver is enough to break a forked process
model = sys.argv[1]
for device in ("cuda", "cuda:0", None):
    ours = BERTScore, BERTScoreReward, Scorer
    made = [kind(model, num_layers=2, device=device) for kind in ours]
    made += [bert_score.BERTScorer(model, 2, device=device)]
    made += [torchmetrics.BERTScore(model, 2, device=device)]
    assert repr(pickle.loads(pickle.dumps(made))) and made[2].device == torch.device("cuda", 0)
print("started" if torch.cuda.is_initialized() else "untouched")
"""


def test_no_constructor_touches_a_gpu(wide, tmp_path):
    (tmp_path / "program.py").write_text(CONSTRUCTORS)
    assert run(*with_cuda(tmp_path / "program.py", wide), cuda=True).split() == ["untouched"]
