"""A measure is defined in one place, and every adapter gives each measure under its own name."""

import json
import pickle
import re
from typing import ClassVar

import pytest
import transformers
from lightning.pytorch.loggers import CSVLogger

from tests import trainers
from tests.internals.core import EXTRA_MEASURES, ExtraMeasure, main
from tests.loops import Module, Summarizer, expected, fit, loader, logged
from tests.support import ROOT, SMALL, assert_close, corpus
from tests.tiny import save_tiny_nli
from torchbertscore import BERTScore, BERTScoreReward, Scorer, Scores, bert_score, compare, hf
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*has no baseline")


class Brevity(ExtraMeasure):
    name = setting = title = "brevity"
    description = "is the reference's share of the characters of both texts."
    columns: ClassVar = {"brevity": float, "is_wordy": bool}
    shares: ClassVar = {"wordy": "is_wordy"}
    flags: ClassVar = {"is_wordy": "wordy"}

    def is_on(self, settings):
        return True

    def score(self, share):
        pairs = zip(share.predictions, share.references, strict=True)
        values = [len(ref) / len(pred + ref) for pred, ref in pairs]
        return {"brevity": values, "is_wordy": [value < 0.5 for value in values]}


def test_a_toy_measure_is_logged_saved_compared_and_rewarded(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(EXTRA_MEASURES, "brevity", Brevity())
    monkeypatch.chdir(tmp_path)
    scorer = Scorer(SMALL)
    a, b = scorer.score(["abc", "a"], ["a", "abc"]), scorer.score(["a", "abc"], ["a", "abc"])
    assert a.brevity.tolist() == [0.25, 0.75] and a.worst(1, "brevity").is_wordy.tolist() == [True]

    logger = CSVLogger(tmp_path)
    fit(Module(BERTScore(SMALL)), BERTScoreCallback(), logger=logger)
    epochs = [expected(scorer, 10, epoch) for epoch in range(3)]
    assert_close(logged(logger, "bertscore_brevity"), [s.mean("brevity") for s in epochs])
    assert_close(logged(logger, "bertscore_wordy"), [s.is_wordy.float().mean() for s in epochs])

    a.save("a.jsonl")
    b.save("b.jsonl")
    for twin in (Scores.load("a.jsonl"), pickle.loads(pickle.dumps(a))):
        assert twin.to_dataframe().brevity.tolist() == [0.25, 0.75]
    assert compare(a, b, "brevity").differences.tolist() == [-0.25, 0.25]
    assert main(["compare", "a.jsonl", "b.jsonl", "--measure=brevity", "--report=r.html"]) == 0
    assert "brevity" in capsys.readouterr().out
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "wordy (1)" in page and "share of the characters of both texts" in page

    assert BERTScoreReward(SMALL, measure="brevity")(["abc"], reference=["a"]) == [0.25]


def test_few_source_files_name_a_measure():
    naming = [
        path.name
        for path in (ROOT / "src").rglob("*")
        if path.suffix in (".py", ".js", ".html")
        and re.search("entailment|checked_f1", path.read_text("utf-8"))
    ]
    assert len(naming) <= 10, naming


@pytest.fixture(scope="module")
def all_on(tmp_path_factory):
    nli = save_tiny_nli("roberta", tmp_path_factory.mktemp("nli"))
    return {"model": SMALL, "entailment": nli, "support": nli}


def assert_means(found, scores, prefix="bertscore_"):
    """By key. No two of the means are alike, so a swap would show."""
    names = ("precision", "recall", "f1", "checked_f1", "support")
    means = {name: scores.mean(name) for name in names}
    means["contradicted"] = float((scores.contradiction > 0.5).double().mean())
    assert len({round(mean, 4) for mean in means.values()}) == len(means)
    assert {name: float(found[prefix + name]) for name in means} == pytest.approx(means, abs=1e-5)


def test_the_metric_the_function_and_the_reward_give_every_measure(all_on):
    (preds, refs), sources = corpus(6), corpus(6, seed=1)[0]
    scores = Scorer(**all_on).score(preds, refs, sources=sources)
    metric = BERTScore(**all_on)
    assert_means(metric(preds, refs, sources=sources), scores)
    assert_means(metric.compute(), scores)
    assert_means({key: view.compute() for key, view in metric.items()}, scores)
    assert_means(metric.compute(), bert_score(preds, refs, sources=sources, **all_on))
    for name in ("precision", "recall", "f1", "checked_f1", "support"):
        reward = BERTScoreReward(measure=name, **all_on)
        assert_close(reward(preds, reference=refs, prompts=sources), getattr(scores, name))
        alone = BERTScore(measure=name, **all_on)
        assert_close(alone(preds, refs, sources=sources), scores.mean(name))
        assert_close(getattr(metric, name).compute(), scores.mean(name))


@pytest.mark.parametrize("with_callback", [False, True])
def test_lightning_logs_every_measure(all_on, with_callback):
    callbacks = [BERTScoreCallback()] if with_callback else []
    trainer = fit(Summarizer(BERTScore(**all_on)), *callbacks, validation=loader(3), epochs=2)
    assert_means(trainer.callback_metrics, Scorer(**all_on).score(**Summarizer.texts(range(3), 1)))


@pytest.mark.parametrize("adapter", ["ComputeMetrics", "attach"])
def test_transformers_trainers_log_every_measure(all_on, adapter, tmp_path):
    args = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, report_to=[], predict_with_generate=True, generation_max_length=8
    )
    trainer = transformers.Seq2SeqTrainer(
        trainers.t5(),
        args,
        data_collator=trainers.pad,
        eval_dataset=trainers.dataset(),
        processing_class=trainers.tokenizer(),
    )
    metric = BERTScore(**all_on)
    if adapter == "attach":
        hf.attach(trainer, metric)
    else:
        trainer.compute_metrics = hf.ComputeMetrics(trainer, metric, sources=trainers.SOURCES)
    found, texts = trainer.evaluate(), metric.last_scores
    scores = Scorer(**all_on).score(texts.predictions, trainers.LABELS, sources=trainers.SOURCES)
    assert_means(found, scores, "eval_bertscore_")


def test_the_commands_print_and_save_every_measure(all_on, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    preds, refs, sources = (corpus(6, seed)[0] for seed in range(3))
    rows = zip(preds, refs, sources, strict=True)
    lines = (json.dumps({"prediction": p, "reference": r, "source": s}) for p, r, s in rows)
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    flags = [f"--{name}={value}" for name, value in all_on.items()]
    assert main(["score", "--data=data.jsonl", "--source_column=source", "-o=s.jsonl", *flags]) == 0
    short = {"P": "precision", "R": "recall", "F1": "f1"}
    printed = re.findall(r"(\w+): (-?[\d.]+)", capsys.readouterr().out)
    found = {short.get(name, name): value for name, value in printed}
    assert_means(found, Scorer(**all_on).score(preds, refs, sources=sources), "")
    assert_means(found, Scores.load("s.jsonl"), "")
