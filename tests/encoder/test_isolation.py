"""Global state: what scoring leaves alone, what it restores, and what it keeps from the encoder."""

import gc
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.internals.core import before_embedding
from tests.internals.encoder import isolated
from tests.support import ROOT, SMALL, assert_close, corpus, run, torchrun
from tests.tiny import save_tiny, save_tiny_nli
from torchbertscore import BERTScore, Scorer, bert_score

CPU, CUDA = torch.device("cpu"), torch.device("cuda")  # the switches exist without a GPU
IS_NEW = torch.__version__ >= "2.9"
SWITCHES = [("generic", "all")] + [
    (backend, operation)
    for backend in ("cuda", "mkldnn")
    for operation in ("all", "matmul", "conv")
]
needs_new_switches = pytest.mark.skipif(not IS_NEW, reason="fp32_precision came with torch 2.9")


def precision(backend, operation):
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_precision(backend, operation, value):
    torch._C._set_fp32_precision_setter(backend, operation, value)


def switches():
    matmul = torch.backends.cuda.matmul
    found = [torch.get_default_dtype(), matmul.allow_fp16_reduced_precision_reduction]
    for read in (torch.get_float32_matmul_precision, lambda: torch.backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:  # the older and the newer switches disagree
            found.append(None)
    return found + [precision(*switch) for switch in SWITCHES if IS_NEW]


def inheritance():
    """What the switches read for each value of their common parent, which shows who inherits."""
    own, found = precision("generic", "all"), []
    for value in ("none", "ieee", "tf32", "bf16", own):
        set_precision("generic", "all", value)
        found.append(switches())
    return found


def reset_switches():
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    for switch in SWITCHES if IS_NEW else []:
        if switch != ("cuda", "conv"):
            set_precision(*switch, "none")


@pytest.fixture(autouse=True)
def default_switches(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)  # it would start the GPU
    reset_switches()
    yield
    reset_switches()


def test_scoring_and_constructing_touch_nothing_global_once_the_model_is_loaded(
    scorer, monkeypatch
):
    texts = corpus(3)
    expected = scorer.score(*texts)
    touched = []
    setters = {
        torch: ["set_default_dtype", "set_float32_matmul_precision"],
        torch._C: ["_set_fp32_precision_setter", "_set_cublas_allow_fp16_accumulation"],
        transformers.utils.logging: ["set_verbosity"],
    }
    with monkeypatch.context() as patch:
        for owner, names in setters.items():
            for name in names:
                patch.setattr(owner, name, lambda *_, name=name: touched.append(name), False)
        assert_close(Scorer(SMALL).score(*texts), expected)
        assert_close(bert_score(*texts, SMALL), expected)
        assert_close(BERTScore(SMALL).scorer.score(*texts), expected)
    assert touched == []


def test_loading_leaves_another_threads_draws_and_the_garbage_collector_alone(tmp_path):
    """The other thread would miss a number that a load drew, and repeat one that it rewound."""
    names = ["bert", "bart", "t5", "xlnet", "gpt2"]
    for name in names:
        save_tiny(name, tmp_path / name)
    weights = load_file(path := tmp_path / "bert" / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if "pooler" not in name}
    save_file(kept, path, {"format": "pt"})  # transformers fills a missing pooler at random
    nli = save_tiny_nli("deberta-v2", tmp_path / "nli")

    def load_all():
        for name in names:
            Scorer(tmp_path / name, num_layers=2, entailment=nli).score(*corpus(2))

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item(), gc.isenabled()  # noqa: NPY002

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002

    seed()
    draws, pause = [], threading.Event()
    with ThreadPoolExecutor() as pool, warnings.catch_warnings(action="ignore"):
        loading = pool.submit(load_all)
        while not loading.done():
            draws.append(draw())
            pause.wait(0.0005)
    loading.result()
    draws.append(draw())
    seed()
    assert len(draws) > 10 and draws == [draw() for _ in draws]


@pytest.mark.parametrize("device", [CPU, CUDA])
def test_overlapping_calls_keep_float32_to_the_end_and_then_restore(device):
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    before = switches()
    calls = [(ThreadPoolExecutor(1), isolated(device)) for _ in range(3)]
    for thread, call in calls:
        thread.submit(call.__enter__).result()
    inside = switches()
    assert inside[0] == torch.float32 and inside != before
    for thread, call in calls:  # the first to come is the first to leave
        assert switches() == inside
        thread.submit(call.__exit__, None, None, None).result()
        thread.shutdown()
    assert switches() == before


def test_four_threads_get_the_same_scores_and_leave_the_switches_as_they_were(scorer, monkeypatch):
    texts, seen = corpus(4), set()
    expected = scorer.score(*texts)

    def watched(*arguments):  # a CPU without bfloat16 gives the same scores under "medium"
        exact = not IS_NEW or precision("mkldnn", "matmul") in ("ieee", "none")
        seen.add((torch.get_default_dtype(), exact))

    before_embedding(monkeypatch, watched)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_float32_matmul_precision("medium")
    before = switches()
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(lambda _: Scorer(SMALL).score(*texts), range(16)):
            assert_close(scores, expected)
    assert switches() == before and seen == {(torch.float32, True)}


@needs_new_switches
@pytest.mark.parametrize("device", [CPU, CUDA])
def test_any_mix_of_precision_switches_is_made_exact_and_restored_with_its_inheritance(device):
    rng = random.Random(0)
    backend = "cuda" if device == CUDA else "mkldnn"
    for _ in range(300):
        reset_switches()
        if rng.random() < 0.4:
            torch.set_float32_matmul_precision(rng.choice(["high", "medium"]))
        for switch in rng.sample(SWITCHES, rng.randint(0, 3)):
            if switch != ("cuda", "conv"):  # whose first state could not be brought back
                set_precision(*switch, "tf32" if "cuda" in switch else rng.choice(["tf32", "bf16"]))
        before = inheritance()
        with isolated(device):
            assert {precision(backend, "matmul"), precision(backend, "conv")} <= {"ieee", "none"}
        assert inheritance() == before


@needs_new_switches
def test_scoring_on_the_cpu_leaves_a_gpus_tf32_on():
    torch.set_float32_matmul_precision("high")
    with isolated(CPU):
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
        assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction


def test_scoring_on_a_gpu_switches_tf32_and_half_sums_off():
    torch.backends.cuda.matmul.allow_tf32 = True
    before = switches()
    with isolated(CUDA):
        matmul = torch.backends.cuda.matmul
        assert not matmul.allow_tf32 and not matmul.allow_fp16_reduced_precision_reduction
        assert torch.get_float32_matmul_precision() == "highest"
    assert switches() == before


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_the_trainers_choice_of_attention_neither_reaches_the_encoder_nor_is_lost(scorer, backend):
    def enabled():
        names = ("flash", "mem_efficient", "math", "cudnn")
        return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in names]

    expected = scorer.score(*corpus(4))
    with sdpa_kernel(getattr(SDPBackend, backend)):
        before = enabled()
        assert before != [True, True, True, False]
        assert_close(scorer.score(*corpus(4)), expected, 0)
        with isolated(CUDA):
            assert enabled() == [True, True, True, False]
        assert enabled() == before


@contextmanager
def default_device_meta():
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


def empty_weights(**options):
    return pytest.importorskip("accelerate").init_empty_weights(**options)


@pytest.mark.parametrize(
    "contexts",
    [
        [lambda: torch.device("meta")],
        [default_device_meta],
        [empty_weights],
        [empty_weights, empty_weights],
        [lambda: empty_weights(include_buffers=True)],
    ],
    ids=["meta", "default device", "init_empty_weights", "twice", "with buffers"],
)
def test_an_encoder_loads_whole_where_the_users_modules_are_left_empty(contexts, tmp_path):
    for name in "ab":
        save_tiny("bert", tmp_path / name)
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        scores = Scorer(tmp_path / "a", num_layers=2).score(*corpus(3))
        assert torch.nn.Linear(1, 1).weight.is_meta
    assert_close(scores, Scorer(tmp_path / "b", num_layers=2).score(*corpus(3)))


@pytest.mark.stacks
def test_the_example_trains_under_zero3_and_gets_the_one_process_value(scorer, tmp_path):
    program = ROOT / "tests" / "programs" / "zero3.py"
    out = run(*torchrun(2), program, tmp_path, env={"DS_ACCELERATOR": "cpu"})
    assert out.count("of 2 passed") == 2
