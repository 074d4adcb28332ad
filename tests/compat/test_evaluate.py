import inspect
import pickle

import evaluate
import pytest

from tests.support import DISTILBERT, SMALL, assert_close, corpus
from torchbertscore import BERTScoreWarning, Scorer
from torchbertscore.compat import bert_score
from torchbertscore.compat.evaluate import load

PREDS, REFS = corpus(6)


@pytest.fixture
def metric(tmp_path):
    return load("bertscore", cache_dir=str(tmp_path))


def test_a_known_pair_as_lists_of_floats(metric):
    assert isinstance(metric, evaluate.Metric)
    texts = {"predictions": ["general kenobi"], "references": ["the sun is shining"]}
    result = metric.compute(**texts, model_type=DISTILBERT)
    assert result.pop("hashcode").startswith(f"{DISTILBERT}_L5_no-idf_version=")
    assert_close(list(result.values()), [[0.5584042], [0.5889029], [0.5732481]], 1e-5)
    assert type(result["f1"][0]) is float


def test_the_arguments_are_bert_scores_and_loads_are_evaluates(metric, scorer):
    theirs = {n: p.default for n, p in inspect.signature(bert_score.score).parameters.items()}
    for name in ("cands", "refs", "candidates", "references", "return_hash", "settings"):
        del theirs[name]
    found = metric.compute(predictions=PREDS, references=REFS, **theirs | {"model_type": SMALL})
    assert_close(found["f1"], scorer.score(PREDS, REFS).f1)
    names = list(inspect.signature(evaluate.load).parameters)
    assert names[:6] == [
        "path",
        "config_name",
        "module_type",
        "process_id",
        "num_process",
        "cache_dir",
    ]
    assert (
        load("bertscore", None, "metric", 0, 1, metric._data_dir_root, "mine").experiment_id
        == "mine"
    )


def test_it_can_take_the_place_of_evaluates_own_load(monkeypatch, tmp_path):
    """A metric's folder stands in for "rouge", whose script is on the hub."""
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows" / "rows.py").write_text(
        "import datasets\nimport evaluate\n"
        "class Rows(evaluate.Metric):\n"
        "    def _info(self):\n"
        "        features = datasets.Features({'predictions': datasets.Value('string')})\n"
        "        return evaluate.MetricInfo('', '', features)\n"
        "    def _compute(self, predictions):\n"
        "        return {'rows': len(predictions)}\n"
    )
    monkeypatch.setattr(evaluate, "load", load)
    other = evaluate.load(str(tmp_path / "rows"), cache_dir=str(tmp_path))
    assert other.compute(predictions=PREDS) == {"rows": 6}
    assert type(evaluate.load("bertscore")).__module__ == "torchbertscore.compat.evaluate"


def test_add_and_add_batch_mix_strings_and_lists(metric, scorer):
    metric.add(prediction=PREDS[0], reference=REFS[0][0])
    metric.add(prediction=PREDS[1], reference=REFS[1])
    metric.add_batch(predictions=PREDS[2:], references=REFS[2:])
    assert_close(metric.compute(model_type=SMALL)["f1"], scorer.score(PREDS, REFS).f1)


def test_each_compute_has_its_own_idf(metric):
    for seed in (0, 1):
        preds, refs = corpus(6, seed)
        result = metric.compute(predictions=preds, references=refs, model_type=SMALL, idf=True)
        assert_close(result["f1"], Scorer(SMALL, idf=True).score(preds, refs).f1)


def test_combine(metric, scorer, tmp_path):
    both = evaluate.combine({"a": metric, "b": load("bertscore", cache_dir=str(tmp_path / "b"))})
    both.add(PREDS[0], REFS[0])
    both.add_batch(PREDS[1:], REFS[1:])
    assert_close(both.compute(model_type=SMALL)["b_f1"], scorer.score(PREDS, REFS).f1)


@pytest.mark.filterwarnings("ignore:texts in")
def test_the_cached_scorer_is_kept_while_the_arguments_are(metric, scorer):
    def f1(**options):
        return metric.compute(predictions=PREDS, references=REFS, model_type=SMALL, **options)["f1"]

    whole = scorer.score(PREDS, REFS).f1
    cut = Scorer(SMALL, max_length=6, long_text="truncate").score(PREDS, REFS).f1
    assert not hasattr(metric, "cached_bertscorer")
    metric.cached_bertscorer = bert_score.BERTScorer(SMALL)
    metric.cached_bertscorer._tokenizer.model_max_length = 6
    assert_close(f1(), cut)
    del metric.cached_bertscorer
    assert_close(f1(), whole)
    metric.cached_bertscorer._tokenizer.model_max_length = 6
    assert_close(f1(), cut)
    assert_close(f1(num_layers=2), Scorer(SMALL, num_layers=2).score(PREDS, REFS).f1)
    assert_close(f1(max_length=6), cut)  # one of our settings


def test_a_pickle_holds_no_token(tmp_path):
    metric = load("bertscore", cache_dir=str(tmp_path), keep_in_memory=True)
    options = {"predictions": PREDS, "references": REFS, "model_type": SMALL}
    result = metric.compute(**options, token="hf_secret", local_files_only=True)
    data = pickle.dumps(metric)
    assert b"hf_secret" not in data
    assert pickle.loads(data).compute(**options) == result


def test_nested_predictions_are_an_error_of_both_types(metric):
    with pytest.raises(ValueError, match=r"preds\[0\]") as caught:
        metric.compute(predictions=[["a", "b"]], references=["a"], model_type=SMALL)
    assert isinstance(caught.value, TypeError)


def test_an_empty_prediction_gives_a_warning(metric):
    with pytest.warns(BERTScoreWarning, match="1 of 2 examples have an empty"):
        metric.compute(predictions=["", "a"], references=["a", "a"], model_type=SMALL)
