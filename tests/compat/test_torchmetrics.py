import functools
import http.server
import inspect
import pickle
import threading

import lightning as L
import pandas
import pytest
import torch
from torchmetrics.functional.text import bert_score as original_function
from torchmetrics.text import BERTScore as Original
from transformers import AutoModel, AutoTokenizer

from tests.loops import QUIET
from tests.support import (
    MEASURES,
    SMALL,
    assert_close,
    by_definition,
    corpus,
    folder_of,
    sentences,
    stacked,
)
from tests.tiny import save_tiny
from torchbertscore import BERTScoreWarning, Scorer
from torchbertscore.compat.torchmetrics import BERTScore, bert_score

PREDS, REFS = sentences(6, 0), sentences(6, 1)


def values(result):
    return torch.stack([result[measure] for measure in MEASURES])


def test_the_default_model_can_be_imported_as_from_the_original():
    from torchmetrics.functional.text.bert import _DEFAULT_MODEL as THEIRS

    from torchbertscore.compat.torchmetrics import _DEFAULT_MODEL

    assert _DEFAULT_MODEL == THEIRS


def test_signatures_equal_the_originals():
    for pair in (
        (BERTScore, Original),
        (bert_score, original_function),
        (BERTScore.update, Original.update),
    ):
        ours, theirs = (inspect.signature(x).parameters.values() for x in pair)
        assert [(p.name, p.default, p.kind) for p in ours] == [
            (p.name, p.default, p.kind) for p in theirs
        ]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("all_layers", [False, True])
def test_shapes_and_hash_equal_the_originals(count, all_layers):
    model = str(folder_of(SMALL))
    options = {"model_name_or_path": model, "all_layers": all_layers, "return_hash": True}
    ours, theirs = (
        f(PREDS[:count], REFS[:count], **options) for f in (bert_score, original_function)
    )
    assert (ours["f1"].shape, ours["hash"]) == (theirs["f1"].shape, theirs["hash"])


def test_the_metric_scores_each_sentence_at_the_last_layer():
    preds, refs = corpus(6)
    expected = stacked(Scorer(SMALL, num_layers=2).score(preds, refs))
    metric = BERTScore(SMALL)
    assert_close(values(metric(preds[:3], refs[:3])), expected[:, :3])
    metric = metric.clone()
    metric.update(preds[3:], refs[3:])
    assert_close(values(metric.compute()), expected)
    assert len(metric.plot()[1].lines) == 3


def test_long_text_needs_truncation():
    metric = BERTScore(SMALL, max_length=6)
    with pytest.raises(ValueError, match="has 5 tokens"):
        metric("a b c d e", "a")
    assert not metric.batches
    with pytest.raises(ValueError, match="has 5 tokens"):
        bert_score("a b c d e", "a b c d f", SMALL, max_length=6)
    assert_close(
        bert_score("a b c d e", "a b c d f", SMALL, max_length=6, truncation=True)["f1"], 1
    )


@pytest.mark.parametrize("family", ["bert", "t5"])
@pytest.mark.parametrize("idf", [False, True])
def test_a_users_transformers_model_is_scored_by_our_definition(family, idf, tmp_path):
    model = save_tiny(family, tmp_path).train()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    expected = Scorer(tmp_path, num_layers=2, idf=idf).score(PREDS, REFS)
    options = {"model": model, "num_layers": 2, "idf": idf}
    assert_close(values(bert_score(PREDS, REFS, user_tokenizer=tokenizer, **options)), expected)
    sides = [tokenizer(texts, padding=True, return_tensors="pt") for texts in (PREDS, REFS)]
    assert_close(values(bert_score(*sides, **options)), expected)
    assert_close(values(bert_score(*sides, tmp_path, 2, idf=idf)), expected)
    assert model.training


def test_a_users_tokenizer_may_give_vectors():
    vectors = dict(
        zip("<>abc", torch.randn(5, 4, generator=torch.Generator().manual_seed(0)), strict=True)
    )

    def tokenizer(texts, max_length):
        rows = [
            torch.stack([vectors[c] for c in f"<{text}>".ljust(max_length, ">")]) for text in texts
        ]
        masks = [torch.arange(max_length) < len(text) + 2 for text in texts]
        return {"input_ids": torch.stack(rows), "attention_mask": torch.stack(masks)}

    model = torch.nn.Linear(4, 4)
    metric = BERTScore(
        model=model,
        user_tokenizer=tokenizer,
        user_forward_fn=lambda model, batch: model(batch["input_ids"]),
        max_length=8,
    )
    metric.update(["ab", ""], ["bcc", "a"])
    pred, ref = (
        model(torch.stack([vectors[c] for c in text])).detach() for text in ("<ab>", "<bcc>")
    )
    expected = by_definition(pred, ref, [0, 1, 1, 0], [0, 1, 1, 1, 0])
    with pytest.warns(BERTScoreWarning, match="1 of 2 examples have an empty"):
        assert_close(values(metric.compute()), torch.stack([expected, torch.zeros(3)], 1))


