import json
import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save, save_file

from tests.internals import encoder as internals
from tests.support import DISTILBERT, SMALL, assert_close, corpus, folder_of, run
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScoreWarning, Scorer, compare


@pytest.fixture
def folder(tmp_path):
    save_tiny("bert", tmp_path / "ckpt500")  # bert-score would take this name for a T5
    return tmp_path / "ckpt500"


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(weights)
    path.write_bytes(save(weights, {"format": "pt"}))


def change_bias(folder):
    edit_weights(folder, lambda weights: weights[BIAS].add_(torch.linspace(-1, 1, 32)))


def add_word(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["river"])  # now matched inside other words too
    tokenizer.save_pretrained(folder)


BIAS = "encoder.layer.0.output.LayerNorm.bias"
TEXTS = (
    ["The river voted slowly.", "a riverbridge voted slowly"],
    ["the green train opened.", "a river"],
)
CHANGES = {
    "bias": (change_bias, "checksum"),
    "config": (lambda folder: edit_config(folder, hidden_act="relu"), "config"),
    "case": (
        lambda folder: edit_config(folder, "tokenizer_config.json", do_lower_case=False),
        "tokenization",
    ),
    "added word": (add_word, "tokenization"),
}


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


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_to_the_files_is_in_the_signature_and_gets_no_stale_encoder(kind, tmp_path):
    # So large that the sampled digest skips the bias.
    folder, (change, field) = tmp_path / "a" / "model", CHANGES[kind]
    save_tiny("bert", folder, intermediate_size=30_000, num_hidden_layers=2)
    loaded, unused = Scorer(folder, num_layers=1), Scorer(folder, num_layers=1)
    before = loaded.score(*TEXTS)
    change(folder)
    expected = Scorer(shutil.copytree(folder, tmp_path / "model"), num_layers=1).score(*TEXTS)
    assert (expected.f1 - before.f1).abs().max() > 1e-4
    for scorer in (unused, Scorer(folder, num_layers=1)):
        after = scorer.score(*TEXTS)
        assert_close(after, expected)
        assert after.signature == expected.signature
    changed = set(before.signature.split("|")) - set(after.signature.split("|"))
    assert [part.partition(":")[0] for part in changed] == [field]
    with pytest.raises(ValueError, match=field):
        compare(before, after)
    again = loaded.score(*TEXTS)
    assert_close(again, before)
    assert again.signature == before.signature


def test_the_same_model_saved_again_keeps_its_signature(folder):
    before = Scorer(folder, num_layers=1).signature
    edit_config(folder, transformers_version="4.0.0", architectures=["BertForMaskedLM"])
    (folder / "vocab.txt").unlink()
    assert Scorer(folder, num_layers=1).signature == before


def test_the_digests_that_stored_signatures_hold_never_change(scorer):
    digests = "weights:a2992ae411a09e3b|checksum:65b81fa6|config:f0c79214|tokenization:76685ca8"
    assert digests in scorer.signature


def test_a_signature_without_the_newer_fields_is_comparable_on_the_others(folder):
    new = Scorer(folder, num_layers=1).score(*TEXTS)
    added = ("checksum", "config", "tokenization")
    fields = "|".join(field for field in new.signature.split("|") if not field.startswith(added))
    old = replace(new, signature=fields)
    assert compare(old, new).difference == compare(new, old).difference == 0
    with pytest.raises(ValueError, match="layer is 2 against 1"):
        compare(replace(new, signature=fields.replace("layer:1", "layer:2")), new)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_loaded_encoder_outlasts_its_files(folder, name):
    if name.endswith(".bin"):
        as_pickle(folder)
    signature = Scorer(
        shutil.copytree(folder, folder / "copy" / folder.name), num_layers=2
    ).signature
    scorer = Scorer(folder, num_layers=2, cache_bytes=0)
    expected = scorer.pairwise(*TEXTS).f1  # which asks for no signature
    with (folder / name).open("r+b") as file:
        file.write(bytes((folder / name).stat().st_size))
    assert_close(scorer.pairwise(*TEXTS).f1, expected)
    os.truncate(folder / name, 100)  # a mapped file would now give SIGBUS
    assert_close(scorer.pairwise(*TEXTS).f1, expected)
    shutil.rmtree(folder)
    assert scorer.signature == signature


def test_files_that_change_during_the_load_are_an_error(folder, monkeypatch):
    scorer = Scorer(folder, num_layers=1)
    internals.before_reading_a_tensor(monkeypatch, lambda: edit_config(folder, hidden_act="relu"))
    with pytest.raises(ValueError, match="changed while they were in use"):
        scorer.score(*TEXTS)


def test_construction_takes_no_checksum_and_later_checks_read_nothing(folder, monkeypatch):
    checksums = internals.record_checksums(monkeypatch)
    scorer = Scorer(folder, num_layers=1)
    assert checksums == []
    signature = scorer.signature
    (folder / "metrics.json").write_text("{}")  # no file of the model's
    monkeypatch.setattr("pathlib.Path.open", None)
    assert scorer.signature == signature


def test_the_hubs_hash_gives_the_checksum_until_its_file_is_written_to(tmp_path, monkeypatch):
    original, folder = Path(folder_of(DISTILBERT)), tmp_path / "snapshots" / "commit"
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    (tmp_path / "blobs").mkdir()
    blob = Path(shutil.copy((original / "model.safetensors").resolve(), tmp_path / "blobs"))
    (folder / "model.safetensors").symlink_to(blob)
    with monkeypatch.context() as patch:
        patch.setattr(zlib, "crc32", None)
        assert "checksum:17ba9a80" in Scorer(folder, known_as=DISTILBERT).signature
    assert zlib.crc32(blob.read_bytes()) == 0x17BA9A80
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    changed = f"checksum:{zlib.crc32(blob.read_bytes()):08x}"
    assert changed != "checksum:17ba9a80"
    assert changed in Scorer(folder, known_as=DISTILBERT).signature


