import json
import pickle

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from tests.internals.core import engine_of, main
from tests.internals.encoder import FAMILIES, pretend_cpu, spoil_fused_layer
from tests.loops import Module, fit
from tests.support import (
    DISTILBERT,
    SMALL,
    assert_close,
    corpus,
    curve,
    folder_of,
    read_wandb,
    sentences,
)
from tests.tiny import save_tiny, save_tiny_nli
from torchbertscore import BERTScore, BERTScoreReward, BERTScoreWarning, Scorer, Scores, compare
from torchbertscore.compat import bert_score
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*has no baseline")

NLI = "cross-encoder/nli-deberta-v3-xsmall"  # the default, 280 MB
REFERENCE = "The flight leaves at nine and is on time."
FLIGHTS = [
    "The flight leaves at nine and is not on time.",
    "The flight leaves at two and is on time.",
    "The plane departs at nine, on schedule.",
]


def by_transformers(model, preds, refs, **options):
    folder = folder_of(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).float()
    columns = {label.lower(): number for number, label in model.config.id2label.items()}

    @torch.no_grad()
    def read(first, second):
        inputs = tokenizer(first, second, return_tensors="pt", **options)
        if not getattr(model.config, "type_vocab_size", 0):
            inputs.pop("token_type_ids", None)
        found = model(**inputs).logits[0].softmax(0)
        return found[[columns["entailment"], columns["contradiction"]]]

    both = torch.stack(
        [torch.stack([read(p, r), read(r, p)]) for p, r in zip(preds, refs, strict=True)]
    )
    return torch.stack([both[:, :, 0].mean(1), both[:, :, 1].amin(1)])


def checks(scores):
    return torch.stack([scores.entailment, scores.contradiction])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_nli("roberta", tmp_path_factory.mktemp("nli"))


@pytest.fixture(scope="module")
def real():
    return Scorer(DISTILBERT, entailment=True)


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if row.head])
def test_each_family_agrees_with_transformers_on_any_batching(family, tmp_path):
    save_tiny_nli(family, tmp_path)
    preds, refs = sentences(12, 0), sentences(12, 1)
    for batch_tokens in (16, 2048):
        scores = Scorer(SMALL, entailment=tmp_path, batch_tokens=batch_tokens).score(preds, refs)
        assert_close(checks(scores), by_transformers(tmp_path, preds, refs), 1e-5)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["deberta-v3", "roberta"])
@pytest.mark.filterwarnings("ignore:.*failed its check at load")
def test_two_token_types_and_the_configs_own_head_are_used(family, fused, tmp_path, monkeypatch):
    save_tiny_nli(family, tmp_path, type_vocab_size=2, pooler_hidden_act="tanh")
    if not fused:
        spoil_fused_layer(monkeypatch)
    preds, refs = ["a [SEP] river", *sentences(3, 0)], sentences(4, 1)
    scores = Scorer(SMALL, entailment=tmp_path).score(preds, refs)
    assert_close(checks(scores), by_transformers(tmp_path, preds, refs), 1e-5)


def test_a_false_sentence_wins_f1_and_loses_checked_f1(real):
    scores = real.score(FLIGHTS, [REFERENCE] * 3)
    assert_close(checks(scores), by_transformers(NLI, FLIGHTS, [REFERENCE] * 3), 1e-5)
    assert (scores.f1.argmin(), scores.checked_f1.argmax()) == (2, 2)
    assert scores.is_contradicted.tolist() == [True, True, False]
    assert scores.worst(1).predictions != scores.worst(1, "checked_f1").predictions
    z = (scores.f1 - (b := engine_of(real).unrelated_f1)) / (1 - b)
    lowered = z - scores.contradiction * (z - 0.5).clamp(min=0)
    assert_close(scores.checked_f1, 0.85 * lowered + 0.15 * scores.entailment)  # version 1
    rescaled = Scorer(real.settings, lang="en", rescale_with_baseline=True)
    assert_close(rescaled.score(FLIGHTS, [REFERENCE] * 3).checked_f1, scores.checked_f1)


