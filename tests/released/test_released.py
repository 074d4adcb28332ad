"""What users stored and wrote against each release still works. The samples never change."""

import json
import pickle
import pickletools
import pkgutil
import shutil
from pathlib import Path

import pytest

from tests.released import freeze, surface
from tests.released.module import Saved
from tests.support import ROOT, SMALL, assert_close
from torchbertscore import Scorer, Scores, compare
from torchbertscore.analysis.systems import load_saved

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


@each_pickle
def test_a_new_pickle_names_public_classes_only(path):
    data = pickle.dumps(pickle.loads(path.read_bytes()), protocol=2)
    named = {
        arg.replace(" ", ".") for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"
    }
    ours = {name for name in named if name.startswith("torchbertscore")}
    assert ours and ours <= set(dict(surface.members()))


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

    def curve():
        saved = load_saved([str(kept)], {}, "f1", "val/bertscore_f1")
        for system in saved.systems:
            assert_close(system.runs[0], scorer.score(freeze.PREDS, freeze.REFS))
        return [step for system in saved.systems for step in system.steps]

    kept = shutil.copytree(release / "runs", tmp_path / "runs")
    assert curve() == [3, 6]
    trainer = L.Trainer(**QUIET, max_epochs=3, callbacks=[BERTScoreCallback(save_dir=kept)])
    data, path = (freeze.LOADER, freeze.LOADER), release / "run.ckpt"
    trainer.fit(freeze.collected(), *data, ckpt_path=path, weights_only=False)
    assert curve() == [3, 6, 9]
    assert_close(trainer.callback_metrics["val/f1_vs_best"], 0)
    assert len(json.loads((kept / "run-1" / "run.json").read_text())["scores"]) == 4


@each_run
def test_released_scores_keep_their_nli_columns(release):
    scores, rows = Scores.load(release / "checked.jsonl"), listed(release, "checked")[1:]
    for name in ("checked_f1", "entailment", "contradiction", "is_pair_cut"):
        assert getattr(scores, name).tolist() == [row[name] for row in rows]
    assert compare(scores, scores, "checked_f1").p_value == 1


@each_release
def test_every_released_name_takes_its_released_parameters(release):
    today = dict(surface.members())
    for name, old in listed(release, "names"):
        if ".BERTScoreCallback.on_" in name:  # a hook's arguments are Lightning's to define
            assert callable(pkgutil.resolve_name(name))
            continue
        if name in today and not old:  # an attribute, or a function of no arguments
            continue
        new = surface.parameters(pkgutil.resolve_name(name))  # it may be inherited by now
        positional = [p for p in old if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert all(p in new for p in old if p[1] == "KEYWORD_ONLY"), name
        assert all(p in old or p[2] is not None or p[1].startswith("VAR") for p in new), name


@each_release
def test_every_released_flag_and_hydra_key_is_still_there(release):
    assert set(listed(release, "flags")) <= set(surface.flags())
    assert set(listed(release, "hydra")) <= set(surface.hydra_keys(ROOT / "configs"))
