import numpy as np
import pytest

from tests.internals.text import Tokens, split_windows
from tests.support import SMALL, assert_close, corpus, sentences
from torchbertscore import BERTScoreWarning, Scorer


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [1, 2, 7, 8])
@pytest.mark.parametrize("length", [9, 12, 13, 40])
def test_each_token_comes_from_the_window_where_it_has_most_context(length, size, causal):
    ids = np.array([-1, *range(length), -2])
    windows = split_windows(Tokens(ids, 1, length + 1), size + 2, causal)
    assert np.concatenate([w.ids[w.start : w.stop] for w in windows]).tolist() == ids.tolist()

    def context(window, token):
        left, right = token - window.ids[1], window.ids[-2] - token
        return -1 if min(left, right) < 0 else left if causal else min(left, right)

    for window in windows:
        assert len(window.ids) == size + 2
        for token in window.ids[window.start : window.stop]:
            if token >= 0:
                assert context(window, token) == max(context(w, token) for w in windows)


def test_a_text_that_fits_is_unchanged():
    cutting, windowing = (Scorer(SMALL, long_text=way) for way in ("truncate", "window"))
    assert_close(windowing.score(*corpus(9)), cutting.score(*corpus(9)))


def test_windows_see_what_truncation_misses():
    shared = " ".join(sentences(60, 0))
    texts = shared + " zebra piano" * 150, shared + " ".join(sentences(30, 1))
    with pytest.warns(BERTScoreWarning, match="cut"):
        assert_close(Scorer(SMALL, long_text="truncate").score(*texts).f1, [1])
    whole = Scorer(SMALL, long_text="window").score(*texts)
    assert whole.f1 < 0.95 and whole.truncated == 0
    assert_close(Scorer(SMALL, long_text="window", batch_tokens=16).score(*texts), whole)


@pytest.mark.parametrize(("long_text", "words"), [("window", 32_769), ("error", 511)])
def test_a_text_over_the_limit_is_refused_before_any_work(long_text, words, embedded):
    with pytest.raises(ValueError, match=rf"target\[1\] has {words:,} tokens"):
        Scorer(SMALL, long_text=long_text).score(["a", "b"], ["a", "a " * words])
    assert not embedded
