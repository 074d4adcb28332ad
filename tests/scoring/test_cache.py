import tracemalloc

import pytest

from tests.internals.core import ReferenceCache, cache_of, score_with_weights
from tests.support import SMALL, assert_close, corpus, sentences
from torchbertscore import BERTScoreWarning, Scorer

REFS = sentences(20, 1)


def epoch(number):
    return [f"{number} {row} {text}" for row, text in enumerate(sentences(20, 0))]


@pytest.mark.parametrize("idf", [False, True])
def test_only_changed_predictions_are_embedded_again(embedded, idf):
    scorer, (preds, refs) = Scorer(SMALL, idf=idf), corpus(20)
    scorer.score(preds, refs)
    embedded.clear()
    later = preds[:10] + epoch(1)[10:]
    scores = scorer.score(later, refs)
    assert len(embedded) == 10
    fresh = Scorer(SMALL, idf=idf, cache_bytes=0).score(later, refs)
    assert_close(scores, fresh)
    assert scores.best_reference.tolist() == fresh.best_reference.tolist()


def test_other_references_change_idf_and_so_the_score_of_a_known_pair():
    scorer, fresh = Scorer(SMALL, idf=True), Scorer(SMALL, idf=True, cache_bytes=0)
    first, fewer = scorer.score(epoch(0), REFS), scorer.score(epoch(0)[:5], REFS[:5])
    assert (fewer.f1 - first.f1[:5]).abs().max() > 1e-3
    assert_close(fewer, fresh.score(epoch(0)[:5], REFS[:5]))


def test_a_passed_weighting_is_never_answered_with_anothers_scores(scorer):
    cached = Scorer(SMALL)
    cached.score(epoch(0), REFS)
    for weight in (2.0, 5.0, 9.0):  # each is freed, so the next may take its address
        ours, fresh = (
            score_with_weights(s, epoch(0), REFS, {1996: weight}) for s in (cached, scorer)
        )
        assert_close(ours, fresh)


def test_a_cached_pair_keeps_its_flags():
    scorer = Scorer(SMALL, max_length=6, long_text="truncate")
    with pytest.warns(BERTScoreWarning, match="cut at 6"):
        both = [scorer.score(["a b c d e", "", "a"], ["a"] * 3) for _ in range(2)]
    for scores in both:
        assert scores.is_truncated.tolist() == [True, False, False]
        assert scores.is_empty.tolist() == [False, True, False]


def test_stale_pairs_make_way_and_take_no_room_from_references(embedded):
    scorer, other = (Scorer(SMALL, cache_bytes=500_000) for _ in range(2))
    for number in range(6):
        scorer.score(epoch(number), REFS)
    embedded.clear()
    scorer.score(epoch(5), REFS)
    assert not embedded
    scorer.score(epoch(0), REFS)
    assert len(embedded) == 20
    for each in (scorer, other):
        each.score(epoch(0), REFS)
        each.score(sentences(99, 2), sentences(99, 3))
    ours, theirs = (cache_of(each) for each in (scorer, other))
    assert ours.spans.keys() == theirs.spans.keys()
    assert 450_000 < ours.used <= 500_000


def test_limited_blocks_evict_only_their_own_pairs(embedded):
    scorer = Scorer(SMALL, cache_bytes=10**6)
    scorer.score(epoch(0), REFS)
    for number in range(1, 7):
        with cache_of(scorer).limited(0.5):
            scorer.score(epoch(number), REFS)
    embedded.clear()
    scorer.score(epoch(0) + epoch(6), REFS * 2)
    assert not embedded


@pytest.mark.parametrize("text", ["a river " * 9, "\U0001f389 river " * 9])
def test_endless_pairs_stay_within_their_part_of_the_budget(text):
    cache = ReferenceCache(32 * 10**6, on_host=False)
    tracemalloc.start()
    try:
        for step in range(100):
            keys = ((None, f"{text}{step} {i}", f"{i} {text}") for i in range(100))
            cache.keep_scores({key: bytes(25) for key in keys})
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 500_000 < held <= 10**6
