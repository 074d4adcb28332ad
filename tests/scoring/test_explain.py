import io

import pytest

from tests.support import DISTILBERT, SMALL, assert_close, corpus, sentences
from torchbertscore import Scorer


def total(side):
    return sum(token.weight * token.similarity for token in side)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": SMALL},
        {"model": SMALL, "long_text": "window", "max_length": 8, "batch_tokens": 1},
        {"model": DISTILBERT, "num_layers": 1, "lang": "en", "rescale_with_baseline": True},
        {"model": "google-t5/t5-small", "num_layers": 1},
        {"model": "distilbert/distilgpt2", "num_layers": 1},
    ],
)
def test_an_alignment_adds_up_to_the_score_and_spells_the_text(settings):
    scorer = Scorer(**settings)
    pred, ref = "The Council unbelievably closed the café.", sentences(1, 5)[0]
    alignment, scores = scorer.align(pred, ref), scorer.score(pred, ref)
    assert_close(
        scores, [[total(alignment.prediction)], [total(alignment.reference)], [alignment.f1]]
    )
    assert "".join(t.token for t in alignment.prediction if not t.special).strip() == pred
    assert [t.match for t in alignment.prediction] == alignment.similarities.argmax(1).tolist()


def test_explain_uses_the_best_reference_and_the_whole_runs_idf():
    scorer = Scorer(SMALL, idf=True)
    worst = scorer.score(*corpus(20)).worst(6)
    assert_close([alignment.f1 for alignment in scorer.explain(worst)], worst.f1)
    with pytest.raises(ValueError, match="idf is references against no"):
        Scorer(SMALL).explain(worst)


def test_an_empty_side_aligns_with_nothing(scorer):
    alignment = scorer.align("", "a river")
    assert alignment.f1 == 0 and {token.match for token in alignment.reference} == {-1}
    assert "(empty)" in alignment._repr_html_()
    with pytest.raises(ValueError, match="have 0 and 2"):
        alignment.plot()


def test_text_stays_text_in_html_and_in_the_plot():
    scorer = Scorer("distilbert/distilgpt2", num_layers=1)
    alignment = scorer.align('<script>alert("x")</script> $$ $\\x$', '"><b>$$')
    assert "<script" not in alignment.to_html() and "&lt;" in alignment.to_html()
    figure = alignment.plot()
    figure.savefig(io.BytesIO())
    assert "$$" in [label.get_text() for label in figure.axes[0].get_yticklabels()]
