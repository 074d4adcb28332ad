import pytest
import torch
import transformers

from tests.support import assert_close, by_definition, sentences
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScoreWarning, Scorer
from torchbertscore.encoder import device
from torchbertscore.encoder.device import Plan
from torchbertscore.encoder.families import FAMILIES, Family, family_of
from torchbertscore.encoder.packed import attention
from torchbertscore.scorer import engine_of

DEPTH_KEYS = (
    "num_hidden_layers",
    "encoder_layers",
    "num_encoder_layers",
    "num_layers",
    "n_layer",
    "n_layers",
)
PREDS, REFS = [*sentences(7, 0, longest=40), "a [PAD] river"], sentences(8, 1, longest=40)


def test_every_family_has_a_tiny_model():
    supported = {name for name, family in FAMILIES.items() if not family.refusal}
    assert supported <= {kind for kind, _ in MODELS.values()}


def plain_scores(name, folder, layers):
    """From a model that transformers itself built with fewer layers, one text at a time."""
    key = next(key for key in DEPTH_KEYS if key in MODELS[name][1])
    whole = save_tiny(name, folder)
    model = save_tiny(name, folder.with_name("short"), **{key: layers})
    assert not model.load_state_dict(whole.state_dict(), strict=False).missing_keys
    model = model.get_encoder() if hasattr(model, "decoder") else model
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder)

    @torch.no_grad()
    def embed(text):
        ids = torch.tensor([tokenizer.encode(text)])
        states = model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0]
        return states, [0, *[1] * (len(states) - 2), 0]

    pairs = zip(map(embed, PREDS), map(embed, REFS), strict=True)
    return torch.stack([by_definition(p, r, pw, rw) for (p, pw), (r, rw) in pairs]).T


@pytest.mark.parametrize("name", MODELS)
def test_each_family_equals_the_plain_forward(name, tmp_path, monkeypatch):
    expected = plain_scores(name, tmp_path / "model", layers=2)
    scorer = Scorer(tmp_path / "model", num_layers=2, cache_bytes=0)
    assert_close(scorer.score(PREDS, REFS), expected)
    family, is_old = family_of(MODELS[name][0]), transformers.__version__.startswith("4.")
    if family.bert_layer or family.packing == "deberta" or not is_old:
        assert engine_of(scorer).pipeline.embedder.encoder.packed == bool(family.packing)
    monkeypatch.setattr(attention, "by_runs", attention.by_padding)  # as on a GPU
    assert_close(scorer.score(PREDS, REFS), expected)
    embeddings_only = Scorer(tmp_path / "model", num_layers=0).score(PREDS, REFS)
    assert (embeddings_only.f1 - expected[2]).abs().max() > 1e-4


@pytest.mark.parametrize("name", ["mpnet", "convbert"])
def test_the_check_at_load_catches_a_wrong_table_row(name, tmp_path, monkeypatch):
    expected = plain_scores(name, tmp_path / "model", layers=2)
    wrong = Family("positions", roberta_positions=FAMILIES[name].roberta_positions)
    monkeypatch.setitem(FAMILIES, name, wrong)
    scorer = Scorer(tmp_path / "model", num_layers=2)
    with pytest.warns(BERTScoreWarning, match="packed forward does not give transformers' result"):
        assert_close(scorer.score(PREDS, REFS), expected)
    assert not engine_of(scorer).pipeline.embedder.encoder.packed


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "t5", "bart", "modernbert", "deberta", "deberta-v2"]
)
def test_the_loop_over_packs_never_reads_from_the_device(name, tmp_path, monkeypatch):
    """A meta tensor has no values, so any wait for one raises."""
    import numpy as np

    from torchbertscore.matching.greedy import match_pairs

    save_tiny(name, tmp_path)
    monkeypatch.setattr(device, "has_kernel", lambda *_: False)  # a CPU's cannot be moved
    embedder = engine_of(Scorer(tmp_path, num_layers=2)).pipeline.embedder
    tokens, encoder = embedder.tokenize(REFS, {}), embedder.encoder
    encoder.model.to("meta")
    encoder.plan = Plan(torch.device("meta"), attention="padded")
    monkeypatch.setattr(torch.amp.autocast_mode, "is_autocast_available", lambda kind: True)
    bank = embedder.embed(tokens, lambda ids: np.ones(len(ids)), {}).bank
    assert match_pairs(bank, np.arange(4), np.arange(4, 8), 64).shape == (4, 1, 2)
