import math
import pickle
import random
import warnings

import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.internals.core import engine_of
from tests.support import (
    DISTILBERT,
    ROOT,
    SMALL,
    assert_close,
    by_definition,
    corpus,
    folder_of,
    run,
    sentences,
    stacked,
)
from tests.tiny import save_tiny, save_tiny_nli
from torchbertscore import BERTScore, BERTScoreWarning, Scorer, Scores, bert_score, compare


@pytest.mark.parametrize("idf", [False, True])
def test_scores_follow_the_definition(idf):
    preds, refs = corpus(9)
    refs[3] = refs[4]  # repeats count in idf
    folder = folder_of(SMALL)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    documents = [set(tokenizer.encode(ref)) for texts in refs for ref in texts]

    def embed(text):
        ids = tokenizer.encode(text)
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0].detach()
        rarity = [
            math.log((len(documents) + 1) / (sum(i in d for d in documents) + 1)) for i in ids
        ]
        return states, rarity if idf else [0, *[1] * (len(ids) - 2), 0]

    expected = []
    for pred, texts in zip(preds, refs, strict=True):
        (p, p_weights), others = embed(pred), map(embed, texts)
        expected.append(torch.stack([by_definition(p, r, p_weights, w) for r, w in others]).amax(0))
    assert_close(bert_score(preds, refs, SMALL, idf=idf), torch.stack(expected).T)


def test_a_known_pair_and_its_rescaling():
    raw = bert_score("general kenobi", "the sun is shining", DISTILBERT)
    assert_close(raw, [[0.5584042], [0.5889029], [0.5732481]], 1e-5)
    scorer = Scorer(DISTILBERT, lang="en", rescale_with_baseline=True)
    listed = scorer.signature.partition("|baseline:")[2].partition("|")[0]
    baseline = torch.tensor([[float(value)] for value in listed.split(",")])
    rescaled = scorer.score("general kenobi", "the sun is shining")
    assert_close(rescaled, (stacked(raw) - baseline) / (1 - baseline))
    assert rescaled.f1 < 0


@pytest.mark.parametrize("seed", range(6))
def test_batching_order_neighbours_and_cache_move_no_score(scorer, seed):
    rng = random.Random(seed)
    preds, refs = corpus(40, seed)
    preds[7], preds[30], refs[20] = preds[2], refs[5][0], refs[1]
    whole = stacked(scorer.score(preds, refs))
    other = Scorer(
        SMALL, batch_tokens=rng.choice([1, 9, 50, 300]), cache_bytes=rng.choice([0, 10**5, 10**9])
    )
    for _ in range(4):
        rows = rng.sample(range(40), rng.randint(1, 40))
        assert_close(other.score([preds[i] for i in rows], [refs[i] for i in rows]), whole[:, rows])


@pytest.mark.parametrize("seed", range(3))
def test_swapping_the_sides_swaps_precision_and_recall(scorer, seed):
    a, b = sentences(30, seed), sentences(30, seed + 50)
    assert_close(scorer.score(a, b), stacked(scorer.score(b, a))[[1, 0, 2]])


def test_identical_texts_never_score_above_one(scorer):
    scores = stacked(scorer.score(sentences(60, 0), sentences(60, 0)))
    assert scores.max() <= 1
    assert_close(scores, torch.ones(3, 60))


def test_empty_text_scores_zero_and_is_counted(scorer):
    scores = scorer.score(["", " \n", "\u200b", "a", "a"], ["a", "a", "a", "", ["", "a"]])
    assert_close(scores, [[0, 0, 0, 0, 1]] * 3)
    assert (scores.empty, scores.best_reference.tolist()) == (5, [0, 0, 0, 0, 1])
    assert len(scorer.score([], [])) == 0


def test_all_zero_idf_weighs_evenly_with_one_warning(scorer):
    weighted = Scorer(SMALL, idf=True)
    with pytest.warns(BERTScoreWarning, match="weighted evenly") as caught:
        scores = [weighted.score("a green engine", "the old train") for _ in range(2)]
    assert len(caught) == 1
    assert_close(scores[0].recall, scorer.score("a green engine", "the old train").recall)


def test_truncation_warns_once_and_counts():
    scorer = Scorer(SMALL, max_length=6, long_text="truncate")
    with pytest.warns(BERTScoreWarning, match="cut at 6 tokens") as caught:
        scorer.score("a b c d e", "a")
        scores = scorer.score(["a b c d e", "a b c d"], ["a b c d x", "a b c d"])
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert scores.is_truncated.tolist() == [True, False]
    assert_close(scores.f1, [1, 1])


