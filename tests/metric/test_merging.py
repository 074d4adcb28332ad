"""Which rows count. Threads stand in for the ranks, and meet in a `dist_sync_fn`."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
from torch.utils.data import DataLoader, DistributedSampler

from tests.loops import QUIET
from tests.support import SMALL
from torchbertscore import BERTScore, collate


class Scripted(L.LightningModule):
    def __init__(self, metric, preds, refs):
        super().__init__()
        self.bertscore, self.texts = metric, (list(preds), list(refs))

    def validation_step(self, batch, batch_idx):
        self.bertscore.update(*self.texts)


def counted(fills):
    """The predictions that count, and whether there was a warning. Each rank has a `fill`."""
    barrier, parts = threading.Barrier(len(fills), timeout=60), [None] * len(fills)

    def metric_of(rank):
        def gather(tensor, group):
            parts[rank] = tensor
            barrier.wait()
            gathered = list(parts)
            barrier.wait()
            return gathered

        metric = BERTScore(SMALL, dist_sync_fn=gather, distributed_available_fn=lambda: True)
        fills[rank](metric)
        return metric

    metrics = list(map(metric_of, range(len(fills))))
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(len(fills)) as pool:
        scores, *_ = pool.map(BERTScore.scores, metrics)
    return "".join(scores.predictions), any("count twice" in text for text in scores.warnings)


def in_trainer(*ranks, collate_fn=collate):
    """Two ranks share five samples. Each is its number in the sampler, predictions, references."""

    def fill(rank, preds, refs):
        sampler = DistributedSampler(range(5), 2, rank, shuffle=False)
        loader = DataLoader(range(5), 3, sampler=sampler, collate_fn=collate_fn)
        return lambda metric: L.Trainer(**QUIET).validate(Scripted(metric, preds, refs), loader)

    return counted([fill(*rank) for rank in ranks])


def in_plain_loop(*ranks):
    """Each rank is its predictions, and its references unless they are those in upper case."""

    def fill(preds, refs=None):
        return lambda metric: metric.update(list(preds), list(refs or preds.upper()))

    return counted([fill(*rank.split()) for rank in ranks])


FIRST, SECOND = (0, "ace", "ACE"), (1, "bda", "BDA")


def test_rows_that_the_ranks_gathered_count_once():
    assert in_trainer((0, "acebda", "ACEBDA"), (1, "acebda", "ACEBDA")) == ("acebd", False)
    assert in_trainer((0, "acebda", "ACEBDA"), (1, "", "")) == ("acebd", False)


def test_replicas_that_saw_the_same_samples_count_once():
    assert in_trainer(FIRST, FIRST, SECOND, SECOND) == ("abcde", False)


def test_equal_text_is_no_sign_of_padding():
    assert in_trainer((0, "aaa", "AAA"), (1, "aaa", "AAA")) == ("aaaaa", False)


def test_padding_is_found_in_a_reordered_batch_also_if_its_prediction_was_sampled_anew():
    assert in_trainer((0, "eca", "ECA"), (1, "xdb", "ADB")) == ("edcba", False)


def test_padding_that_cannot_be_told_from_a_real_example_gives_a_warning():
    assert in_trainer((0, "eca", "ECA"), (1, "xdb", "AAB"))[1]


def test_ranks_with_other_predictions_are_no_replicas():
    ranks = FIRST, (0, "vxz", "ACE"), SECOND, (1, "wyv", "BDA")
    assert in_trainer(*ranks) == ("abcdevwxyz", False)


def test_the_last_example_is_surely_the_padding_only_if_the_order_or_the_texts_say_so():
    ranks = (0, "abe", "ABE"), (1, "dba", "DBA")
    assert in_trainer(*ranks) == ("adbbe", False)
    assert in_trainer(*ranks, collate_fn=list) == ("adbbe", True)
    assert in_trainer((0, "ace", "AAA"), (1, "bda", "AAA"), collate_fn=list) == ("abcde", False)


def test_nothing_is_dropped_if_no_example_repeats_the_first_batch():
    assert in_trainer(FIRST, (1, "bdf", "BDF")) == ("abcdef", True)


@pytest.mark.parametrize("second", [(1, "bxdyzz", "BBDDAA"), (1, "bdzxyz", "BDABDA")])
def test_several_answers_for_each_sample_lose_only_those_of_the_padding(second):
    predictions, is_warned = in_trainer((0, "aucvew", "AACCEE"), second)
    assert (sorted(predictions), is_warned) == (sorted("aucvewbxdy"), False)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (["ace", "bda"], "acebd"),  # as DistributedSampler pads
        (["ad", "ba", "cb"], "adbc"),
        (["abea", "cdbc"], "abecd"),  # as Accelerate pads batches of two
        (["abcde", "abcde"], "abcde"),  # after gather_for_metrics
        (["abcdea", "abcdea"], "abcde"),  # after a gather that keeps the padding
        (["aaa", "aaa"], "a"),  # a data set that is smaller than a batch
        (["ace", "ace", "bda", "bda"], "acebd"),
        (["ace", "bdc"], "acebdc"),  # a real duplicate, where no padding would be
        (["abc", "xyz ABC"], "abcxyz"),  # each rank's own answers
        (["abab"], "abab"),
    ],
)
def test_without_a_trainer_or_ids_the_texts_show_replicas_and_padding(ranks, expected):
    assert in_plain_loop(*ranks) == (expected, False)


def test_a_repeat_that_may_be_padding_counts_and_says_so():
    assert in_plain_loop("ace", "ba") == ("aceba", True)
    assert in_plain_loop("ace", "bdx BDA") == ("acebdx", True)
