import dataclasses

import pytest
import torch

from tests.internals.paper import main
from tests.support import ROOT, run, sentences


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """What `compare` prints: to stdout if it succeeds, and else to stderr."""

    def call(line, *more, status=0):
        assert main(["compare", *line.split(), *more]) == status, capsys.readouterr().err
        return capsys.readouterr()[status]

    return call


@pytest.fixture(scope="session")
def made(scorer):
    """Scores whose F1 has a chosen mean."""
    scores = scorer.score(sentences(40, 0), sentences(40, 1))

    def make(mean, seed=None):
        generator = torch.Generator().manual_seed(int(1000 * mean) if seed is None else seed)
        noise = torch.randn(40, generator=generator) / 50
        return dataclasses.replace(scores, f1=mean + noise - noise.mean())

    return make


@pytest.fixture
def three(made):
    systems = [made(0.8, 0), made(0.799, 1), made(0.7, 2)]
    for name, scores in zip("abc", systems, strict=True):
        scores.save(name)
    return systems


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """A real Hydra multirun of two learning rates and two seeds."""
    folder = tmp_path_factory.mktemp("hydra")
    overrides = "model.lr=0.1,0.2", "seed=1,2", "epochs=4", "hydra.sweep.dir=sweep"
    run(ROOT / "tests/programs/sweep.py", "--multirun", *overrides, cwd=folder)
    return folder / "sweep"