def test_unknown_tokens_warn():
    with pytest.warns(BERTScoreWarning, match="unknown to the model"):
        assert_close(Scorer(SMALL).score("\U0001f3c6", "\U0001f389").f1, [1])


def test_lone_surrogates_are_scored(scorer):
    assert_close(scorer.score("a \ud83d river", "a river").f1, [1])


def test_a_one_token_t5_text_is_not_empty():
    scores = Scorer("google-t5/t5-small", num_layers=1).score(["yes", ""], ["yes", "yes"])
    assert_close(scores.f1, [1, 0])


def test_ids_count_once_and_keep_their_order():
    scorer = Scorer(SMALL)  # the shared one may have given this warning already
    with pytest.warns(BERTScoreWarning, match="ids repeat"):
        scores = scorer.score(["b", "a", "x"], ["b", "a", "b"], ids=[10, 9, 10])
    assert (scores.ids, scores.predictions) == ([10, 9], ["b", "a"])
    with pytest.raises(ValueError, match="id 1 came with different references"):
        scorer.score(["a", "a"], ["a", "b"], ids=[1, 1])


def test_scores_land_on_their_own_rows_of_a_data_frame(scorer):
    preds, refs = sentences(4, 0), sentences(4, 1)
    frame = pd.DataFrame({"p": preds, "r": refs, "id": [3, 1, 2, 0]}, index=list("wxzy"))
    scores = scorer.score(frame.p, frame.r, ids=frame.id)
    assert_close(scores, scorer.score(preds, refs))
    joined = frame.join(scores.worst(4).to_dataframe(), rsuffix="_scored")
    assert joined.prediction.tolist() == preds and joined.id.equals(joined.id_scored)
    assert bert_score(frame.p, frame.r, SMALL).to_dataframe().index.equals(frame.index)
    backwards = scorer.score(preds[::-1], refs[::-1], ids=frame.id[::-1])
    assert compare(scores, backwards).difference == pytest.approx(0, abs=1e-6)


def test_by_default_the_end_of_a_long_text_is_scored():
    document = " ".join(sentences(12, 0))
    looping = document[: len(document) // 2] + " the river" * 40
    scores = Scorer(SMALL, max_length=32).score([document, looping], [document] * 2)
    assert scores.f1[1] < 0.95 < scores.f1[0] and not (scores.warnings or scores.truncated)


def test_long_text_stands_against_comparing_only_if_both_sides_had_a_long_text(tmp_path):
    def saved(long_text, prediction):
        with warnings.catch_warnings(action="ignore"):
            scores = Scorer(SMALL, max_length=8, long_text=long_text).score(prediction, "a river")
        scores.save(tmp_path / "scores.jsonl")
        return Scores.load(tmp_path / "scores.jsonl")

    short, long = "the river", "the river " * 9
    for cut, whole in [(short, short), (short, long), (long, short)]:
        compare(saved("truncate", cut), saved("window", whole))
    with pytest.raises(ValueError, match="long_text is truncate against window"):
        compare(saved("truncate", long), saved("window", long))


def test_a_runaway_prediction_is_cut_and_such_a_reference_is_refused_by_update():
    metric, runaway = BERTScore(SMALL, num_layers=0), "a " * 40_000
    with pytest.raises(ValueError, match=r"target\[1\] has 40,000 tokens"):
        metric.update(["a", "a"], ["a", runaway])
    metric.update([runaway + "river", "a " * 32_768], ["a river"] * 2)
    with pytest.warns(BERTScoreWarning, match="cut at 32,768 tokens"):
        scores = metric.scores()
    assert scores.is_truncated.tolist() == [True, False]
    assert_close(scores.f1[0], scores.f1[1])


def test_a_stored_scorer_keeps_its_settings():
    stored = pickle.loads((ROOT / "tests/released/0.2.0/Scorer.pickle").read_bytes())
    assert stored.settings.long_text == "truncate" and "long_text:truncate" in stored.signature


def test_models_in_relative_folders_outlast_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny("bert", tmp_path / "encoder")
    save_tiny_nli("roberta", tmp_path / "nli")
    with warnings.catch_warnings(action="ignore"):
        here, moved = (Scorer("./encoder", entailment="./nli", support="./nli") for _ in range(2))
    expected = here.score("a river", "the river", sources="the old river")
    monkeypatch.chdir(tmp_path / "nli")
    found = moved.score("a river", "the river", sources="the old river")
    assert found.signature == expected.signature
    assert (found.checked_f1, found.support) == (expected.checked_f1, expected.support)


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: Scorer(SMALL, batch_size=16), "leave it out, since texts are batched by"),
        (lambda: Scorer(SMALL, predictions=["a"]), "pass the texts when you score"),
        (lambda: bert_score(predictions=["a"], target=["a"]), "did you mean 'preds'"),
        (lambda: bert_score(["a"], references=["a"]), "did you mean 'target'"),
    ],
)
def test_habits_from_other_libraries_get_the_right_hint(call, hint):
    with pytest.raises(TypeError, match=hint):
        call()


