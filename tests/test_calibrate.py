import numpy as np
import pytest

from tests.support import DISTILBERT, SMALL, assert_close, corpus, sentences
from tests.tiny import save_tiny
from torchbertscore import BERTScoreWarning, IdfTable, Scorer, calibrate


@pytest.mark.parametrize(
    "family", ["bert", "t5", "modernbert", "gpt2", "mbart", "llama", "deberta-v3"]
)
def test_one_pass_equals_the_model_cut_at_each_layer(family, tmp_path):
    save_tiny(family, tmp_path)
    preds, refs = corpus(12)
    cuts = [Scorer(tmp_path, num_layers=k).score(preds, refs).f1.numpy() for k in range(4)]
    found = calibrate.layer(tmp_path, preds, refs, cuts[2])
    assert_close(found.correlations, [np.corrcoef(cuts[2], f1)[0, 1] for f1 in cuts], 1e-4)
    assert found.best == 2
    assert len(found.plot().axes[0].lines[0].get_ydata()) == 4


@pytest.mark.parametrize(
    ("human", "message"),
    [([1, 1, 1], "scores differ"), ([1, 2], "has 2 scores"), ([1, np.nan, 2], r"human\[1\]")],
)
def test_unusable_human_scores_are_refused(human, message):
    with pytest.raises(ValueError, match=message):
        calibrate.layer(SMALL, *corpus(3), human)


def test_a_baseline_centres_unseen_unrelated_text(tmp_path):
    path, texts = tmp_path / "baseline.csv", sentences(600, 0)
    baseline = calibrate.baseline(SMALL, texts)
    assert_close(calibrate.baseline(SMALL, texts[::-1]).values, baseline.values)
    baseline.save(path)
    assert path.read_text().startswith("LAYER,P,R,F\n0,0.")
    scorer = Scorer(SMALL, rescale_with_baseline=True, baseline_path=path)
    assert abs(scorer.score(sentences(300, 1), sentences(300, 2)).mean()) < 0.03
    with pytest.warns(BERTScoreWarning, match="rough"):
        calibrate.baseline(SMALL, texts[:6])


def test_a_saved_idf_table_equals_idf_from_the_same_references(tmp_path):
    preds, refs, path = sentences(20, 0), sentences(20, 1), tmp_path / "idf.json"
    table = calibrate.idf(SMALL, refs)
    table.save(path)
    assert IdfTable.load(path) == table
    expected = Scorer(SMALL, idf=True).score(preds, refs).select(range(3))
    assert_close(Scorer(SMALL, idf=path).score(preds[:3], refs[:3]), expected)
    assert Scorer(DISTILBERT, idf=table).settings.idf is table  # the same vocabulary
    with pytest.raises(ValueError, match="has another"):
        Scorer("google-t5/t5-small", idf=path)
