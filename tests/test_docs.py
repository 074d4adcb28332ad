"""Runs the code in the README and the docs: each page's Python, and its `console` commands."""

import contextlib
import doctest
import json
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from tests.internals.encoder import FAMILIES
from tests.internals.metric import main, use_small_default_encoder
from tests.support import ROOT, sentences

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
SLOW = ("gpus.md", "encoders.md")  # they check a whole set-up, and calibrate an encoder
PARTS = (
    "lightning",
    "hf",
    "calibrate",
    "compat.bert_score",
    "compat.evaluate",
    "compat.torchmetrics",
)
MODULES = ["torchbertscore", *(f"torchbertscore.{part}" for part in PARTS)]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["hyps.txt", "other.txt", "refs.txt", "corpus.txt"]):
        Path(name).write_text("\n".join(sentences(8, seed)) + "\n")
    rows = [
        {"prediction": p, "reference": r, "human": i, "domain": "ab"[i % 2]}
        for i, (p, r) in enumerate(zip(sentences(8, 0), sentences(8, 1), strict=True))
    ]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.slow] if p.name in SLOW else []) for p in PAGES],
)
def test_the_code_on_each_page_runs_and_its_links_lead_somewhere(page, sample_files, monkeypatch):
    # The default English encoder is 1.4 GB, and the examples are not about its numbers.
    use_small_default_encoder(monkeypatch)
    for block in blocks(page, "console"):
        for line in re.findall(r"(?m)^\$ torchbertscore (.*)", block.replace("\\\n", "")):
            assert main(shlex.split(line)) == 0, line
    names = {"__name__": "docs"}
    for block in blocks(page, "python") if page.name != "api.md" else ():  # those are signatures
        exec(compile(block, page.name, "exec"), names)
    sessions = "\n".join(blocks(page, "pycon"))
    exec("from torchbertscore import *", names)
    test = doctest.DocTestParser().get_doctest(sessions, names, page.name, None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_api_reference_is_current():
    import griffe2md

    with contextlib.chdir(ROOT):
        page = griffe2md.render_package_docs(
            "torchbertscore", griffe2md.load_config(), format_md=True
        )
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == page, "run `make docs`"


def test_the_api_reference_has_the_public_names_and_no_internal_one():
    api_reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    headings = set(re.findall(r"(?m)^#+ `(.*)`$", api_reference))
    for module in map(import_module, MODULES):
        names = {f"{module.__name__}.{name}" for name in module.__all__ if name != "__version__"}
        assert names - headings == set()
    internal = ("engine_of", "gather_scores", "join_loop", "definition", "encoder", "cli")
    assert [name for name in headings if name.rpartition(".")[2] in internal] == []
    assert "num_layers: int | None = None" in api_reference and "](#" not in api_reference


def test_the_encoders_page_lists_every_family():
    page = (ROOT / "docs" / "encoders.md").read_text("utf-8")
    assert [name for name in FAMILIES if f"`{name}`" not in page] == []
