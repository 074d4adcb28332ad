import dataclasses
import inspect
import json
import pickle
import re
import sys

import pytest
import yaml

from tests.internals.core import default_model, models
from tests.released import surface
from tests.support import DISTILBERT, ROOT, SMALL, start
from torchbertscore import (
    BERTScore,
    BERTScoreReward,
    BERTScoreWarning,
    Scorer,
    Settings,
    bert_score,
    calibrate,
)

SETTING_NAMES = tuple(inspect.signature(Settings).parameters)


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
        ({"model_type": "t5-small"}, "did you mean 'model'"),
        ({"model_name_or_path": "t5-small"}, "did you mean 'model'"),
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


@pytest.mark.parametrize(
    ("function", "own_defaults"),
    [
        (Scorer, {"offload": False}),
        (BERTScore, {"offload": True}),
        (BERTScoreReward, {"progress": False, "offload": False}),
        (bert_score, {"cache_bytes": 0, "offload": True}),
        *((f, {"cache_bytes": 0}) for f in (calibrate.layer, calibrate.baseline, calibrate.idf)),
    ],
)
def test_every_signature_spells_out_every_setting(function, own_defaults):
    parameters = inspect.signature(function).parameters
    defaults = vars(Settings()) | {"token": None} | own_defaults
    for name in SETTING_NAMES[1:]:
        assert parameters[name].default == defaults[name], name
        assert parameters[name].annotation == inspect.signature(Scorer).parameters[name].annotation
        assert f"\n        {name}: " in Settings.__doc__
    assert list(inspect.signature(Scorer).parameters) == list(SETTING_NAMES)
    assert all(p.kind is not p.VAR_KEYWORD for p in parameters.values())


def test_the_flags_and_the_yaml_have_every_setting():
    flags = {
        line.split()[2] for line in surface.flags() if line.startswith("torchbertscore score ")
    }
    # A command line is public, and a command has no training to make room for.
    assert {name for name in SETTING_NAMES if f"--{name}" not in flags} == {"token", "offload"}
    config = yaml.safe_load((ROOT / "configs" / "metric" / "bertscore.yaml").read_text())
    assert set(config) == {*SETTING_NAMES, "_target_", "prefix", "measure"}
    assert Settings(**{name: config[name] for name in SETTING_NAMES}) == Settings(lang="en")


def test_settings_check_themselves_and_make_another_scorer(scorer):
    with pytest.raises(ValueError, match="expected one of"):
        dataclasses.replace(scorer.settings, long_text="cut")
    weighted = Scorer(SMALL, idf=True, num_layers=2)
    assert Scorer(weighted.settings).settings == weighted.settings
    assert BERTScore(model=weighted.settings).scorer.signature == weighted.signature
    assert Scorer(weighted.settings, idf=False, num_layers=1).signature == scorer.signature


def test_repr_shows_what_differs_from_the_defaults_and_never_the_token():
    metric = BERTScore(
        SMALL, idf=True, max_length=99, prefix="v/", sync_on_compute=False, token="hf_x"
    )
    assert repr(metric) == (
        f"BERTScore({SMALL!r}, num_layers=1, idf=True, max_length=99, prefix='v/', "
        "sync_on_compute=False)"
    )
    assert repr(Scorer(SMALL, offload=True)) == f"Scorer({SMALL!r}, num_layers=1, offload=True)"
    assert metric.settings.token == "hf_x"
    for thing in (metric, metric.scorer, metric.settings):
        assert "hf_x" not in repr(thing) and b"hf_x" not in pickle.dumps(thing)


def test_the_token_reaches_new_scorers_and_no_dict_or_logger(tmp_path):
    import wandb

    settings = BERTScore(Settings(SMALL, token="hf_secret")).settings
    assert Scorer(dataclasses.replace(settings, idf=True)).settings.token == "hf_secret"
    shown = vars(settings), dataclasses.asdict(settings), yaml.dump(settings)
    assert "hf_secret" not in repr(shown)
    wandb.init(dir=tmp_path, config=settings).finish()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"long_text" in written and b"hf_secret" not in written


def test_settings_leave_offloading_to_whoever_takes_them():
    assert BERTScore(Settings(SMALL)).settings.offload is True
    assert Scorer(Settings(SMALL)).settings.offload is False
    assert BERTScore(Settings(SMALL, offload=False)).settings.offload is False


def test_a_three_letter_language_code_names_the_two_letter_one():
    with pytest.warns(BERTScoreWarning, match="pass lang='en'"):
        assert default_model("eng") == "bert-base-multilingual-cased"


def test_a_type_checker_accepts_the_readme_and_rejects_a_misspelt_setting(tmp_path):
    snippet = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))[1]
    (tmp_path / "readme.py").write_text(snippet)
    (tmp_path / "wrong.py").write_text(
        "from torchbertscore import BERTScore, Scorer, bert_score\n"
        "BERTScore(idff=True)\n"
        "Scorer(long_text='cut')\n"
        "bert_score(['a'], [['b']], idf=True).mean('F')\n"
        "BERTScore(lang='en', idf=True).update(['a'], ['b'], group='g')\n"
        "bert_score(['a'], ['b'], idff=True)\n"
    )
    process = start(
        "-m",
        "pyright",
        "--outputjson",
        "--pythonpath",
        sys.executable,
        cwd=tmp_path,
        env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
    )
    found = json.loads(process.communicate(timeout=600)[0])["generalDiagnostics"]
    places = [(item["file"][-8:], item["range"]["start"]["line"]) for item in found]
    assert places == [("wrong.py", line) for line in (1, 2, 3, 4, 5)], found