def test_a_model_stays_open_exactly_while_it_is_in_use(tmp_path, monkeypatch):
    folders, before = [tmp_path / name for name in "abcdef"], internals.count_open_models()
    for folder in folders:
        save_tiny("bert", folder)
    scorers = [Scorer(folder, num_layers=1) for folder in folders]
    scorers[0].score(*TEXTS)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    scorers += [Scorer(folder, num_layers=2) for folder in folders]
    scorers.clear()
    assert internals.count_open_models() <= before


def as_pickle(folder, **options):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    torch.save(weights, folder / "pytorch_model.bin", **options)
    path.unlink()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short or damaged; copy it again"),
        (lambda data: data[:-30], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: bytes(len(data)), "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damage_that_a_header_shows_fails_at_construction(folder, name, damage, message):
    if name.endswith(".bin"):
        as_pickle(folder)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        Scorer(folder, num_layers=1)


@pytest.mark.parametrize("kept", [0.0, 0.5])
def test_weights_that_turn_to_zeros_behind_a_good_header_never_score(folder, kept):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(data[: header + int(kept * (len(data) - header))].ljust(len(data), b"\0"))
    with pytest.raises(ValueError, match="zero"):
        Scorer(folder, num_layers=3).score(*TEXTS)


def test_the_oldest_pickle_format_loads_and_if_cut_never_scores(folder):
    expected = Scorer(folder, num_layers=1).score(*TEXTS)
    as_pickle(folder, _use_new_zipfile_serialization=False)
    assert_close(Scorer(folder, num_layers=1).score(*TEXTS), expected)
    path = folder / "pytorch_model.bin"
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ValueError, match="do not load"):
        Scorer(folder, num_layers=1).score(*TEXTS)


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
        ({"pruned_heads": {"1": [0]}}, "pruned heads"),
    ],
)
def test_what_would_be_wrong_is_refused_with_the_reason(folder, changes, message):
    is_old = transformers.__version__.startswith("4.")
    if is_old and not changes.keys() & {"auto_map", "quantization_config"}:
        pytest.skip("transformers 4 runs this model")
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        Scorer(folder, num_layers=1)


@pytest.mark.parametrize("name", ["bert", "t5", "mpnet"])  # fused, packed and padded
def test_ids_that_the_model_has_no_row_for_are_named(name, tmp_path):
    save_tiny(name, tmp_path)
    expected = Scorer(tmp_path, num_layers=1).score(*TEXTS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(tmp_path)
    scorer = Scorer(tmp_path, num_layers=1)
    with pytest.raises(ValueError, match=r"token 'zebra'.*resize_token_embeddings"):
        scorer.score("a zebra", "a river")
    assert_close(scorer.score(*TEXTS), expected)
    transformers.AutoTokenizer.from_pretrained(folder_of(SMALL)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer has 30,522 tokens, but it has embeddings for"):
        Scorer(tmp_path, num_layers=1)


@pytest.mark.stacks
def test_an_adapter_is_refused_beside_the_weights_and_alone(folder, tmp_path):
    import peft

    unused = Scorer(folder, num_layers=2)
    lora = peft.LoraConfig(target_modules=["query"], layers_to_transform=[1])
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(folder), lora)
    for place in (folder, tmp_path / "alone"):
        model.save_pretrained(place)
        with pytest.raises(ValueError, match=r"adapter.*merge_and_unload"):
            Scorer(place, num_layers=2)
    with pytest.raises(ValueError, match="adapter"):
        unused.score(*TEXTS)


@pytest.mark.parametrize("kind", ["camembert", "roberta-prelayernorm", "xlm-roberta-xl"])
def test_robertas_relatives_are_cut_where_their_positions_end(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, kind, (kind, MODELS["roberta"][1]))
    save_tiny(kind, tmp_path, max_position_embeddings=34)
    scorer = Scorer(tmp_path, num_layers=1, long_text="truncate")
    with pytest.warns(BERTScoreWarning, match="cut at 32 tokens"):
        assert_close(scorer.score("a " * 99, "a " * 30).f1, [1])


LATE = """
import sys, threading
from torchbertscore import Scorer

def score():
    threading.main_thread().join()
    print(f"{Scorer(sys.argv[1], num_layers=1).score('a river', 'a river').f1.item():.3f}")

threading.Thread(target=score).start()
"""


def test_a_thread_scores_after_the_main_thread_has_ended(folder):
    assert run("-c", LATE, folder).split() == ["1.000"]


def test_a_models_own_code_runs_when_asked_for(folder):
    code = "from transformers import BertModel\n\n\nclass Model(BertModel):\n    own = True\n"
    (folder / "own.py").write_text(code)
    edit_config(folder, auto_map={"AutoModel": "own.Model"})
    scorer = Scorer(folder, num_layers=1, trust_remote_code=True)
    assert internals.model_of(scorer).model.own


def test_a_tokenizer_written_in_python_is_used_as_it_is(tmp_path):
    config = transformers.T5Config(vocab_size=384, d_model=16, d_ff=16, num_layers=1, num_heads=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path)
    scorer = Scorer(tmp_path, num_layers=1)
    assert internals.token_ids(scorer, ["é a"]) == [tokenizer.encode("é a")]
    assert scorer.align("é a", "é a").f1 == pytest.approx(1)
