"""What users have stored. These samples never change: every later release must open them."""

import lightning as L
import pytest
import torch

from tests.loops import QUIET
from tests.released.module import Saved
from tests.support import SMALL, assert_close
from torchbertscore import BERTScore, IdfTable, Scorer, Scores
from torchbertscore.lightning import BERTScoreCallback

SCORES_V1 = (
    '{"format": "torchbertscore.scores", "version": 1, "signature": "model:m", "examples": 1}\n'
    '{"id": 7, "group": "g", "prediction": "a", "references": ["b", "c"], "precision": 0.25, '
    '"recall": 0.5, "f1": 0.375, "best_reference": 1, "is_empty": false, "is_truncated": true}\n'
)
IDF_V1 = (
    '{"format": "torchbertscore.idf", "version": 1, "model": "bert-base-uncased", '
    '"tokenizer": "12be7a689bd573a0", "documents": 2, '
    '"frequencies": {"101": 2, "102": 2, "1037": 2}}'
)
BATCH_V1 = (
    b'{"format": "torchbertscore.batch", "version": 1, "loader": null, "predictions": ["a"], '
    b'"references": [["a", "b"]], "ids": [3], "groups": ["g"]}'
)
CALLBACK_V1 = {
    "format": "torchbertscore.callback",
    "version": 1,
    "best": {"bertscore_f1": {"epoch": 4, "digest": "4fc42cb3ed8676e7", "f1": torch.tensor([0.5])}},
}


def test_scores_version_1(tmp_path):
    (tmp_path / "s").write_text(SCORES_V1)
    scores = Scores.load(tmp_path / "s")
    assert_close(scores, [[0.25], [0.5], [0.375]], 0)
    assert (scores.ids, scores.groups, scores.references) == ([7], ["g"], [["b", "c"]])
    assert (scores.truncated, scores.best_reference.tolist()) == (1, [1])


def test_idf_version_1(tmp_path):
    (tmp_path / "i").write_text(IDF_V1)
    assert IdfTable.load(tmp_path / "i").frequencies == {101: 2, 102: 2, 1037: 2}
    alignment = Scorer(SMALL, idf=tmp_path / "i").align("a river", "river")
    assert [token.weight for token in alignment.prediction] == [0, 0, 1, 0]


def test_metric_state_version_1():
    metric = BERTScore(SMALL)
    metric.load_state_dict({"batches": [torch.tensor(list(BATCH_V1), dtype=torch.uint8)]})
    scores = metric.scores()
    assert (scores.ids, scores.groups, scores.references) == ([3], ["g"], [["a", "b"]])


def test_callback_state_version_1(scorer):
    callback = BERTScoreCallback()
    callback.load_state_dict(CALLBACK_V1)
    assert callback.state_dict()["best"] == CALLBACK_V1["best"]
    trainer = L.Trainer(**QUIET, callbacks=[callback])
    (result,) = trainer.validate(Saved(BERTScore(SMALL)), iter([("a", "b")]), verbose=False)
    assert_close(result["bertscore_f1_vs_best"], scorer.score("a", "b").mean() - 0.5)


@pytest.mark.parametrize("count", ["Infinity", "NaN", "null", "0"])
def test_a_damaged_idf_table_is_refused(tmp_path, count):
    (tmp_path / "i").write_text(IDF_V1.replace('"documents": 2', f'"documents": {count}'))
    with pytest.raises(ValueError, match="damaged idf table"):
        IdfTable.load(tmp_path / "i")
