"""The CPU's kernels, as this CPU runs them and as one with AVX2 alone does."""

import json

import pytest
import torch

from tests.internals import encoder as internals
from tests.internals.encoder import BOUNDS
from tests.support import DISTILBERT, assert_close, run, sentences
from tests.tiny import save_tiny
from torchbertscore import Scorer

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SCORE = """
import json, sys, warnings
from torchbertscore import BERTScoreWarning, Scorer
warnings.simplefilter("error", BERTScoreWarning)  # such as that of a kernel that failed its check
model, preds, refs = json.loads(sys.argv[1])
for dtype in ("auto", "fastest"):
    scorer = Scorer(model, device="cpu", encoder_dtype=dtype, cache_bytes=0)
    alone = [scorer.score([pred], [ref]).f1.item() for pred, ref in zip(preds, refs)]
    print(json.dumps([scorer.signature, scorer.score(preds, refs).f1.tolist(), alone]))
"""


@pytest.mark.skipif(not internals.cpu_has("avx2"), reason="this CPU has no AVX2")
def test_with_avx2_alone_float32_is_exact_and_fastest_is_int8_within_its_bound():
    preds, refs = sentences(8, 0), sentences(8, 1)  # one pair has few rows, and all have many
    exact = Scorer(DISTILBERT, device="cpu").score(preds, refs).f1
    lines = run("-c", SCORE, json.dumps([DISTILBERT, preds, refs]), env=AVX2).splitlines()
    for line, dtype in zip(lines, ("float32", "int8"), strict=True):
        signature, *scores = json.loads(line)
        assert f"|dtype:{dtype}|" in signature
        assert_close(torch.tensor(scores), exact.expand(2, -1), BOUNDS.get(dtype, 1e-5))


@pytest.mark.skipif(not internals.cpu_has("avx2"), reason="this CPU has no AVX2")
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])  # fused, transposed and with no bias
def test_float32_scores_are_the_same_on_each_kernel_at_any_number_of_rows(
    name, tmp_path, monkeypatch
):
    save_tiny(name, tmp_path)
    preds, refs = sentences(6, 0, longest=10), sentences(6, 1, longest=10)
    found, kinds = [], set()
    for flags in ([], ["avx2"], ["avx2", "avx512"]):
        with monkeypatch.context() as patch:
            internals.as_in_a_new_process(patch)
            internals.pretend_cpu(patch, flags)
            scorer = Scorer(tmp_path, num_layers=2, device="cpu", cache_bytes=0)
            alone = [scorer.score([pred], [ref]).f1 for pred, ref in zip(preds, refs, strict=True)]
            found += [torch.cat(alone), scorer.score(preds, refs).f1]
            kinds.add(frozenset(map(type, internals.model_of(scorer).modules())))
    assert len(kinds) == 3
    assert_close(torch.stack(found), found[0].expand(6, -1))