def test_plain_scores_are_unchanged_and_stay_comparable(scorer, tiny, tmp_path):
    plain, checked = (s.score(*corpus(6)) for s in (scorer, Scorer(SMALL, entailment=tiny)))
    assert_close(checked, plain, 0)
    assert plain.checked_f1 is None and "nli:" not in plain.signature
    assert f"nli:{tiny.name}," in checked.signature and "formula:1," in checked.signature
    assert compare(plain, checked).p_value == compare(checked, checked, "checked_f1").p_value == 1
    other = Scorer(SMALL, entailment=save_tiny_nli("distilbert", tmp_path)).score(*corpus(6))
    with pytest.raises(ValueError, match="nli is"):
        compare(checked, other, "checked_f1")
    with pytest.raises(ValueError, match="entailment=True"):
        plain.mean("checked_f1")


def test_the_best_reference_is_checked_and_an_empty_text_gets_zero(tiny):
    scorer = Scorer(SMALL, entailment=tiny)
    several = scorer.score(["a green train", "", "a"], [["never", "the green train", ""], "a", ""])
    assert_close(
        several.checked_f1[0], scorer.score("a green train", "the green train").checked_f1[0]
    )
    assert several.checked_f1[1:].tolist() == [0, 0] and not checks(several)[:, 1:].any()


def test_a_long_pair_is_read_whole_in_windows_that_keep_step(tiny):
    def text(*runs):
        return "".join(f"{word} " * count for word, count in runs)

    preds = [text(("river", 58), ("train", 58)), text(("river", 115), ("train", 115)), "a"]
    refs = [text(("bridge", 42), ("green", 58)), "a bridge", "a"]
    scores = Scorer(SMALL, entailment=tiny).score(preds, refs)
    assert not scores.is_pair_cut.any() and not scores.warnings
    # The model takes 120 tokens. Each pair has two windows, whose probabilities are averaged.
    firsts = [text(("river", 58)), text(("river", 115)), "a"]
    lasts = [text(("train", 58)), text(("train", 115)), "a"]
    first = by_transformers(tiny, firsts, [text(("bridge", 42), ("green", 16)), *refs[1:]])
    last = by_transformers(tiny, lasts, [text(("green", 58)), *refs[1:]])
    assert (first[0] - last[0])[:2].abs().min() > 1e-4
    assert_close(checks(scores)[0], (first[0] + last[0]) / 2, 1e-5)


def test_a_long_pair_is_cut_evenly_on_request_and_compares_only_if_none_was(tiny):
    preds, refs = ["river " * 100, "river " * 200, "a"], ["bridge " * 100, "a bridge", "a"]
    cutting, whole = (Scorer(SMALL, entailment=tiny, long_text=k) for k in ("truncate", "window"))
    with pytest.warns(BERTScoreWarning, match="2 of 3 examples were together too long"):
        scores = cutting.score(preds, refs)
    assert scores.is_pair_cut.tolist() == [True, True, False] and scores.truncated == 0
    kept = ["river " * 58, "river " * 115, "a"], ["bridge " * 58, "a bridge", "a"]  # of 120 tokens
    assert_close(checks(scores), by_transformers(tiny, *kept), 1e-5)
    assert compare(scores, whole.score(preds, refs)).difference == 0
    with pytest.raises(ValueError, match="long_pairs is unset against window"):
        compare(scores, whole.score(preds, refs), "checked_f1")
    short = (scorer.score(["a", "b"], ["c", "d"]) for scorer in (cutting, whole))
    assert compare(*short, "checked_f1").difference == 0


def test_what_cannot_check_is_refused_at_construction(tmp_path):
    save_tiny("roberta", tmp_path / "plain")
    with pytest.raises(ValueError, match="expected an NLI model"):
        Scorer(SMALL, entailment=tmp_path / "plain")
    with pytest.raises(ValueError, match="runs on these families"):
        Scorer(SMALL, entailment=save_tiny_nli("bert", tmp_path / "bert"))
    with pytest.raises(TypeError, match="no place for entailment"):
        bert_score.BERTScorer(SMALL, entailment=True)
    for kind in (BERTScore, BERTScoreReward):
        with pytest.raises(ValueError, match="needs the setting entailment=True"):
            kind(SMALL, measure="checked_f1")


