"""Numbers that users already have: without the prefix space, and for decoded empty outputs."""

import warnings

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import SMALL, assert_close, folder_of, stacked
from torchbertscore import Scorer, compare
from torchbertscore.compat.bert_score import BERTScorer, utils

ROBERTA = "roberta-base"
PREDS = ["The cat sat on the mat.", "Unbelievably, it rained.", "Yes"]
REFS = ["A cat was sitting on the mat.", "It rained, unbelievably.", "Certainly"]
# F1 by bert-score 0.3.13 on transformers 4.46.3, at layer 2. tests/oracle runs it afresh.
SLOW = [0.9691414, 0.8702552, 0.8770534]
FAST = [0.9614704, 0.8703706, 0.7721939]


def test_prefix_space_gives_each_tokenizers_values_and_shares_no_cache_entry():
    scorers = {s: Scorer(ROBERTA, num_layers=2, prefix_space=s) for s in (None, False, True)}
    for _ in range(2):  # the second time, the references come from the caches
        for space, expected in ((None, SLOW), (False, FAST), (True, SLOW)):
            assert_close(scorers[space].score(PREDS, REFS).f1, expected, 1e-5)
    assert scorers[None].signature == scorers[True].signature
    assert "prefix_space" not in scorers[None].signature
    assert "|prefix_space:no|" in scorers[False].signature
    with pytest.raises(ValueError, match="prefix_space"):
        compare(scorers[None].score(PREDS, REFS), scorers[False].score(PREDS, REFS))


def test_prefix_space_means_nothing_to_other_tokenizers(scorer):
    other = Scorer(SMALL, prefix_space=False)
    assert other.signature == scorer.signature
    assert_close(other.score(PREDS, REFS), scorer.score(PREDS, REFS))


def test_use_fast_tokenizer_gives_the_fast_tokenizers_values():
    drop_in = BERTScorer(ROBERTA, 2, use_fast_tokenizer=True)
    assert_close(drop_in.score(PREDS, REFS)[2], FAST, 1e-5)
    assert drop_in.hash.endswith("_fast-tokenizer")
    plain = AutoTokenizer.from_pretrained(folder_of(ROBERTA))
    assert utils.sent_encode(drop_in._tokenizer, "Yes") == plain.encode("Yes")
    drop_in._use_fast_tokenizer = False
    assert_close(drop_in.score(PREDS, REFS)[2], SLOW, 1e-5)
    assert utils.sent_encode(utils.get_tokenizer(ROBERTA), "Yes") == plain.encode(" Yes")


@pytest.mark.parametrize("idf", [False, True])
def test_a_text_of_special_tokens_alone_is_empty(idf):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*weight 0")
        scores = Scorer(SMALL, idf=idf).score(["[CLS] [SEP]", "[CLS] a cat [SEP]"], ["a", "cat"])
    assert scores.is_empty.tolist() == [True, False]
    assert_close(stacked(scores)[:, 0], torch.zeros(3))
    assert scores.f1[1] > 0.3


@pytest.mark.parametrize(("use_fast", "expected"), [(False, SLOW), (True, FAST)])
def test_bert_scores_own_steps_give_the_old_numbers(use_fast, expected):
    model, tokenizer = utils.get_model(ROBERTA, 2), utils.get_tokenizer(ROBERTA, use_fast)
    weights = {0: 0, 2: 0, 5: 1}
    assert_close(
        utils.bert_cos_score_idf(model, REFS, PREDS, tokenizer, weights)[:, 2], expected, 1e-5
    )
