import math

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.text import BLEUScore, SacreBLEUScore, WordErrorRate

from tests import trainers
from tests.support import SMALL, assert_close, corpus
from tests.trainers import COUNT, LABELS, SOURCES, causal_trainer
from torchbertscore import BERTScore, BERTScoreWarning
from torchbertscore.hf import attach

SEVERAL = [{"prompt": s, "references": r} for s, r in zip(SOURCES, corpus(COUNT)[1], strict=True)]

pytestmark = pytest.mark.filterwarnings("ignore:.*(begin with their prompt|empty)")


def attached(trainer, extra_metrics, **options):
    options |= {"extra_metrics": extra_metrics, "max_new_tokens": 6}
    return attach(trainer, BERTScore(SMALL), **options)


def test_they_equal_their_libraries_values_on_answers_that_are_generated_once(tmp_path):
    trainer = causal_trainer(tmp_path)
    metric = attached(trainer, trainers.extra_metrics())
    seen = trainers.batches_seen(trainer.model)
    for _ in range(2):  # the first evaluation leaves nothing behind
        found = trainer.evaluate()
        trainers.check_extra_metrics(found, metric.scores())
    assert sum(map(len, seen)) == 2 * COUNT


def test_each_kind_of_metric_and_result_gets_its_keys(tmp_path):
    import datasets
    import evaluate
    import sacrebleu

    class Longest(evaluate.Metric):
        def _info(self):
            columns = {name: datasets.Value("string") for name in ("predictions", "references")}
            return evaluate.MetricInfo("", "", features=datasets.Features(columns))

        def _compute(self, predictions, references):
            return {"words": max(len(text.split()) for text in references), "all": references}

    used = WordErrorRate()
    used.update(["the user's own"], ["state"])
    extra = {
        "longest": Longest(cache_dir=str(tmp_path)),
        "bleu": SacreBLEUScore(n_gram=1),
        "both": MetricCollection({"wer": used, "bleu": BLEUScore(n_gram=1)}),
        "nested": lambda predictions, references: {"a": {"b": torch.rand(())}, "c": "text"},
    }
    trainer = causal_trainer(tmp_path, None, {"news": trainers.chat_dataset()})
    metric = attached(trainer, extra)
    found = trainer.evaluate()
    answers = metric.scores().predictions
    bleu = sacrebleu.BLEU(max_ngram_order=1).corpus_score(answers, [LABELS]).score / 100
    assert bleu > 0 and found["eval_news_longest_words"] == max(len(t.split()) for t in LABELS)
    assert_close([found["eval_news_bleu"], found["eval_news_both_bleu"]], [bleu, bleu])
    assert_close(found["eval_news_both_wer"], WordErrorRate()(answers, LABELS))
    assert {key for key in found if "nested" in key or "all" in key.split("_")} == {
        "eval_news_nested_a_b"
    }
    assert used.compute() == 3


def test_references_are_lists_only_if_a_row_has_several(tmp_path):
    seen = []

    def record(predictions, references):
        seen.append(references)
        return 0

    for rows, expected in ((None, LABELS), (SEVERAL, corpus(COUNT)[1])):
        trainer = causal_trainer(tmp_path)
        attached(trainer, {"record": record}, dataset=rows)
        trainer.evaluate()
        assert seen[-1] == expected and type(seen[-2][0]) is type(expected[0])


def test_one_can_pick_the_best_checkpoint(tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    options |= {"max_steps": 8, "metric_for_best_model": "wer", "load_best_model_at_end": True}
    with pytest.raises(ValueError, match="lower is better; set greater_is_better=False"):
        attached(causal_trainer(tmp_path, **options), {"wer": WordErrorRate()})
    trainer = causal_trainer(tmp_path, greater_is_better=False, **options)
    attached(trainer, {"wer": WordErrorRate()})
    trainer.train()
    curve = [row["eval_wer"] for row in trainer.state.log_history if "eval_wer" in row]
    assert trainer.state.best_metric == min(curve) == trainer.evaluate()["eval_wer"] < max(curve)


def test_one_that_fails_on_the_answers_gives_nan_and_training_goes_on(tmp_path):
    trainer = causal_trainer(tmp_path)
    attached(
        trainer, {"odd": lambda predictions, references: {"a": 1 / (predictions == references)}}
    )
    with pytest.warns(BERTScoreWarning, match="'odd'.*ZeroDivisionError"):
        found = trainer.evaluate()
    assert math.isnan(found["eval_odd_a"]) and found["eval_bertscore_f1"] > 0


@pytest.mark.parametrize(
    ("extra", "rows", "message"),
    [
        ([WordErrorRate()], None, "expected a dict of metrics by name"),
        ({"wer": WordErrorRate}, None, "expected a torchmetrics metric"),
        ({"wer": "wer"}, None, "expected a torchmetrics metric"),
        ({"loss": len}, None, "choose another"),
        ({"bertscore": lambda *_: {"f1": 0}}, None, "would log 'bertscore_f1' too"),
        ({"size": len}, None, "'size'.*failed on a trial"),
        ({"each": lambda predictions, _: predictions}, None, "expected a number or a dict"),
        ({"wer": WordErrorRate()}, SEVERAL, "with references as lists"),
        ({"rouge": lambda *_: {"l": 0}}, None, "'rouge'; expected one of .*'eval_rouge_l'"),
    ],
)
def test_a_bad_one_fails_in_attach(tmp_path, extra, rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attached(causal_trainer(tmp_path, metric_for_best_model="rouge"), extra, dataset=rows)
