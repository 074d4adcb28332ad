import json
import warnings
from itertools import permutations

import numpy as np
import pytest

from benchmarks.data import column, mean_pearson, read_rows
from tests.internals.core import is_copy, is_off_target, is_repeating, main
from tests.internals.encoder import BOUNDS, FAMILIES, pretend_cpu
from tests.support import DISTILBERT, SHARED, SMALL, run
from torchbertscore import BERTScore, Scorer, calibrate, compare

pytestmark = pytest.mark.shared
DATA = SHARED / "data"


@pytest.fixture(scope="module")
def wmt16():
    rows, metric = read_rows(DATA / "wmt16-da.jsonl"), BERTScore(DISTILBERT, cache_bytes=0)
    for start in range(0, len(rows), 64):
        batch = rows[start : start + 64]
        metric.update(column(batch, "prediction"), column(batch, "reference"))
    return rows, metric.scores()


def test_wmt16_gives_the_published_correlation(wmt16):
    rows, scores = wmt16
    print("mean r", mean_pearson(scores.f1, rows))
    assert mean_pearson(scores.f1, rows) == pytest.approx(0.6756659, abs=1e-5)


def test_intervals_cover_the_truth(wmt16):
    scores, rng = wmt16[1], np.random.default_rng(0)
    samples = (scores.select(rng.integers(len(scores), size=200).tolist()) for _ in range(2000))
    intervals = np.array([sample.interval(seed=seed) for seed, sample in enumerate(samples)])
    coverage = np.mean((intervals[:, 0] <= scores.mean()) & (scores.mean() <= intervals[:, 1]))
    print("coverage", coverage)
    assert 0.93 <= coverage <= 0.97


def test_false_alarms_come_at_the_stated_rate(scorer):
    """Two real systems, whose outputs change sides by a coin's toss, so that neither is better."""
    rows, rng = read_rows(DATA / "systems.jsonl"), np.random.default_rng(0)
    preds = [row["predictions"][name] for row in rows for name in ("Online-B", "Online-W")]
    both = scorer.score(preds, [row["references"][0] for row in rows for _ in "ab"])
    alarms = []
    for seed in range(2000):
        ours = 2 * rng.choice(len(rows), 200, replace=False) + rng.integers(2, size=200)
        a, b = both.select(ours.tolist()), both.select((ours ^ 1).tolist())
        alarms.append(compare(a, b, seed=seed).p_value < 0.05)
    print("false alarms", np.mean(alarms))
    assert 0.03 <= np.mean(alarms) <= 0.07


def test_compare_finds_the_system_that_people_ranked_last(capsys):
    assert main(["compare", "--data", str(DATA / "systems.jsonl"), "-m", SMALL, "--json"]) == 0
    last = json.loads(capsys.readouterr().out)["systems"][-1]
    assert last["name"] == "LT22" and len(last["p_values"]) == 3
    assert max(last["p_values"].values()) < 0.01


