"""What users stored with each release still opens. The samples never change."""

import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import pytest

from tests.released import freeze, surface
from tests.released.module import Saved
from tests.support import ROOT, SMALL, assert_close
from torchbertscore import Scorer, Scores, compare, compare_runs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/values.jsonl"))
PICKLES = [path for release in RELEASES for path in sorted(release.glob("*.pickle"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
each_run = pytest.mark.parametrize(
    "release", [r for r in RELEASES if (r / "runs").exists()], ids=lambda release: release.name
)
each_pickle = pytest.mark.parametrize("path", PICKLES, ids=lambda p: f"{p.parent.name}-{p.stem}")


def listed(release, kind):
    return [json.loads(line) for line in (release / f"{kind}.jsonl").read_text().splitlines()]


@each_pickle
def test_a_released_pickle_gives_its_old_values_also_when_pickled_again(
    path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    expected = dict(listed(path.parent, "values"))[path.stem]
    old = pickle.loads(path.read_bytes())
    for thing in (pickle.loads(pickle.dumps(old)), old):
        assert_close([float(value) for value in freeze.values(path.stem, thing)], expected, 1e-5)


@each_release
def test_a_released_checkpoint_loads_and_resumes(release, scorer):
    import lightning as L

    from tests.loops import QUIET
    from torchbertscore.lightning import BERTScoreCallback

    path = release / "module.ckpt"
    module = Saved.load_from_checkpoint(path, weights_only=False)
    trainer = L.Trainer(**QUIET, max_epochs=2, callbacks=[BERTScoreCallback()])
    trainer.fit(module, freeze.LOADER, freeze.LOADER, ckpt_path=path, weights_only=False)
    logged = trainer.callback_metrics
    assert_close(logged["bertscore_f1"], scorer.score(freeze.PREDS, freeze.REFS).mean())
    assert_close(logged["bertscore_f1_vs_best"], 0)  # the stored best epoch is still comparable


@each_release
def test_released_scores_compare_with_new_ones(release):
    new = Scorer(SMALL, idf=True).score(freeze.PREDS, freeze.REFS, ids=[4, 3, 2, 1, 0])
    assert compare(Scores.load(release / "scores.jsonl"), new).p_value == 1


@each_run
def test_a_released_run_folder_opens_and_its_run_goes_on_in_it(release, scorer, tmp_path):
    import lightning as L

    from tests.loops import QUIET
    from torchbertscore.lightning import BERTScoreCallback

    def epochs(key=None):
        rows = compare_runs(kept, key=key).scores
        for (scores,) in rows.values():
            assert_close(scores, scorer.score(freeze.PREDS, freeze.REFS))
        return len(rows)

    kept = shutil.copytree(release / "runs", tmp_path / "runs")
    assert epochs() == 2
    trainer = L.Trainer(**QUIET, max_epochs=3, callbacks=[BERTScoreCallback(save_dir=kept)])
    data, path = (freeze.LOADER, freeze.LOADER), release / "run.ckpt"
    trainer.fit(freeze.collected(), *data, ckpt_path=path, weights_only=False)
    assert epochs("val/f1") == 3
    assert_close(trainer.callback_metrics["val/f1_vs_best"], 0)
    assert len(json.loads((kept / "run-1" / "run.json").read_text())["scores"]) == 4


@each_run
def test_released_scores_keep_their_nli_columns(release):
    scores, rows = Scores.load(release / "checked.jsonl"), listed(release, "checked")[1:]
    for name in ("checked_f1", "entailment", "contradiction", "is_pair_cut"):
        assert getattr(scores, name).tolist() == [row[name] for row in rows]
    assert compare(scores, scores, "checked_f1").p_value == 1


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_a_released_checkpoint_with_the_metric_among_its_hyperparameters_loads_plainly(release):
    assert Saved.load_from_checkpoint(release / "module.ckpt", weights_only=True).bertscore.settings


def test_the_names_flags_and_hydra_keys_that_were_documented_are_still_there():
    for name in (Path(__file__).parent / "names.txt").read_text().split():
        owner, _, member = name.rpartition(".")
        bases = getattr(pkgutil.resolve_name(owner or name), "__mro__", ())
        if not any(member in vars(base).get("__annotations__", ()) for base in bases):
            pkgutil.resolve_name(name)
    assert set(listed(Path(__file__).parent, "flags")) <= set(surface.flags())
    assert set(listed(Path(__file__).parent, "hydra")) <= set(surface.hydra_keys(ROOT / "configs"))
