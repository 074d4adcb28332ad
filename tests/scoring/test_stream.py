import gc

import pytest
import torch

from tests.support import SMALL, assert_close, corpus, sentences
from torchbertscore import Scorer
from torchbertscore.encoder.encoder import Encoder
from torchbertscore.scorer import engine_of
from torchbertscore.scoring import stream
from torchbertscore.text.tokenizer import Tokenizer


@pytest.mark.parametrize("idf", [False, True])
def test_references_are_tokenized_and_embedded_once(embedded, monkeypatch, idf):
    scorer, (preds, refs) = Scorer(SMALL, idf=idf, batch_tokens=64), corpus(30)
    scorer.score(preds, refs)
    embedded.clear()
    tokenized, tokenize = [], Tokenizer.__call__
    monkeypatch.setattr(Tokenizer, "__call__", lambda s, t: tokenized.extend(t) or tokenize(s, t))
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
        cache = engine_of(scorer).pipeline.embedder.cache
        slabs = {id(span.slab): span.slab for span in cache.spans.values()}.values()
        assert sum(slab.untyped_storage().nbytes() for slab in slabs) <= cache.used <= budget
    assert counts[0] > counts[1] > counts[2] > counts[3] == len(set(preds))


def test_repeated_texts_are_embedded_once_across_steps(embedded):
    refs = sentences(60, 1)
    Scorer(SMALL, cache_bytes=0, batch_tokens=24).score(["the same", "this too"] * 30, refs)
    assert len(embedded) == len(set(refs)) + 2


def test_live_embeddings_do_not_grow_with_the_examples(monkeypatch):
    from torchbertscore.encoder.spans import Span

    step, peaks = stream._Stream.step, []

    def measured(self):
        done = step(self)
        if self.done >= len(self._pairs) // 2 and len(peaks) < runs:
            peaks.append(sum(type(x) is Span for x in gc.get_objects()))
        return done

    monkeypatch.setattr(stream._Stream, "step", measured)
    gc.collect()
    for runs, count in enumerate((60, 600), 1):  # noqa: B007
        texts = [[f"{side} {i} river" for i in range(count)] for side in "ab"]
        Scorer(SMALL, cache_bytes=0, batch_tokens=16).score(*texts)
    assert peaks[1] <= peaks[0]


@pytest.mark.parametrize("where", ["forward", "matching"])
def test_out_of_memory_halves_the_pack_and_goes_on(scorer, monkeypatch, where):
    expected, failures = scorer.score(*corpus(30)), []
    owner, name = (Encoder, "embed") if where == "forward" else (stream, "match_pairs")
    real = getattr(owner, name)

    def cramped(*arguments):
        if arguments[-1] > 100:
            failures.append(arguments[-1])
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments)

    monkeypatch.setattr(owner, name, cramped)
    cramped_scorer = Scorer(SMALL, batch_tokens=512)
    assert_close(cramped_scorer.score(*corpus(30)), expected)
    assert failures == [512, 256, 128]
    assert engine_of(cramped_scorer).pipeline.embedder.batch_tokens == 512


def test_memory_that_never_suffices_raises(scorer, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    scorer.score("a", "b")
    monkeypatch.setattr(Encoder, "embed", full)
    with pytest.raises(torch.OutOfMemoryError):
        scorer.score("a", "b")