def test_windows_see_the_second_half_of_long_documents():
    rows = read_rows(DATA / "documents.jsonl")
    preds, refs = column(rows, "prediction"), column(rows, "reference")
    cut, whole = Scorer(SMALL, long_text="truncate"), Scorer(SMALL)
    long = [i for i, row in enumerate(rows) if row["lang"] == "en" and len(preds[i].split()) > 1000]
    changed = [preds[i][: len(preds[i]) // 2] + " " + preds[i - 9] for i in long]
    with warnings.catch_warnings(action="ignore"):
        before = [scorer.score(preds, refs) for scorer in (cut, whole)]
        after = [scorer.score(changed, [refs[i] for i in long]) for scorer in (cut, whole)]
    assert before[0].truncated > 70 and before[1].truncated == 0 and len(long) > 3
    assert (before[0].f1[long] - after[0].f1).abs().max() < 1e-6
    assert (before[1].f1[long] - after[1].f1).min() > 0.01


def test_memory_is_bounded_at_the_limit():
    code = (
        "from resource import *; from torchbertscore import Scorer;"
        f"scorer = Scorer({SMALL!r}, long_text='window'); scorer.score('a', 'b');"
        "before = getrusage(RUSAGE_SELF).ru_maxrss; scorer.score('a b ' * 16384, 'b c ' * 16384);"
        "print((getrusage(RUSAGE_SELF).ru_maxrss - before) // 1024)"
    )
    assert int(run("-c", code)) < 400  # MiB, where the whole matrix would take 4,096


def test_baselines_centre_unseen_unrelated_sentences(tmp_path):
    corpus = column(read_rows(DATA / "wmt17-da.jsonl"), "reference")
    calibrate.baseline(SMALL, corpus).save(tmp_path / "b.csv")
    unseen = sorted(set(column(read_rows(DATA / "wmt16-da.jsonl"), "reference")))
    np.random.default_rng(0).shuffle(unseen)
    for model, path in [
        (SMALL, tmp_path / "b.csv"),
        *((name, None) for name in ("all-MiniLM-L6-v2", "all-mpnet-base-v2", "ModernBERT-base")),
    ]:
        scorer = Scorer(model, lang="en", rescale_with_baseline=True, baseline_path=path)
        mean = scorer.score(unseen[:100], unseen[100:200]).mean()
        print(model, mean)
        assert abs(mean) < 0.03


def real_texts():
    """By data set: predictions, references and sources."""
    found = {
        name: [(r["prediction"], [r["reference"]], None) for r in read_rows(DATA / f"{name}.jsonl")]
        for name in ("wmt16-da", "wmt17-da", "wmt21-ted-mqm", "multilingual", "documents")
    }
    articles = {row["id"]: row["source"] for row in read_rows(DATA / "summeval-articles.jsonl")}
    summaries = read_rows(DATA / "summeval.jsonl")
    found["summeval"] = [(r["prediction"], r["references"], articles[r["id"]]) for r in summaries]
    return found


@pytest.mark.parametrize("sign", [is_repeating, is_copy, is_off_target])
def test_each_sign_marks_under_one_in_a_hundred_real_texts(sign):
    shares = {name: np.mean([sign(*row) for row in rows]) for name, rows in real_texts().items()}
    print(sign.__name__, shares)
    assert max(shares.values()) < 0.01


def test_each_sign_marks_texts_that_were_looped_copied_or_swapped():
    languages = {"en": read_rows(DATA / "wmt17-da.jsonl", 300)}
    for row in read_rows(DATA / "multilingual.jsonl"):
        languages.setdefault(row["lang"], []).append(row)
    pairs = [
        (ours["prediction"], [theirs["reference"]])
        for first, second in permutations(languages.values(), 2)
        for ours, theirs in zip(first, second, strict=True)
    ]
    texts = real_texts()
    real = texts["multilingual"] + texts["wmt17-da"] + texts["summeval"]
    copied = [*pairs, *((source, refs) for _, refs, source in texts["summeval"][::16])]
    shares = {
        "looped": np.mean([is_repeating(" ".join([p] * 4), refs, None) for p, refs, _ in real]),
        "copied": np.mean([is_copy(f"Sure! {text}", refs, text) for text, refs in copied]),
        "swapped": np.mean([is_off_target(text, refs, None) for text, refs in pairs]),
    }
    print(shares)
    assert min(shares.values()) > 0.95


def test_fastest_takes_bfloat16_for_the_one_deberta_that_keeps_its_bound(monkeypatch):
    model = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
    rows = read_rows(DATA / "wmt16-da.jsonl", 36)
    texts = column(rows, "prediction"), column(rows, "reference")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not known to keep")
        exact, low = (Scorer(model, encoder_dtype=d).score(*texts) for d in ("float32", "bfloat16"))
    assert 0 < (low.f1 - exact.f1).abs().max() < BOUNDS["bfloat16"]
    pretend_cpu(monkeypatch, {"avx512_vnni", "avx512_bf16"}, True)
    assert "|dtype:bfloat16|" in Scorer(model, encoder_dtype="fastest").signature
    assert "bfloat16" not in FAMILIES["deberta-v2"].measured
