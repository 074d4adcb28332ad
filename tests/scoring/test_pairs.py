import gc

import pytest
import torch

from tests.internals import core
from tests.support import SMALL, assert_close, corpus, sentences
from torchbertscore import Scorer


@pytest.mark.parametrize("idf", [False, True])
def test_references_are_tokenized_and_embedded_once(embedded, monkeypatch, idf):
    scorer, (preds, refs) = Scorer(SMALL, idf=idf, batch_tokens=64), corpus(30)
    scorer.score(preds, refs)
    embedded.clear()
    tokenized = core.record_tokenized(monkeypatch)
    later = [f"again {pred}" for pred in preds]
    scores = scorer.score(later, refs)
    assert len(embedded) == len(tokenized) == len(set(later))
    assert_close(scores, Scorer(SMALL, idf=idf, cache_bytes=0).score(later, refs))


def test_past_its_budget_the_cache_helps_in_proportion(embedded):
    preds, refs, counts = sentences(40, 0), sentences(40, 1), []
    for budget in (0, 80_000, 160_000, 10**9):
        scorer = Scorer(SMALL, cache_bytes=budget, batch_tokens=64)
        scorer.score(preds, refs)
        embedded.clear()
        scorer.score([f"again {pred}" for pred in preds], refs)
        counts.append(len(embedded))
        cache = core.cache_of(scorer)
        slabs = {id(span.slab): span.slab for span in cache.spans.values()}.values()
        assert sum(slab.untyped_storage().nbytes() for slab in slabs) <= cache.used <= budget
    assert counts[0] > counts[1] > counts[2] > counts[3] == len(set(preds))


def test_repeated_texts_are_embedded_once_across_steps(embedded):
    refs = sentences(60, 1)
    Scorer(SMALL, cache_bytes=0, batch_tokens=24).score(["the same", "this too"] * 30, refs)
    assert len(embedded) == len(set(refs)) + 2


def test_live_embeddings_do_not_grow_with_the_examples(monkeypatch):
    peaks = []
    for count in (60, 600):
        matched = []

        def measure(bank, preds, *_, count=count, matched=matched):
            if sum(matched) < count // 2 <= sum(matched) + len(preds):
                peaks.append(sum(type(x) is core.Span for x in gc.get_objects()))
            matched.append(len(preds))

        texts = [[f"{side} {i} river" for i in range(count)] for side in "ab"]
        gc.collect()
        with monkeypatch.context() as patch:
            core.before_matching(patch, measure)
            Scorer(SMALL, cache_bytes=0, batch_tokens=16).score(*texts)
    assert peaks[1] <= peaks[0] + 2  # steps differ by a pair, since numbers differ in length


@pytest.mark.parametrize("before", [core.before_embedding, core.before_matching])
def test_out_of_memory_halves_the_pack_and_goes_on_where_it_was(scorer, monkeypatch, before):
    expected, sizes = scorer.score(*corpus(90)), []

    def cramped_after_one_step(*arguments):
        sizes.append(arguments[-1])
        if len(sizes) > 1 and arguments[-1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    before(monkeypatch, cramped_after_one_step)
    cramped = Scorer(SMALL, batch_tokens=64, cache_bytes=0)
    assert_close(cramped.score(*corpus(90)), expected)
    assert sizes[:5] == [64, 64, 32, 16, 16]
    sizes.clear()
    cramped.score("a", "b")
    assert sizes == [64]  # the next call may find more memory free


def test_memory_that_never_suffices_raises(scorer, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    core.before_embedding(monkeypatch, full)
    with pytest.raises(torch.OutOfMemoryError):
        scorer.score("a", "b")


def test_nan_in_float32_is_an_error(scorer, monkeypatch):
    core.after_matching(monkeypatch, lambda matched: matched * torch.nan)
    with pytest.raises(ValueError, match="NaN even in float32"):
        scorer.score("a", "b")
