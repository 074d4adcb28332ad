import pytest

from tests.support import DISTILBERT, SMALL
from torchbertscore import BERTScore
from torchbertscore.catalog import models
from torchbertscore.settings import Settings, default_model


@pytest.mark.parametrize(
    ("lang", "model"),
    [
        (None, "roberta-large"),
        ("EN", "roberta-large"),
        ("zh_CN", "bert-base-chinese"),
        ("en-sci", "allenai/scibert_scivocab_uncased"),
        (False, "bert-base-multilingual-cased"),  # YAML's reading of Norwegian
    ],
)
def test_the_language_picks_the_model(lang, model):
    assert default_model(Settings(lang=lang).lang or "en") == model


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "./no/such/folder"}, "not a folder"),
        ({"model": "not a model name"}, "check its spelling"),
        ({"num_layers": 3}, "has 2 layers"),
        ({"num_layers": -1}, "at least 0"),
        ({"num_layers": 1.5}, "whole number"),
        ({"num_layer": 1}, "did you mean 'num_layers'"),
        ({"rescale_with_baseline": True, "lang": "en"}, "no baseline for lang='en'"),
        ({"model": DISTILBERT, "rescale_with_baseline": True}, "needs a lang"),
        ({"rescale_with_baseline": True, "baseline_path": "none.csv"}, "cannot read none.csv"),
        ({"baseline_path": "b.csv"}, "no effect without"),
        ({"idf": "false"}, "cannot read false"),
        ({"lang": "english"}, "language code"),
        ({"known_as": "my-bert"}, "not in the catalog"),
        ({"max_length": 513}, "at most 512"),
        ({"max_length": 2}, "special tokens alone"),
        ({"long_text": "cut"}, "expected one of"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"measure": "F"}, "measure is 'F'"),
        ({"decode_with": "t5-small"}, "expected a tokenizer"),
    ],
)
def test_bad_settings_fail_at_construction(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BERTScore(**({"model": SMALL} | settings))


def test_settings_show_what_is_in_force():
    settings = BERTScore(DISTILBERT, cache_bytes=2e6).settings
    assert (settings.num_layers, settings.max_length) == (5, 512)
    assert (settings.cache_bytes, settings.offload) == (2_000_000, True)


def test_each_catalog_name_is_found_short_and_in_full_and_has_its_baseline_layer():
    for entry in models.entries():
        assert models.find(entry.full_name) == models.find(entry.name.split("/")[-1]) == entry
        assert all(entry.layer < len(rows) for rows in models.baselines(entry.name).values())
    assert models.find("someone/roberta-large") is None