def test_a_forward_function_on_a_hub_model():
    def forward(model, batch):
        return model(**batch).last_hidden_state

    options = {"model": AutoModel.from_pretrained(folder_of(SMALL)), "user_forward_fn": forward}
    result = bert_score(PREDS, REFS, SMALL, **options)
    assert_close(values(result), Scorer(SMALL, num_layers=2).score(PREDS, REFS))


def test_a_baseline_from_a_url(tmp_path, scorer):
    (tmp_path / "b.csv").write_text("LAYER,P,R,F\n0,0,0,0\n1,0.5,0.5,0.5\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/b.csv"
        metric = BERTScore(SMALL, 1, rescale_with_baseline=True, baseline_url=url)
    result = pickle.loads(pickle.dumps(metric))(PREDS, REFS)  # the server is gone by now
    assert_close(values(result), 2 * stacked(scorer.score(PREDS, REFS)) - 1)


class MeanF1(BERTScore):
    """A subclass with a state of its own."""

    def __init__(self, **options):
        super().__init__(SMALL, 1, **options)
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds, target):
        super().update(preds, target)
        self.count += len(preds)

    def compute(self):
        return super().compute()["f1"].sum() / self.count


@pytest.mark.parametrize("dist_sync_on_step", [False, True])
def test_forward_calls_a_subclasss_compute_on_the_batch_alone(dist_sync_on_step, scorer):
    f1 = scorer.score(PREDS, REFS).f1
    metric = MeanF1(max_length=30, dist_sync_on_step=dist_sync_on_step)
    assert_close(metric(PREDS[:2], REFS[:2]), f1[:2].mean())
    with pytest.raises(RuntimeError):
        metric(["a " * 40], ["a"])  # and nothing is lost
    assert_close(metric(PREDS[2:], REFS[2:]), f1[2:].mean())
    assert_close(metric.compute(), f1.mean())
    assert metric.update_count == 2 and metric.sync_on_compute


def test_lightning_logs_a_subclass_on_each_step(scorer, tmp_path):
    f1 = scorer.score(PREDS, REFS).f1

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.f1 = MeanF1()

        def validation_step(self, batch):
            self.f1(*batch)
            self.log("f1", self.f1, on_step=True, on_epoch=True, batch_size=3)

    loader = torch.utils.data.DataLoader(list(zip(PREDS, REFS, strict=True)), 3)
    logger = L.pytorch.loggers.CSVLogger(tmp_path)
    (logged,) = L.Trainer(**QUIET | {"logger": logger}).validate(Module(), loader, verbose=False)
    steps = pandas.read_csv(f"{logger.log_dir}/metrics.csv")["f1_step"].dropna()
    assert_close(steps.tolist(), f1.view(2, 3).mean(1))
    assert_close(logged["f1_epoch"], f1.mean())


def test_attributes_are_read_when_scoring():
    metric = BERTScore(SMALL, return_hash=True)
    metric.update(PREDS, REFS)
    assert (metric.model_name_or_path, metric.idf, metric.embedding_device) == (SMALL, False, None)
    metric.idf, metric.num_layers = True, 1
    for twin in (pickle.loads(pickle.dumps(metric)), metric):
        result = twin.compute()
        assert_close(values(result), Scorer(SMALL, idf=True).score(PREDS, REFS))
        assert result["hash"] == f"{SMALL}_L1_idf"


def test_a_clone_shares_the_reference_cache(embedded):
    metric = BERTScore(SMALL)
    metric(PREDS, REFS)
    embedded.clear()
    metric.clone()(["a new text"], REFS[:1])
    assert len(embedded) == 1


def test_errors_are_of_the_originals_type_and_of_ours():
    for function in (BERTScore(SMALL), functools.partial(bert_score, model_name_or_path=SMALL)):
        with pytest.raises(RuntimeError, match="has 600 tokens") as caught:
            function(["a " * 600], ["a"])
        assert isinstance(caught.value, ValueError)
        with pytest.raises(ValueError, match=r"preds\[0\]") as caught:
            function([["a", "b"]], ["a"])
        assert isinstance(caught.value, TypeError)


def test_messages_advise_what_this_caller_can_pass():
    with pytest.raises(ValueError, match=r"preds\[0\] has 5 tokens.* pass truncation=True"):
        bert_score("a b c d e", "a", SMALL, max_length=6)
    with pytest.raises(ValueError, match="baseline_path"):
        BERTScore(SMALL, rescale_with_baseline=True)
    with pytest.raises(TypeError, match="pass text"):
        bert_score([[5, 6]], ["a"], SMALL)
    with pytest.warns(BERTScoreWarning, match="torchbertscore's setting long_text='window'"):
        bert_score("a b c d e", "a", SMALL, max_length=6, truncation=True)


def test_weights_that_change_while_they_load_for_a_forward_function_are_refused(
    tmp_path, monkeypatch
):
    model = save_tiny("bert", tmp_path)

    def replace_the_files(self):  # `from_pretrained` ends with this call
        monkeypatch.undo()
        save_tiny("bert", tmp_path, intermediate_size=48)
        return self.eval()

    metric = BERTScore(str(tmp_path), user_forward_fn=lambda model, batch: model(**batch)[0])
    monkeypatch.setattr(type(model), "eval", replace_the_files)
    with pytest.raises(ValueError, match="changed while they were in use"):
        metric(PREDS, REFS)
