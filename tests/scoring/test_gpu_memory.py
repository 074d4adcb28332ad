"""What stays on a GPU, and how much host memory is pinned."""

import gc

import pytest
import torch

from tests.internals.core import cache_of, engine_of
from tests.support import assert_close, sentences
from tests.tiny import save_tiny, save_tiny_nli
from torchbertscore import BERTScore, Scorer, Settings, bert_score
from torchbertscore.compat import bert_score as drop_in

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*has no tuned layer")]

TEXTS = sentences(400, 0), sentences(400, 1)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_tiny("bert", folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.mark.parametrize("budget", [100_000, 300_000, 500_000, 10**9])
def test_pinned_blocks_keep_to_the_budget_and_are_nearly_full(bert, budget):
    scorer = Scorer(bert, device="cuda", offload=True, cache_bytes=budget, batch_tokens=256)
    scorer.score(*TEXTS)
    spans = cache_of(scorer).spans
    sizes = {id(span.slab): span.slab.nbytes for span in spans.values()}.values()
    pinned = sum(2 ** (size - 1).bit_length() for size in sizes)  # as torch rounds each block
    assert 0.75 * pinned < sum(sizes) <= pinned <= cache_of(scorer).used <= budget
    assert budget < 10**9 or spans.keys() == set(TEXTS[1])
    again = TEXTS[0][::-1], TEXTS[1]
    assert_close(scorer.score(*again), Scorer(bert, device="cpu").score(*again), 1e-5)


def test_a_metric_from_settings_and_the_functions_leave_nothing_on_the_gpu(bert):
    texts = ["a river"], ["the bridge"]
    BERTScore(bert, device="cuda")(*texts)  # cuBLAS keeps a workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    metric = BERTScore(Settings(str(bert), device="cuda"))
    metric(*texts)
    assert torch.cuda.memory_allocated() == before
    bert_score(*texts, bert, device="cuda")
    assert torch.cuda.memory_allocated() == before
    drop_in.score(*texts, model_type=str(bert), num_layers=2, device="cuda")
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.filterwarnings("ignore:.*has no baseline")
@pytest.mark.parametrize(
    ("wanted", "used"), [("fastest", "float16-plain"), ("bfloat16", "float32")]
)
def test_an_nli_model_takes_a_lower_dtype_only_for_fastest(bert, wanted, used, tmp_path):
    nli = save_tiny_nli("roberta", tmp_path)
    engine = engine_of(Scorer(bert, entailment=nli, device="cuda", encoder_dtype=wanted))
    assert engine.embedders["entailment"].encoder.plan.dtype == used
