import inspect
from collections import defaultdict

import bert_score as original
import pytest
import torch

from tests.support import DISTILBERT, SMALL, assert_close, corpus, sentences, stacked
from torchbertscore import BERTScoreWarning, Scorer
from torchbertscore.compat import bert_score
from torchbertscore.encoder import building

PREDS, REFS = corpus(6)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind is not p.KEYWORD_ONLY]


def test_signatures_and_attributes_equal_the_originals():
    assert parameters(bert_score.plot_example) == parameters(original.plot_example)
    ours, theirs = parameters(bert_score.score), parameters(original.score)
    assert ours == [("cands", None), ("refs", None), *theirs[2:]]
    for name in ("__init__", "score", "compute_idf", "plot_example"):
        methods = (getattr(module.BERTScorer, name) for module in (bert_score, original))
        assert parameters(next(methods)) == parameters(next(methods))
    ours, theirs = bert_score.BERTScorer(SMALL), original.BERTScorer(SMALL)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


def test_score_gives_three_tensors_and_the_hash_without_reloading(scorer, monkeypatch):
    bert_score.score(PREDS, REFS, SMALL, 2)
    monkeypatch.setattr(building, "load_model", None)
    bert_score.score(PREDS, REFS, SMALL, 2)
    monkeypatch.undo()
    result, code = bert_score.score(
        candidates=PREDS, references=REFS, model_type=SMALL, idf=True, return_hash=True
    )
    assert_close(torch.stack(result), Scorer(SMALL, idf=True).score(PREDS, REFS))
    assert code.startswith(f"{SMALL}_L1_idf_version=torchbertscore-0.") and "(hug_trans=" in code
    assert bert_score.score("two words", "two words", SMALL)[2].tolist() == [pytest.approx(1)]


def test_all_layers_works_with_several_references_and_a_baseline():
    options = {"model_type": DISTILBERT, "lang": "en", "rescale_with_baseline": True}
    every = bert_score.BERTScorer(all_layers=True, **options)
    result = torch.stack(every.score(PREDS, REFS))
    assert result.shape == (3, 7, 6) and every.baseline_vals.shape == (7, 1, 3)
    assert_close(
        result[:, 2], torch.stack(bert_score.score(PREDS, REFS, num_layers=2, **options)), 1e-5
    )
    assert every.hash.endswith("-rescaled")
    assert_close(
        bert_score.BERTScorer(DISTILBERT, lang="en").baseline_vals, every.baseline_vals[5, 0]
    )


def test_idf_from_sentences_or_a_dict(scorer):
    refs = sentences(6, 3)
    weighted = bert_score.BERTScorer(SMALL, idf=True)
    with pytest.raises(ValueError, match="compute_idf"):
        weighted.score(PREDS, refs)
    weighted.compute_idf(PREDS)
    with pytest.warns(BERTScoreWarning, match="replaces"):
        weighted.compute_idf(refs)
    expected = stacked(Scorer(SMALL, idf=True).score(PREDS, refs))
    assert_close(torch.stack(weighted.score(PREDS[:2], refs[:2])), expected[:, :2])
    for table in (defaultdict(lambda: 1.0, {101: 0, 102: 0}), {101: 0, 102: 0, 5: 1}):
        result = bert_score.score(PREDS, refs, SMALL, idf=table)
        assert_close(torch.stack(result), scorer.score(PREDS, refs))


def test_the_originals_silent_faults_are_errors():
    with pytest.raises(ValueError, match="no baseline"):
        bert_score.score(PREDS, REFS, SMALL, lang="en", rescale_with_baseline=True)
    with pytest.raises(ValueError, match="preds has 6 examples and target has 5"):
        bert_score.BERTScorer(SMALL).score(PREDS, REFS[:5])


def test_plot_example_saves_a_figure(tmp_path):
    bert_score.plot_example("a river", "the bridge", SMALL, fname=str(tmp_path / "plot.png"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
