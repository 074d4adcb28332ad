"""bert-score's own values. This file also runs on transformers 4.46.3."""

import json

import pytest
import torch
import transformers

from tests.internals.core import engine_of
from tests.support import MEASURES, SHARED, assert_close
from torchbertscore import BERTScore
from torchbertscore.compat import bert_score, torchmetrics

pytestmark = [pytest.mark.shared, pytest.mark.filterwarnings("ignore:texts in")]
PATH = SHARED / "golden" / "scores.jsonl"
LINES = PATH.read_text("utf-8").split("\n") if PATH.exists() else []
CASES = sorted(map(json.loads, filter(None, LINES)), key=lambda case: case["model"])
IS_OLD = transformers.__version__.startswith("4.")


def test_the_cases_are_there():
    assert len(CASES) >= 28


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']}-{case['name']}")
def test_golden(case):
    model, options, texts = (
        case["model"],
        case["options"],
        (case["predictions"], case["references"]),
    )
    expected = [case[measure] for measure in MEASURES]
    result = bert_score.score(*texts, model, **options)
    assert_close(torch.stack(result), expected, 1e-5)
    layer = options.get("num_layers")
    if not options.get("all_layers"):
        metric = BERTScore(model, long_text="truncate", **options)  # as bert-score cuts
        metric.update(*texts)
        assert_close(metric.scores(), expected, 1e-5)
        family = engine_of(metric.scorer).files.family
        packs = family.bert_layer or family.packing == "deberta" or (family.packing and not IS_OLD)
        assert (engine_of(metric).embedder.encoder.plan.forward != "transformers") == bool(packs)
        layer = metric.settings.num_layers
    if IS_OLD:
        return
    from torchbertscore.compat.evaluate import load

    result = load("bertscore", keep_in_memory=True).compute(
        predictions=texts[0], references=texts[1], model_type=model, **options
    )
    assert_close([result[measure] for measure in MEASURES], expected, 1e-5)
    options = options | {"num_layers": layer, "max_length": 1024, "truncation": True}
    result = torchmetrics.bert_score(*texts, model, **options)
    assert_close(
        torch.stack([result[m] for m in MEASURES]), torch.tensor(expected).squeeze(1), 1e-5
    )


def test_the_default_english_model():
    result = bert_score.score(
        ["The cat sat on the mat."], ["A cat was sitting on the mat."], lang="en"
    )
    assert_close(torch.cat(result), [0.9754108, 0.9721254, 0.9737653], 1e-5)
