import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.activations import ACT2CLS

from tests.encoder.test_families import PREDS, REFS, plain_scores
from tests.internals import encoder as internals
from tests.internals.encoder import model_of, plan_of
from tests.support import assert_close
from tests.tiny import save_tiny
from torchbertscore import BERTScoreWarning, Scorer


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in ("bert", "roberta", "xlm-roberta", "distilbert", "electra")),
        ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("bert", {"hidden_act": "gelu_new"}),
        ("bert", {"is_decoder": True}),
        ("deberta", {"pos_att_type": ["c2p"]}),
        ("deberta-v2", {"embedding_size": 16, "position_biased_input": True}),
    ],
)
def test_the_bert_family_runs_on_the_fused_layer(name, config, tmp_path):
    expected = plain_scores(name, tmp_path / "model", layers=2, **config)
    scorer = Scorer(tmp_path / "model", num_layers=2)
    assert_close(scorer.score(PREDS, REFS), expected)
    assert plan_of(scorer).forward == "fused"


@pytest.mark.skipif("prelu" not in ACT2CLS, reason="this transformers has no PReLU")
def test_a_layer_with_weights_that_ours_lacks_runs_on_transformers(tmp_path):
    expected = plain_scores("bert", tmp_path / "model", layers=2, hidden_act="prelu")
    with pytest.warns(BERTScoreWarning, match="stepped down"):
        assert_close(Scorer(tmp_path / "model", num_layers=2).score(PREDS, REFS), expected)


def test_weights_are_prepacked_only_once_there_is_work_to_repay_it(tmp_path, monkeypatch):
    save_tiny("bert", tmp_path)
    scorer = Scorer(tmp_path, num_layers=2, cache_bytes=0)
    prepacks = plan_of(scorer).native and internals.cpu_has("avx512")
    packed = internals.record_prepacking(monkeypatch)
    first = scorer.score(PREDS, REFS)
    assert not packed
    for _ in range(10):
        assert_close(scorer.score(PREDS, REFS), first)
    assert len(packed) == 8 * prepacks


def test_word_embeddings_that_were_trained_in_float16_are_kept_so(tmp_path):
    save_tiny("bert", tmp_path).half().save_pretrained(tmp_path)
    scorer = Scorer(tmp_path, num_layers=2)
    assert model_of(scorer).words.dtype == torch.float16  # and it passed the check at load


def test_a_fused_layer_that_differs_from_transformers_is_not_used(tmp_path, monkeypatch):
    expected = plain_scores("bert", tmp_path / "model", layers=2)
    internals.spoil_fused_layer(monkeypatch)
    scorer = Scorer(tmp_path / "model", num_layers=2)
    with pytest.warns(BERTScoreWarning, match="fused forward .* down to the packed forward"):
        assert_close(scorer.score(PREDS, REFS), expected)
    assert plan_of(scorer).forward != "fused"


def test_a_checkpoint_with_a_head_and_old_names_is_read_up_to_the_kept_layer(tmp_path, monkeypatch):
    def old(key):
        return "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    expected = plain_scores("bert", tmp_path / "model", layers=2)
    rewrite(tmp_path / "model", lambda tensors: {old(k): v for k, v in tensors.items()})
    taken = internals.record_tensors_read(monkeypatch)
    scorer = Scorer(tmp_path / "model", num_layers=2)
    assert_close(scorer.score(PREDS, REFS), expected)
    assert plan_of(scorer).forward == "fused"
    assert [sum(f"layer.{index}." in name for name in taken) for index in (1, 2)] == [16, 0]


def test_a_tensor_missing_from_a_later_layer_is_named(tmp_path):
    save_tiny("bert", tmp_path)
    rewrite(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "1.output" not in k})
    with pytest.raises(ValueError, match=r"lack 4 tensors .*layer\.1\.output"):
        Scorer(tmp_path, num_layers=2).score("a", "a")


@pytest.mark.parametrize("name", ["bert", "deberta-v2", "t5", "gpt2", "bart", "llama"])
def test_a_loaded_encoder_outlives_its_file_and_zeros_do_not_load(name, tmp_path):
    save_tiny(name, tmp_path)
    scorer = Scorer(tmp_path, num_layers=2, cache_bytes=0)
    before = scorer.score(PREDS, REFS)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        size = file.seek(0, 2)
        file.seek(start)
        file.write(bytes(size - start))
    assert_close(scorer.score(PREDS, REFS), before, 0)
    with pytest.raises(ValueError, match="all zeros"):
        Scorer(tmp_path, num_layers=2).score("a", "a")


def test_a_model_that_does_not_pack_is_loaded_once(tmp_path, monkeypatch):
    expected = plain_scores("t5", tmp_path / "model", layers=2)
    loads = internals.record_model_loads(monkeypatch)
    internals.spoil_packing(monkeypatch)
    with warnings.catch_warnings(action="ignore"):  # of the step down
        assert_close(Scorer(tmp_path / "model", num_layers=2).score(PREDS, REFS), expected)
    assert len(loads) == 1
