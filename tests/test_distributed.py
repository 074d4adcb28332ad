import random
from types import SimpleNamespace

import pytest
import torch

from tests.internals.metric import Ranks, share
from tests.support import ROOT, corpus, finish, free_port, run, start, torchrun

PROGRAM = ROOT / "tests" / "programs" / "ranks.py"


@pytest.mark.slow
def test_three_ranks_agree_with_one_process(scorer):
    assert run(*torchrun(3), PROGRAM).count("of 3 passed") == 3


@pytest.mark.slow
def test_two_nodes_agree_with_one_process(scorer):
    port = free_port()
    nodes = [start(*torchrun(1, 2, node, port), PROGRAM) for node in range(2)]
    assert [finish(node).count("of 2 passed") for node in nodes] == [1, 1]


@pytest.mark.parametrize("size", [1, 2, 7, 64])
def test_shares_cover_everything_evenly_whatever_the_order(size):
    refs = [tuple(texts) for texts in corpus(2000)[1]]
    shuffled = random.Random(0).sample(refs, len(refs))
    shares = [share(refs, rank, size) for rank in range(size)]
    assert sorted(row for rows in shares for row in rows) == list(range(2000))
    assert [refs[row] for row in shares[0]] == [shuffled[row] for row in share(shuffled, 0, size)]
    loads = [sum(len(refs[row][0]) for row in rows) for rows in shares]
    assert max(loads) < 1.3 * sum(loads) / size


def test_one_reference_for_all_is_still_shared_out():
    assert [len(share([("yes",)] * 1024, rank, 2)) for rank in range(2)] == [512, 512]


@pytest.mark.parametrize(
    ("backends", "bound", "home", "expected"),
    [
        ("cpu:gloo,cuda:nccl", None, "cuda:1", "cpu"),
        ("cuda:nccl", "cuda:1", "cpu", "cuda:1"),
        ("cuda:nccl", None, "cuda:1", "cuda:1"),
        ("cuda:nccl", None, "cpu", "cuda:2"),  # the launcher's, which the encoder takes too
    ],
)
def test_collectives_run_on_the_groups_device(monkeypatch, backends, bound, home, expected):
    for name, value in {"get_backend_config": backends, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda group, value=value: value)
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    group = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    assert Ranks.of(torch.device(home), group).device == torch.device(expected)
