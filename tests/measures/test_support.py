import json
import pickle
import random

import pytest
import torch
import transformers
from lightning.pytorch.loggers import WandbLogger

from tests.internals.core import engine_of
from tests.loops import Summarizer, fit, loader
from tests.support import SMALL, SMALL_NLI, assert_close, curve, folder_of, read_wandb, sentences
from tests.tiny import save_tiny_nli
from torchbertscore import (
    BERTScore,
    BERTScoreReward,
    BERTScoreWarning,
    Scorer,
    Scores,
    bert_score,
    compare,
)
from torchbertscore.lightning import BERTScoreCallback

FACT = "The council closed the old bridge on Monday."
ARTICLE = (
    f"It rained for a week. Dr. Lund said that the river rose by 2.5 metres. {FACT} Ferries run "
    "every hour. Tickets cost three euros. The school stays open. Repairs begin in May."
)
TRUE, FALSE = "The bridge was shut by the council.", "The council opened a new airport."


@pytest.fixture(scope="module")
def real():
    return Scorer(SMALL, support=SMALL_NLI)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_nli("roberta", tmp_path_factory.mktemp("nli"))


def score(scorer, preds, sources):
    return scorer.score(preds, ["A reference."] * len(preds), sources=sources)


def test_a_false_sentence_is_found_beside_its_evidence_and_f1_stays(real, scorer):
    preds = [TRUE, FALSE, f"{TRUE} {FALSE}", "", "?!"]
    scores = score(real, preds, [ARTICLE] * 5)
    true, false, mixed, *empty = scores.support.tolist()
    assert true > 0.5 > 0.2 > false > 0 and empty == [0, 0]
    assert mixed == pytest.approx((true + false) / 2, abs=1e-6)
    assert [claim["text"] for claim in scores.claims[2]] == [TRUE, FALSE]
    assert FACT in scores.claims[0][0]["evidence"] and len(scores.claims[0][0]["evidence"]) <= 4
    assert_close(scores, score(scorer, preds, None), 0)


def test_a_claim_mixes_transformers_own_entailment_with_its_word_pairs(real):
    ((claim,),) = score(real, [TRUE], [ARTICLE]).claims
    folder = folder_of(SMALL_NLI)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).float()
    with torch.no_grad():
        logits = model(**tokens(" ".join(claim["evidence"]), TRUE, return_tensors="pt")).logits
    entailed = logits[0].softmax(0)[model.config.label2id["entailment"]]
    shared = 1 / 6  # "the council"
    assert_close(claim["support"], entailed * (1 + shared) / 2, 1e-5)


def test_it_depends_on_its_example_alone(tiny):
    rng, pool = random.Random(0), [text.capitalize() for text in sentences(60, 0, longest=9)]
    sources = rng.choices([" ".join(rng.sample(pool, 12)) for _ in range(4)], k=12)
    preds = [" ".join(rng.sample(pool, 2)) for _ in sources]
    together = score(Scorer(SMALL, support=tiny, batch_tokens=16), preds, sources)
    cold = Scorer(SMALL, support=tiny, cache_bytes=0)
    alone = [score(cold, [p], [s]).support for p, s in zip(preds, sources, strict=True)]
    assert_close(together.support, torch.cat(alone))


def test_a_source_is_embedded_once_for_all_predictions_and_epochs(tiny, embedded):
    scorer = Scorer(SMALL, support=tiny)
    (ids,) = (tuple(text.ids) for text in engine_of(scorer).tokenizer([FACT]))
    for epoch in range(2):
        score(scorer, sentences(3, epoch), [ARTICLE] * 3)
    assert embedded.count(ids) == 1


def test_a_long_source_is_read_to_its_end_and_a_longer_one_is_refused(real):
    filler = " ".join(text.capitalize() for text in sentences(150, 1))
    for source in (f"{filler} {FACT}", f"{filler.replace('.', '')} {FACT}"):
        scores = score(real, [FACT], [source])
        assert any(FACT[-20:] in text for text in scores.claims[0][0]["evidence"])
        assert scores.support > 0.6 and not scores.warnings
    with pytest.raises(ValueError, match=r"sources\[1\] is read whole"):
        score(real, [TRUE, TRUE], [FACT, filler * 50])


def test_an_example_without_a_source_is_refused_by_update(tiny):
    metric = BERTScore(SMALL, support=tiny)
    with pytest.raises(ValueError, match="no sources were given"):
        metric.update([TRUE], [FACT])
    with pytest.raises(ValueError, match=r"sources\[1\] is empty"):
        metric.update([TRUE, TRUE], [FACT, FACT], sources=[ARTICLE, None])
    assert not metric.batches
    with pytest.raises(ValueError, match="needs the setting support=True"):
        BERTScore(SMALL, measure="support")
    with pytest.raises(ValueError, match=r"support is .* expected an NLI model"):
        Scorer(SMALL, support=SMALL)


def test_it_is_saved_pickled_signed_and_compared(real, scorer, tiny, tmp_path):
    good, bad = (
        score(real, [f"{text} {k}" for k in "123"], [ARTICLE] * 3) for text in (TRUE, FALSE)
    )
    good.save(tmp_path / "good.jsonl")
    for twin in (Scores.load(tmp_path / "good.jsonl"), pickle.loads(pickle.dumps(good))):
        assert twin.claims == good.claims and torch.equal(twin.support, good.support)
    assert f"support:{SMALL_NLI}," in good.signature
    assert abs(compare(good, bad, measure="support").difference) > 0.2
    assert compare(good, score(scorer, good.predictions, None)).difference == 0
    other = bert_score(good.predictions, good.references, SMALL, sources=good.sources, support=tiny)
    with pytest.raises(ValueError, match="support is"):
        compare(good, other, measure="support")


def test_a_reward_takes_the_prompt_or_a_named_column_as_its_source(real):
    expected = score(real, [TRUE, FALSE], [ARTICLE] * 2).support.tolist()
    reward = BERTScoreReward(real.settings, measure="support")
    assert reward([TRUE, FALSE, ""], prompts=[ARTICLE] * 3) == pytest.approx([*expected, 0])
    assert reward([TRUE], prompts=[[{"role": "user", "content": ARTICLE}]])[0] > 0.5
    named = BERTScoreReward(real.settings, measure="support", source_column="article")
    named = pickle.loads(pickle.dumps(named))
    assert named([TRUE, TRUE], article=[ARTICLE, None]) == [pytest.approx(expected[0]), None]
    with pytest.warns(BERTScoreWarning, match="no reward, since its source has 40,000 tokens"):
        found = reward([TRUE, TRUE], prompts=["river " * 40_000, ARTICLE])
    assert found == [None, pytest.approx(expected[0])]
    with pytest.raises(ValueError, match="name the right one with source_column="):
        named([TRUE], prompts=[ARTICLE])


def test_wandb_shows_the_least_supported_sentences_and_the_signs(real, tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    module = Summarizer(BERTScore(real.settings))
    fit(module, BERTScoreCallback(worst=5), validation=loader(3), logger=logger, epochs=1)
    logger.experiment.finish()
    run = read_wandb(tmp_path)
    for key in ("support", "support_low", "repeating", "copies", "off_target"):
        assert len(curve(run["history"], f"bertscore_{key}")) == 1
    path = curve(run["history"], "bertscore_unsupported.path")[0][1]
    table = json.loads((run["files"] / path).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    supports = [row["least_support"] for row in rows]
    assert supports == sorted(supports) and len(rows) == 3
    assert all("is open" in r["least_supported"] and "closed" in r["evidence"] for r in rows)
