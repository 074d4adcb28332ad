"""Run under torchrun. Each rank checks the metric against its own one-process result."""

import random
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.internals.core import before_embedding, record_embedded
from tests.support import SMALL, assert_close, corpus
from tests.tiny import save_tiny_nli
from torchbertscore import BERTScore, BERTScoreWarning, Scorer

warnings.simplefilter("error", BERTScoreWarning)
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
PREDS, REFS = corpus(30)


def fill(metric, cuts, **extras):
    for row in range(cuts[RANK], cuts[RANK + 1]):
        metric.update([PREDS[row]], [REFS[row]], **extras)
    return metric


def alone(count, **settings):
    return Scorer(SMALL, **settings).score(PREDS[:count], REFS[:count])


EVEN = [30 * rank // SIZE for rank in range(SIZE + 1)]


def any_split_gives_the_one_process_result():
    rng = random.Random(0)
    splits = [EVEN, [0] * SIZE + [30], [0] + [1] * SIZE]  # an empty rank; one example in all
    splits += [[0, *sorted(rng.choices(range(31), k=SIZE - 1)), 30] for _ in range(3)]
    for cuts in splits:
        for idf in (False, True):
            with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
                scores = fill(BERTScore(SMALL, idf=idf), cuts).scores()
                assert_close(scores, alone(cuts[-1], idf=idf))


def each_rank_embeds_its_own_share_and_the_same_every_epoch():
    seen = record_embedded(patch := pytest.MonkeyPatch())
    metric = fill(BERTScore(SMALL), EVEN)
    metric.compute()
    counts = [len(seen)]
    metric.reset()
    if RANK == 0:
        metric.update([f"new {row}" for row in range(30)], REFS[::-1])
    metric.compute()
    counts = torch.tensor([counts[0], len(seen) - counts[0]])
    patch.undo()
    assert counts[0] < 1.4 * 90 / SIZE
    dist.all_reduce(counts)
    assert counts[0] <= 90 and counts[1] == 30


def ids_count_once_and_the_first_rank_wins():
    metric = BERTScore(SMALL)
    metric.update([f"from {RANK}", "a"], ["r", "a"], ids=[100, SIZE - RANK], groups=f"g{RANK}")
    scores = metric.scores()
    assert scores.ids == [*range(1, SIZE + 1), 100] and scores.predictions[-1] == "from 0"
    assert len(scores.by_group()) == SIZE


def new_data_on_one_rank_leaves_nobody_waiting():
    metric = fill(BERTScore(SMALL), EVEN)
    metric.compute()
    if RANK == 0:
        assert len(metric.scores()) == 30  # local and free
        metric.update("a", "b")
    metric.compute()
    assert len(metric.scores()) == 31
    metric.update(["a"] * (RANK == 0), ["b"] * (RANK == 0))
    assert len(metric.scores()) == 32


def an_error_on_one_rank_is_raised_on_all():
    metric, patch = fill(BERTScore(SMALL), EVEN), pytest.MonkeyPatch()
    if RANK == SIZE - 1:
        before_embedding(patch, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        metric.compute()
    patch.undo()
    assert_close(metric.scores(), alone(30))
    with pytest.raises(ValueError, match="different settings"):
        fill(BERTScore(SMALL, num_layers=min(RANK, 1)), EVEN).compute()


def the_sync_arguments_work():
    local = fill(BERTScore(SMALL, sync_on_compute=False), EVEN)
    assert len(local.scores()) == EVEN[RANK + 1] - EVEN[RANK]
    with local.sync_context():
        assert_close(local.scores(), alone(30))

    def gather(tensor, group):
        parts = [torch.empty_like(tensor) for _ in range(SIZE)]
        dist.all_gather(parts, tensor, group=group)
        return parts

    assert_close(fill(BERTScore(SMALL, dist_sync_fn=gather), EVEN).scores(), alone(30))
    groups = [dist.new_group([0]), dist.new_group(range(1, SIZE))]
    grouped = fill(BERTScore(SMALL, process_group=groups[RANK > 0]).clone(), EVEN)
    assert len(grouped.scores()) == (30 - EVEN[1] if RANK else EVEN[1])
    stepwise = BERTScore(SMALL, dist_sync_on_step=True, measure="f1")
    assert_close(stepwise([PREDS[RANK]], [REFS[RANK]]), alone(SIZE).mean())


def the_torchmetrics_drop_in_gathers():
    from torchbertscore.compat.torchmetrics import BERTScore as DropIn

    assert_close(fill(DropIn(SMALL, 1, idf=True), EVEN).compute()["f1"], alone(30, idf=True).f1)


def a_state_that_one_rank_saved_counts_once_and_the_rest_is_reported():
    saver = fill(BERTScore(SMALL), EVEN)
    saver.persistent(True)
    states = [None] * SIZE
    dist.all_gather_object(states, saver.state_dict())
    metric = BERTScore(SMALL)
    metric.load_state_dict(dict(states[0]))
    with pytest.warns(BERTScoreWarning, match=f"only 1 of {SIZE} ranks"):
        assert_close(metric.scores(), alone(EVEN[1]))
    with saver.sync_context():
        whole = saver.state_dict()
    for state in (states[RANK], whole):
        metric = BERTScore(SMALL)
        metric.load_state_dict(dict(state))
        assert_close(metric.scores(), alone(30))


def gathering_before_the_update_counts_each_example_once():
    for padding in (0, SIZE - 1):
        metric, count = BERTScore(SMALL), 4 * SIZE - padding
        metric.update(PREDS[:count] + PREDS[:padding], REFS[:count] + REFS[:padding])
        assert_close(metric.scores(), alone(count))


def ids_may_repeat_as_padding_does_but_not_as_samples_do():
    metric = BERTScore(SMALL)
    metric.update(PREDS[RANK], [REFS[RANK]], ids=RANK)
    metric.update(f"sampled on {RANK}", [REFS[0]], ids=0)
    assert len(metric.scores()) == SIZE
    metric.reset()
    metric.update(PREDS[:8], [REFS[RANK]] * 8, ids=[RANK] * 8)
    with pytest.warns(BERTScoreWarning, match=f"only {SIZE} of {8 * SIZE} examples"):
        metric.compute()


def a_rank_that_is_left_alone_is_told_why():
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=5))
    if RANK == 0:
        with pytest.raises(RuntimeError, match="Every rank must call compute"):
            fill(BERTScore(SMALL, process_group=group), EVEN).compute()


