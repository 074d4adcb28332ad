import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from tests.internals.core import holm, mean_interval
from tests.support import SMALL, assert_close, corpus, sentences
from torchbertscore import Comparison, Scorer, Scores, compare


@pytest.fixture(scope="module")
def scores(scorer):
    preds, refs = corpus(30)
    preds[:3] = ["", 'a "quoted"\u2028line\n', "今天 \ud800 the river"]
    return scorer.score(preds, refs, ids=range(30), groups=["b", "a", None] * 10)


def test_groups_and_worst_keep_each_example_whole(scores):
    groups = scores.by_group()
    assert list(groups) == ["a", "b"] and groups["a"].ids == list(range(1, 30, 3))
    assert_close(groups["a"].f1, scores.f1[1::3], 0)
    worst = scores.worst(4)
    assert_close(worst.f1, scores.f1.sort().values[:4], 0)
    assert worst.predictions == [scores.predictions[i] for i in worst.ids]
    assert (len(scores.worst(99)), len(scores.worst(0)), worst.empty) == (30, 0, 1)


def test_scores_print_and_convert(scores):
    assert f"f1={scores.mean():.4f}, empty=1" in repr(scores)
    assert [line.split()[:2] for line in str(scores).splitlines()[1:4]] == [
        ["all", "30"],
        ["a", "10"],
        ["b", "10"],
    ]
    frame = scores.select(range(3, 30)).to_dataframe()
    assert frame["f1"].tolist() == scores.f1[3:].tolist()


def test_a_few_examples_print_with_their_texts_and_text_stays_text(scorer, scores):
    assert "\n" not in repr(scores) and scores.predictions[5] not in str(scores)
    few = scorer.score(
        ["<b>a</b> \x1b[2J \ud800", "a " * 400], [["no", "<b>a</b>"], "a"], ids=[7, 3]
    )
    for shown in (repr(few), str(few)):
        assert f"id 7, precision {few.precision[0]:.4f}" in shown and len(shown) < 1200
        assert "reference:  '<b>a</b>'" in shown and "\x1b" not in shown
    page = few._repr_html_()
    assert "&lt;b&gt;a" in page and page.encode().count(b"<tr>") == 3
    assert "and 10 more" in scores._repr_html_() and "examples=0" in few.worst(0)._repr_html_()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_scores_load_whole(scores, tmp_path, encoding):
    path = tmp_path / "scores.jsonl"
    scores.save(path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    loaded = Scores.load(path)
    for name, value in vars(scores).items():
        found = getattr(loaded, name)
        assert torch.equal(found, value) if torch.is_tensor(value) else found == value


def test_a_cut_newer_or_foreign_file_is_refused(scores, tmp_path):
    path = tmp_path / "scores.jsonl"
    scores.save(path)
    header, *lines = path.read_text("utf-8").splitlines()
    newer = json.dumps(json.loads(header) | {"version": 4})
    for content, message in [
        ([header, *lines[:-1]], "29 of its 30"),
        ([newer, *lines], "upgrade"),
        ([header.replace('"version": 3', '"version": "3"'), *lines], "damaged"),
        ([header, json.dumps(json.loads(lines[0]) | {"f1": float("nan")}), *lines[1:]], "NaN"),
        ([header, json.dumps(json.loads(lines[0]) | {"prediction": None}), *lines[1:]], "no text"),
        (lines, "not in the torchbertscore.scores format"),
    ]:
        path.write_text("\n".join(content), "utf-8")
        with pytest.raises(ValueError, match=message):
            Scores.load(path)


def test_the_interval_is_seeded_and_near_the_normal_one(scorer):
    scores = scorer.score(sentences(300, 0), sentences(300, 1))
    low, high = scores.interval()
    assert scores.select(range(299, -1, -1)).interval() == (low, high) != scores.interval(seed=1)
    assert low < scores.mean() < high
    assert high - low == pytest.approx(2 * 1.96 * stats.sem(scores.f1.numpy()), rel=0.08)
    assert scores.worst(1).interval() == (scores.worst(1).mean(),) * 2
    with pytest.raises(ValueError, match="confidence is 95"):
        scores.interval(confidence=95)


def test_compare_gives_a_minus_b_and_pairs_by_id(scorer, scores):
    perfect = scorer.score([r[0] for r in scores.references], scores.references, ids=range(30))
    result = compare(scores, perfect)
    assert result.difference == pytest.approx(scores.mean() - 1, abs=1e-6)
    assert result.interval[0] < result.difference < result.interval[1] < 0
    assert result.p_value < 0.001
    same = compare(scores, scores.worst(30))
    assert (same.difference, same.interval, same.p_value) == (0, (0, 0), 1)


def test_a_comparison_names_the_examples_that_lost_and_gained(scorer):
    refs = sentences(5, 0)
    a = scorer.score([refs[0], "", refs[2], "winter", refs[4]], refs, ids=range(5))
    b = scorer.score([refs[0], refs[1], "song", refs[3], refs[4]], refs, ids=range(5))
    result = pickle.loads(pickle.dumps(compare(a, b.select([4, 2, 0, 1, 3]), "recall")))
    assert_close(result.differences, a.recall - b.recall)
    now, before = result.regressions(4)
    assert now.ids == before.ids == [1, 3] and before.predictions == [refs[1], refs[3]]
    assert result.regressions(1)[0].predictions == [""]
    assert [part.predictions for part in result.improvements(9)] == [[refs[2]], ["song"]]
    with pytest.raises(ValueError, match="holds no examples"):
        Comparison(0, (0, 0), 1).regressions(1)


def test_holms_correction_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert (holm([0.6, 0.9]), holm([])) == ([1, 1], [])


def test_the_interval_is_the_same_on_every_scipy():
    values = np.linspace(0, 1, 50) ** 2
    assert mean_interval(values, 0.9, 3) == pytest.approx((0.264947938, 0.407455227), abs=1e-9)


def test_the_p_value_agrees_with_the_exact_permutation_test(scores):
    gaps = np.random.default_rng(0).normal(0.3, 1, 12)
    exact = stats.permutation_test((gaps,), np.mean, permutation_type="samples").pvalue
    a, b = (dataclasses.replace(scores.worst(12), f1=torch.tensor(v)) for v in (gaps, 0 * gaps))
    assert compare(a, b).p_value == pytest.approx(exact, abs=0.03)


def test_compare_refuses_other_settings_and_references_but_not_another_dtype(scorer):
    preds, refs = corpus(5)
    scores = scorer.score(preds, refs)
    with pytest.raises(ValueError, match="layer is 1 against 2"):
        compare(scores, Scorer(SMALL, num_layers=2).score(preds, refs))
    with pytest.raises(ValueError, match="different references at example 0"):
        compare(scores, scorer.score(preds, refs[::-1]))
    signature = scores.signature.replace("float32", "int8").replace("score:0", "score:9")
    assert compare(scores, dataclasses.replace(scores, signature=signature)).p_value == 1
    assert scores.f1.dtype == torch.float32
