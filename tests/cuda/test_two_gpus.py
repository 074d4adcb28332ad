from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cuda.devices import ON_GPU, SIMULATED, on
from tests.support import assert_close, corpus
from torchbertscore import BERTScore, BERTScoreReward, Scorer

pytestmark = [*ON_GPU, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


def test_a_metric_follows_its_moves_and_a_named_device_outlasts_them(bert):
    expected = on("cpu", bert).score(*corpus(9))
    for setting, runs_on in ((None, "cuda:{}"), ("cuda:1", "cuda:1")):
        metric = BERTScore(bert, num_layers=2, device=setting, offload=False)
        for index in (0, 1, 0):
            metric.reset()
            metric.to(f"cuda:{index}").update(*corpus(9))
            assert metric.compute()["bertscore_f1"].device == torch.device("cuda", index)
            assert metric.scorer.device == torch.device(runs_on.format(index))
            assert_close(metric.scores(), expected, 1e-5)


def test_the_current_gpu_is_the_default(bert):
    with torch.cuda.device(1):
        assert (
            Scorer(bert, num_layers=2).device == on("cuda", bert).device == torch.device("cuda:1")
        )


@SIMULATED
@pytest.mark.usefixtures("fresh")
def test_a_new_thread_of_rank_one_leaves_gpu_zero_alone(bert, monkeypatch):
    from tests.simulator import card

    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(card, "contexts", set())
    reward, (preds, refs) = BERTScoreReward(bert, num_layers=2), corpus(3)
    with ThreadPoolExecutor(1) as pool:
        rewards = pool.submit(reward, preds, reference=refs).result()
        pool.submit(Scorer(bert, num_layers=1, offload=True).score, preds, refs).result()
    assert_close(rewards, on("cpu", bert).score(preds, refs).f1, 1e-5)
    assert card.contexts == {1}
