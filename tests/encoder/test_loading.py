import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import assert_close, corpus
from tests.tiny import save_tiny
from torchbertscore import BERTScoreWarning, Scorer


@pytest.fixture
def folder(tmp_path):
    save_tiny("bert", tmp_path / "ckpt500")  # bert-score would take this name for a T5
    return tmp_path / "ckpt500"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_unknown_model_names_the_layer_taken_and_known_as_supplies_one(folder):
    with pytest.warns(BERTScoreWarning, match="layer 2 of 3"):
        assert Scorer(folder).settings.num_layers == 2
    assert Scorer(folder, known_as="bert_uncased_L-2_H-128_A-2").settings.num_layers == 1


def test_new_weights_in_the_same_folder_are_another_encoder(folder):
    first = Scorer(folder, num_layers=1)
    before = first.score(*corpus(3))
    save_tiny("bert", folder, seed=1)
    after = Scorer(folder, num_layers=1).score(*corpus(3))
    assert before.signature != after.signature and (before.f1 != after.f1).all()
    assert_close(first.score(*corpus(3)), before)


def test_a_bfloat16_checkpoint_in_shards_runs_in_float32(tmp_path):
    model = save_tiny("bert", tmp_path / "a").bfloat16()
    save_tiny("bert", tmp_path / "b")
    (tmp_path / "b" / "model.safetensors").unlink()
    model.save_pretrained(tmp_path / "b", max_shard_size="20KB")
    model.float().save_pretrained(tmp_path / "a")
    assert_close(*(Scorer(tmp_path / name, num_layers=2).score(*corpus(4)) for name in "ab"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_weights_load_but_run_no_code(folder):
    expected = Scorer(folder, num_layers=1).score(*corpus(3))
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    assert_close(Scorer(folder, num_layers=1).score(*corpus(3)), expected)
    torch.save(weights | {"trap": Trap(folder / "sprung")}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="do not load"):
        Scorer(folder, num_layers=1).score("a", "a")
    assert not (folder / "sprung").exists()


def test_missing_tensors_are_an_error_but_the_pooler_is_not(folder):
    path = folder / "model.safetensors"
    weights = {k: v.clone() for k, v in load_file(path).items() if "pooler" not in k}
    save_file(weights, path, {"format": "pt"})
    assert_close(Scorer(folder, num_layers=1).score("a", "a").f1, [1])
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(ValueError, match=r"layer\.0\.output\.dense\.weight"):
        Scorer(folder, num_layers=1).score("a", "a")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["model.safetensors"], "lacks its weights"),
        (["config.json"], "no config.json"),
        (["vocab.txt", "tokenizer.json", "tokenizer_config.json"], "tokenizer is missing"),
    ],
)
def test_an_incomplete_folder_fails_at_construction(folder, files, message):
    for name in files:
        (folder / name).unlink()
    with pytest.raises(ValueError, match=message):
        Scorer(folder, num_layers=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "relative-key"),
        ({"model_type": "xlm-prophetnet"}, "dropped XLM-ProphetNet"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "trust_remote_code=True"),
        ({"quantization_config": {}}, "quantized"),
    ],
)
def test_what_would_be_wrong_is_refused_with_the_reason(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        Scorer(folder, num_layers=1)


def test_a_models_own_code_runs_when_asked_for(folder):
    code = "from transformers import BertModel\n\n\nclass Model(BertModel):\n    own = True\n"
    (folder / "own.py").write_text(code)
    edit_config(folder, auto_map={"AutoModel": "own.Model"})
    scorer = Scorer(folder, num_layers=1, trust_remote_code=True)
    assert scorer.pipeline.embedder.encoder.model.model.own


def test_a_tokenizer_written_in_python_is_used_as_it_is(tmp_path):
    config = transformers.T5Config(vocab_size=384, d_model=16, d_ff=16, num_layers=1, num_heads=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    scorer = Scorer(tmp_path, num_layers=1)
    assert scorer.pipeline.embedder.tokenizer(["é a"])[0].ids.tolist() == tokenizer.encode("é a")
    assert scorer.align("é a", "é a").f1 == pytest.approx(1)
