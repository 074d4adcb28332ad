import errno
import json
import pickle

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.loops import QUIET, Module, expected, fit, loader
from tests.support import assert_close
from torchbertscore import BERTScoreWarning, Scores, compare
from torchbertscore.analysis.systems import load_saved
from torchbertscore.cli.main import main
from torchbertscore.lightning import BERTScoreCallback
from torchbertscore.results import scores

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}


def compared(capsys, *arguments):
    assert main(["compare", *map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def test_each_validation_and_test_is_saved_and_a_second_run_gets_its_own_folder(
    scorer, tmp_path, capsys
):
    callback = BERTScoreCallback(save_dir=tmp_path)
    fit(module := Module(), callback).test(module, loader(5, seed=1), verbose=False)
    first = contents(tmp_path / "run-1")
    names = [f"validation-step-00000{step}.jsonl" for step in (2, 4, 6)]
    assert sorted(first) == ["test-step-000006.jsonl", *names]
    for epoch, name in enumerate(names):
        assert_close(Scores.load(tmp_path / "run-1" / name), expected(scorer, 10, epoch))
    index = json.loads((tmp_path / "run-1" / "run.json").read_text())
    assert index["best"] == {"bertscore_f1": names[1]}
    curve = compared(capsys, tmp_path)
    assert [row["steps"] for row in curve["systems"]] == [[2], [4], [6]]
    assert curve["best"] == "epoch 1, step 4"

    for again in (
        callback,
        pickle.loads(pickle.dumps(callback)),
        BERTScoreCallback(save_dir=tmp_path),
    ):
        fit(Module(), again, epochs=1, validation=loader(10, shuffle=True))
    assert contents(tmp_path / "run-1") == first
    runs = compared(capsys, tmp_path)["systems"]
    assert [row["steps"] for row in runs] == [[4], [2], [2], [2]]
    assert_close(runs[1]["difference"], expected(scorer, 10).mean() - 1)


def test_a_resume_overwrites_nothing_and_finds_the_best_epochs_text(scorer, tmp_path, monkeypatch):
    saver, kept = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), tmp_path / "scores"
    fit(Module(), BERTScoreCallback(save_dir=kept), saver)
    before, seen = contents(kept / "run-1"), []
    monkeypatch.setattr(
        "torchbertscore.lightning.callback.log_media", lambda _, m, s: seen.append(m)
    )
    logger = L.pytorch.loggers.CSVLogger(tmp_path)
    for save_dir in (kept, None):
        callback = BERTScoreCallback(save_dir=save_dir)
        fit(Module(), callback, resume=tmp_path / "epoch=1.ckpt", logger=logger)
    after = contents(kept / "run-1")
    assert after.pop("validation-step-000006-2.jsonl") and after == before
    lost, _ = compare(expected(scorer, 10, 2), expected(scorer, 10, 1)).regressions(5)
    assert seen[0].tables["bertscore_regressions"].predictions == lost.predictions
    assert "bertscore_regressions" not in seen[1].tables  # a checkpoint holds no text
    with pytest.warns(BERTScoreWarning, match="1 validations"):
        assert len(load_saved([str(kept)], {}, "f1", None).systems) == 3


def test_a_full_disk_leaves_no_part_of_a_file_and_does_not_end_training(
    tmp_path, monkeypatch, capsys
):
    module, rows_of = Module(), scores.rows_of

    def filling_up(part):
        yield from rows_of(part)
        if module.current_epoch == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(scores, "rows_of", filling_up)
    with pytest.warns(BERTScoreWarning, match=r"could not save to .*No space left"):
        assert fit(module, BERTScoreCallback(save_dir=tmp_path)).global_step == 6
    assert len([path for path in (tmp_path / "run-1").iterdir() if path.is_file()]) == 3
    assert [row["steps"] for row in compared(capsys, tmp_path)["systems"]] == [[2], [6]]


def test_a_save_dir_that_is_a_file_does_not_end_training(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.warns(BERTScoreWarning, match="could not save to"):
        fit(Module(), BERTScoreCallback(save_dir=tmp_path / "taken"), epochs=1)


def test_dataloaders_are_saved_apart_and_picked_by_key(tmp_path, capsys):
    trainer = L.Trainer(**QUIET, callbacks=[BERTScoreCallback(save_dir=tmp_path)])
    trainer.validate(Module(), [loader(10), loader(5, seed=1)], verbose=False)
    assert compared(capsys, tmp_path, "--key", "bertscore_f1/dataloader_idx_1")["examples"] == 5
    assert main(["compare", str(tmp_path), "--key", "f1"]) == 1
    assert "holds bertscore_f1/dataloader_idx_0, bertscore_f1/" in capsys.readouterr().err
