import pytest
import torch
import transformers

from tests.internals.encoder import FAMILIES, Family, attend_as_on_a_gpu, plan_of
from tests.support import assert_close, by_definition, sentences
from tests.tiny import MODELS, save_tiny
from torchbertscore import BERTScoreWarning, Scorer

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


def plain_scores(name, folder, layers, **config):
    """From a model that transformers itself built with fewer layers, one text at a time."""
    key = next(key for key in DEPTH_KEYS if key in MODELS[name][1])
    whole = save_tiny(name, folder, **config)
    model = save_tiny(name, folder.with_name("short"), **config, **{key: layers})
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
def test_each_family_equals_the_plain_forward(name, tmp_path):
    expected = plain_scores(name, tmp_path / "model", layers=2)
    scorer = Scorer(tmp_path / "model", num_layers=2, cache_bytes=0)
    assert_close(scorer.score(PREDS, REFS), expected)
    family = FAMILIES.get(MODELS[name][0], Family())
    if family.bert_layer or not transformers.__version__.startswith("4."):
        assert (plan_of(scorer).forward != "transformers") == bool(family.packing)
    attend_as_on_a_gpu(scorer)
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
    assert plan_of(scorer).forward == "transformers"
