import copy
import gc
import inspect
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection, MetricTracker
from torchmetrics.text import ROUGEScore

import torchbertscore
from tests.support import MEASURES, SMALL, assert_close, corpus
from tests.tiny import save_tiny
from torchbertscore import BERTScore, BERTScoreWarning, Scorer

PREDS, REFS = corpus(12)


def means(scores):
    return {f"bertscore_{name}": torch.tensor(scores.mean(name)) for name in MEASURES}


def assert_means(found, scores):
    torch.testing.assert_close(found, means(scores), atol=1e-6, rtol=0)


@pytest.fixture
def metric():
    return BERTScore(SMALL)


@pytest.fixture(scope="module")
def expected(scorer):
    return scorer.score(PREDS, REFS)


def test_update_runs_no_model_and_compute_runs_it_once(metric, expected, embedded):
    for start in range(0, 12, 5):
        metric.update(PREDS[start : start + 5], REFS[start : start + 5])
    assert not embedded and metric.update_count == metric.f1.update_count == 3
    assert_means(metric.compute(), expected)
    embedded.clear()
    assert_means({key: view.compute() for key, view in metric.items()}, expected)
    assert_close(metric.scores(), expected)
    assert not embedded


def test_a_bad_batch_changes_nothing(metric, expected):
    metric.update(PREDS, REFS)
    for call in (metric.update, metric):
        with pytest.raises(TypeError, match=r"target\[1\] is None"):
            call(["a", "b"], ["a", None])
    assert metric.update_count == 1
    assert_means(metric.compute(), expected)


def test_forward_gives_the_batch_and_accumulates(metric, expected):
    assert_means(metric(PREDS[:5], REFS[:5]), expected.select(range(5)))
    assert_means(metric(PREDS[5:], REFS[5:]), expected.select(range(5, 12)))
    assert_means(metric.compute(), expected)


def test_no_data_warns_and_gives_nan(metric):
    metric.update(PREDS, REFS)
    metric.recall.reset()
    metric.update([], [])
    with pytest.warns(BERTScoreWarning, match="no examples"):
        assert all(value.isnan() for value in metric.compute().values())


def test_a_key_without_its_prefix_gets_a_hint_and_the_means_load_plainly(metric, expected):
    metric.update(PREDS, REFS)
    with pytest.raises(KeyError, match=r"bertscore_f1.*prefix"):
        metric.compute()["f1"]
    torch.save(metric.compute(), file := io.BytesIO())
    assert_means(torch.load(io.BytesIO(file.getvalue()), weights_only=True), expected)


def test_the_source_of_the_public_classes_can_be_shown():
    for name in ("BERTScore", "Scorer", "Scores", "Settings", "BERTScoreWarning"):
        assert f"class {name}(" in inspect.getsource(getattr(torchbertscore, name))


def test_a_view_cannot_be_updated(metric):
    for call in (metric.f1, metric.f1.update):
        with pytest.raises(TypeError, match="measure='f1'"):
            call(PREDS, REFS)