def the_nli_model_is_shared_out_too():
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        dist.broadcast_object_list(first := [folder])  # transformers saves on rank 0 alone
        nli = Path(first[0], "nli")
        if RANK == 0:
            save_tiny_nli("roberta", nli)
        dist.barrier()
        for cuts in (EVEN, [0] + [1] * SIZE):
            found = fill(BERTScore(SMALL, entailment=nli), cuts).scores()
            assert_close(found.checked_f1, alone(cuts[-1], entailment=nli).checked_f1, 1e-5)
        dist.barrier()


def fully_shard_leaves_the_encoder_alone():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.bertscore = torch.nn.Linear(6, 6), BERTScore(SMALL)

        def forward(self, x):
            fill(self.bertscore, EVEN).compute()
            return self.linear(x).sum()

    model = fully_shard(Model(), mesh=init_device_mesh("cpu", (SIZE,)))
    model(torch.ones(6)).backward()
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]
    assert_close(model.bertscore.scores(), alone(30))


for check in (
    any_split_gives_the_one_process_result,
    each_rank_embeds_its_own_share_and_the_same_every_epoch,
    ids_count_once_and_the_first_rank_wins,
    new_data_on_one_rank_leaves_nobody_waiting,
    an_error_on_one_rank_is_raised_on_all,
    the_sync_arguments_work,
    the_torchmetrics_drop_in_gathers,
    a_state_that_one_rank_saved_counts_once_and_the_rest_is_reported,
    gathering_before_the_update_counts_each_example_once,
    ids_may_repeat_as_padding_does_but_not_as_samples_do,
    the_nli_model_is_shared_out_too,
    fully_shard_leaves_the_encoder_alone,
    a_rank_that_is_left_alone_is_told_why,
):
    check()
    dist.barrier()
print(f"rank {RANK} of {SIZE} passed\n", end="")
dist.destroy_process_group()