def test_another_language_and_a_missing_baseline_warn(tiny):
    with pytest.warns(BERTScoreWarning, match="reads only 'en', and the language is 'de'"):
        Scorer(DISTILBERT, lang="de", entailment=NLI)
    with pytest.warns(BERTScoreWarning, match="has no baseline"):
        Scorer(SMALL, entailment=tiny)


def test_the_metric_and_the_reward_give_checked_f1_also_after_a_pickle(tiny):
    scores = Scorer(SMALL, entailment=tiny).score(*corpus(9))
    metric = pickle.loads(pickle.dumps(BERTScore(SMALL, entailment=tiny)))
    means = metric(*corpus(9))
    assert list(means) == list(dict(metric.items())) == list(metric.compute())
    assert_close(means["bertscore_contradicted"], (scores.contradiction > 0.5).float().mean())
    assert_close(
        [means["bertscore_checked_f1"], metric.checked_f1.compute()],
        [scores.mean("checked_f1")] * 2,
    )
    reward = BERTScoreReward(SMALL, entailment=tiny, measure="checked_f1")
    assert_close(reward(scores.predictions, reference=scores.references), scores.checked_f1, 1e-5)


def test_a_checkpoint_can_follow_it_and_wandb_shows_the_contradicted(real, tmp_path):
    class Flights(Module):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 0:
                self.bertscore.update(
                    FLIGHTS[2 * self.current_epoch % 4 :],
                    [REFERENCE] * (3, 1)[self.current_epoch % 2],
                )

    best = ModelCheckpoint(tmp_path, "{epoch}", "bertscore_checked_f1", mode="max")
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    fit(Flights(BERTScore(real.settings)), BERTScoreCallback(worst=5), best, logger=logger)
    logger.experiment.finish()
    assert "epoch=1" in best.best_model_path
    run = read_wandb(tmp_path)
    assert len(curve(run["history"], "bertscore_checked_f1_low")) == 3
    path = curve(run["history"], "bertscore_contradicted_examples.path")[0][1]
    table = json.loads((run["files"] / path).read_text())
    assert {row[table["columns"].index("prediction")] for row in table["data"]} == set(FLIGHTS[:2])
    assert_close([v for _, v in curve(run["history"], "bertscore_contradicted")], [2 / 3, 0, 2 / 3])


def test_the_command_prints_saves_compares_and_reports_it(real, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"a": FLIGHTS, "b": FLIGHTS[2:] * 3, "r": [REFERENCE] * 3}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    for name in "ba":
        line = f"score -c {name}.txt -r r.txt -m {DISTILBERT} --entailment -o {name}.jsonl"
        assert main(line.split()) == 0
    scores = real.score(FLIGHTS, [REFERENCE] * 3)
    assert capsys.readouterr().out.endswith("contradicted: 0.666667\n")
    assert list(Scores.load("a.jsonl").to_dataframe()) == list(scores.to_dataframe())
    assert_close(Scores.load("a.jsonl").checked_f1, scores.checked_f1, 1e-5)
    for measure, winner in (("f1", "a.jsonl"), ("checked_f1", "b.jsonl")):
        assert (
            main(f"compare a.jsonl b.jsonl --measure {measure} --json --report r.html".split()) == 0
        )
        assert json.loads(capsys.readouterr().out)["systems"][0]["name"] == winner
    assert "contradicted (2)" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "wanted", "expected"),
    [
        (["avx512_vnni"], "fastest", "float32"),
        (["avx512_bf16"], "bfloat16", "float32"),
        (["avx512_vnni"], "int8", "float32"),
    ],
)
def test_nli_takes_only_dtypes_with_a_bound(flags, wanted, expected, tmp_path, monkeypatch):
    save_tiny_nli("roberta", tmp_path, hidden_size=768)  # a narrower model would keep float32
    pretend_cpu(monkeypatch, flags, True)
    engine = engine_of(Scorer(DISTILBERT, entailment=tmp_path, encoder_dtype=wanted))
    assert engine.embedders["entailment"].encoder.plan.dtype == expected