def test_the_signature_tells_apart_all_that_changes_a_score():
    changes = [
        {},
        {"num_layers": 2},
        {"idf": True},
        {"max_length": 100},
        {"long_text": "truncate"},
        {"encoder_dtype": "bfloat16"},
        {"lang": "en", "rescale_with_baseline": True},
    ]
    assert len({Scorer(DISTILBERT, **change).signature for change in changes}) == len(changes)
    same = Scorer(f"distilbert/{DISTILBERT}", batch_tokens=5, cache_bytes=0)
    assert same.signature == Scorer(DISTILBERT).signature


class Labelled(Scorer):
    def __init__(self):
        super().__init__(SMALL)
        self.source, self.pipeline, self.definition = "news", "mine", "plain"


def test_a_subclass_has_its_own_attributes_also_in_a_pickle(scorer):
    twin = pickle.loads(pickle.dumps(Labelled()))
    assert (twin.source, twin.pipeline, twin.definition) == ("news", "mine", "plain")
    assert_close(twin.score(*corpus(4)), scorer.score(*corpus(4)))


def test_scorers_share_one_encoder_and_pickles_hold_none(scorer):
    ours, theirs = (
        engine_of(s).embedder.encoder.network for s in (scorer, Scorer(SMALL, idf=True))
    )
    assert ours is theirs
    stored = pickle.dumps(scorer)
    assert len(stored) < 5000
    assert_close(pickle.loads(stored).score(*corpus(4)), scorer.score(*corpus(4)))


def test_progress_is_quiet_in_logs_unless_asked_for(capsys):
    Scorer(SMALL).score(*corpus(4))
    assert capsys.readouterr() == ("", "")
    Scorer(SMALL, progress=True).score(*corpus(4))
    assert "BERTScore" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"batch_tokens": 8}, {"num_layers": 0}])
def test_pairwise_equals_score_and_embeds_each_text_once(settings, embedded):
    scorer = Scorer(SMALL, cache_bytes=0, **settings)
    preds, refs = [*sentences(7, 1), "", "a"], ["a", *sentences(5, 2), "", "a"]
    matrices = stacked(scorer.pairwise(preds, refs))
    assert len(embedded) == len(set(embedded)) == len({*preds, *refs} - {""})
    assert matrices.shape == (3, 9, 8)
    assert_close(matrices.flatten(1), scorer.score([p for p in preds for _ in refs], refs * 9))
    assert scorer.pairwise([], refs).f1.shape == (0, 8)


def test_pairwise_takes_idf_from_target_and_rescales():
    scorer = Scorer(DISTILBERT, num_layers=1, lang="en", idf=True, rescale_with_baseline=True)
    preds, refs = sentences(6, 1), sentences(6, 2)
    with warnings.catch_warnings(action="ignore"):
        diagonal = stacked(scorer.pairwise(preds, refs)).diagonal(dim1=1, dim2=2)
        assert_close(diagonal, scorer.score(preds, refs))


@pytest.mark.slow
def test_importing_pulls_in_no_framework_and_a_warm_cache_needs_no_network(scorer):
    code = (
        "import sys, torchbertscore as t; assert 'torch' not in sys.modules;"
        "import socket; socket.socket.connect = socket.getaddrinfo = lambda *a, **k: sys.exit(3);"
        f"print(t.bert_score('a', 'a', {SMALL!r}).f1.item());"
        "assert not {'lightning', 'hydra', 'wandb', 'matplotlib'} & set(sys.modules)"
    )
    assert float(run("-c", code)) == pytest.approx(1)