@pytest.mark.parametrize(
    "duplicate", [BERTScore.clone, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_has_its_own_examples_and_views(metric, expected, duplicate):
    metric.update(PREDS[:5], REFS[:5])
    metric.compute()
    twin = duplicate(metric)
    twin.update(PREDS[5:], REFS[5:])
    assert_close(twin.f1.compute(), expected.mean())
    assert len(metric.scores()) == 5
    assert len(pickle.dumps(metric)) < 20_000
    assert list(metric.clone(prefix="test/").compute()) == [f"test/{name}" for name in MEASURES]


def test_merge_state_is_not_stale(metric, expected):
    other = metric.clone()
    metric.update(PREDS[:4], REFS[:4])
    metric.compute()
    other.update(PREDS[4:8], REFS[4:8])
    metric.merge_state(other)
    other.reset()
    other.update(PREDS[8:], REFS[8:])
    metric.merge_state(other.metric_state)
    assert_close(metric.scores(), expected)


def test_only_text_is_persistent_and_only_when_asked(metric, expected):
    metric.update(PREDS, REFS)
    metric.compute()
    assert not metric.state_dict() and not list(metric.parameters())
    metric.persistent(True)
    torch.save(torch.nn.Sequential(metric).state_dict(), file := io.BytesIO())
    restored = torch.nn.Sequential(BERTScore(SMALL))
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_means(restored[0].compute(), expected)


def test_ids_must_come_with_every_batch_but_groups_need_not(metric):
    metric.update("a", "a", groups="x")
    metric.update("b", "b")
    assert metric.scores().groups == ["x", None]
    metric.update("c", "c", ids=1)
    with pytest.raises(ValueError, match="1 of 3 examples came with ids"):
        metric.compute()


def test_collections_keep_settings_apart(expected):
    inner = MetricCollection({"one": BERTScore(SMALL)}, prefix="in/")
    members = {"two": BERTScore(SMALL, num_layers=2, measure="f1"), "inner": inner}
    collection = MetricCollection(members | {"rouge": ROUGEScore(rouge_keys="rouge1")})
    for start in (0, 4):
        collection.update(PREDS[start : start + 4], REFS[start : start + 4])
    collection(PREDS[8:], REFS[8:])
    result = collection.compute()
    assert len(collection.compute_groups) == 3
    assert_close(result["in/bertscore_f1"], expected.mean())
    assert_close(result["two"], Scorer(SMALL, num_layers=2).score(PREDS, REFS).mean())
    assert 0 < result["rouge1_fmeasure"] < 1


def test_three_scalar_metrics_cost_one_pass(scorer, embedded):
    collection = MetricCollection({f"bertscore_{m}": BERTScore(SMALL, measure=m) for m in MEASURES})
    collection.update(*corpus(6, seed=77))
    result = collection.compute()
    assert len(embedded) == len(set(embedded)) == 18
    assert_means(result, scorer.score(*corpus(6, seed=77)))


def test_a_tracker_finds_the_best_epoch_and_its_copies_share_the_cache(embedded):
    tracker = MetricTracker(BERTScore(SMALL, measure="f1"), maximize=True)
    for preds in (PREDS, [refs[0] for refs in REFS], PREDS[::-1]):
        tracker.increment()
        tracker.update(preds, REFS)
        embedded.clear()
        tracker.compute()
    assert len(embedded) == len(PREDS)
    assert tracker.best_metric(return_step=True) == (pytest.approx(1), 1)


def test_sources_come_back_with_the_scores(metric):
    metric.update("a", "a", sources="Say a.")
    metric("b", "b", sources=["Say b."])
    metric.update("c", "c")
    assert metric.scores().sources == ["Say a.", "Say b.", None]


def test_last_scores_outlive_a_reset_and_are_not_pickled(metric, expected):
    assert metric.last_scores is None
    metric.update(PREDS, REFS)
    metric.compute()
    metric.reset()
    with pytest.warns(BERTScoreWarning, match="last_scores"):
        assert len(metric.scores()) == 0
    assert_close(metric.last_scores, expected)
    assert pickle.loads(pickle.dumps(metric)).last_scores is None


def test_a_result_is_reused_only_until_the_next_update(embedded):
    metrics = [BERTScore(SMALL, cache_bytes=0) for _ in range(2)]
    for metric in metrics:
        metric.update("a river", "the bridge")
        metric.compute()
    metrics[0].compute()
    assert len(embedded) == 4


def test_the_results_that_metrics_share_die_with_their_metric():
    metric = BERTScore(SMALL)
    metric.update(PREDS, REFS)
    scores = weakref.ref(metric.scores())
    del metric
    gc.collect()
    assert scores() is None


def test_several_samples_under_one_id_give_one_warning_with_both_counts(metric):
    for sample in range(8):
        metric.update([f"{sample} {pred}" for pred in PREDS[:4]], REFS[:4], ids=range(4))
    with pytest.warns(BERTScoreWarning, match="only 4 of 32 examples") as caught:
        metric.compute()
        metric.compute()
    assert len(caught) == 1 and metric.scores().predictions[0] == f"0 {PREDS[0]}"


@pytest.mark.parametrize("move", [lambda m: m.to("cpu"), lambda m: m.to_empty(device="cpu"), id])
def test_a_metric_built_on_the_meta_device_can_be_moved(expected, move):
    with torch.device("meta"):
        metric = BERTScore(SMALL)
    move(metric)
    metric.update(PREDS, REFS)
    assert_means(metric.compute(), expected)
    assert_close(metric.f1.compute(), expected.mean())


def test_a_compiled_module_can_call_the_metric(expected):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bertscore = BERTScore(SMALL)

        def forward(self, x, preds, refs):
            step = self.bertscore(preds[:5], refs[:5])["bertscore_f1"]
            self.bertscore.update(preds[5:], refs[5:])
            direct = self.bertscore.scorer.score(preds, refs).f1.mean()
            return torch.stack([step, self.bertscore.f1.compute(), direct]) * x

    graphs = []
    model = torch.compile(Model(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    found = model(torch.ones(()), PREDS, REFS)
    assert_close(found, [expected.f1[:5].mean(), expected.mean(), expected.mean()])
    assert sum(len(graph.graph.nodes) for graph in graphs) < 20  # none of the encoder's


def test_a_subclass_keeps_its_own_attributes_and_states_in_a_pickle(expected):
    metric = Counting()
    metric.update(PREDS, REFS)
    twin = pickle.loads(pickle.dumps(metric))
    assert (twin.label, int(twin.calls)) == ("mine", 1)
    assert_means(twin.compute(), expected)
    twin.reset()
    assert int(twin.calls) == 0


class Counting(BERTScore):
    def __init__(self):
        super().__init__(SMALL)
        self.label = self.loop = "mine"
        self.add_state("calls", torch.tensor(0))

    def update(self, preds, target, **labels):
        super().update(preds, target, **labels)
        self.calls += 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_pickle_from_a_gpu_opens_without_one(metric, expected):
    metric.update(PREDS, REFS)
    metric._device = torch.device("cuda", 0)
    assert_means(pickle.loads(pickle.dumps(metric)).to("cpu").compute(), expected)


def test_plot(metric):
    metric.update(PREDS, REFS)
    assert len(metric.plot()[1].lines) == 3
    assert len(metric.plot([metric.compute()] * 2)[1].lines[0].get_ydata()) == 2


def test_a_stand_in_for_dist_sync_fn_is_used(expected):
    metric = BERTScore(
        SMALL, dist_sync_fn=lambda x, group: [x, x], distributed_available_fn=lambda: True
    )
    metric.update(PREDS, REFS)
    assert_close(metric.scores(), expected.select([*range(12)] * 2))


def global_state():
    import transformers

    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        torch.get_rng_state().tolist(),
        torch.get_float32_matmul_precision(),
        hasattr(torch.backends.mkldnn, "matmul") and torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cudnn.allow_tf32,
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        transformers.logging.get_verbosity(),
        transformers.logging.is_progress_bar_enabled(),
    )


def test_the_trainers_state_and_the_metric_leave_each_other_alone(tmp_path):
    model = save_tiny("bert", tmp_path / "a")
    save_tiny("bert", tmp_path / "b")
    model.pooler = None  # loading makes up the missing weights, with random numbers
    model.save_pretrained(tmp_path / "b")
    expected = Scorer(tmp_path / "a", num_layers=2).score(PREDS, REFS)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
            before = global_state()
            metric = BERTScore(tmp_path / "b", num_layers=2)
            metric.update(PREDS, REFS)
            metric.train().to(torch.bfloat16).half()
            result = metric.compute()
            metric.scores().interval()
            assert global_state() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert_means(result, expected)
    assert not result["bertscore_f1"].is_inference()
    assert_close(metric.scorer.score(PREDS, REFS), expected)  # from the cache filled in there


def test_an_explicit_device_outlasts_to():
    assert BERTScore(SMALL, device="cpu").to("meta").scorer.device == torch.device("cpu")
