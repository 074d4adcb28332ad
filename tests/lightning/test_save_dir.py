import errno
import json
import os
import pickle
import re
import shutil
import uuid
import warnings
from contextlib import nullcontext
from pathlib import Path

import fsspec
import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.internals.files import main
from tests.loops import QUIET, Module, expected, fit, loader
from tests.s3 import mock_s3
from tests.support import SMALL, assert_close, run, torchrun
from torchbertscore import BERTScore, BERTScoreWarning, Scores, compare
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}


def compared(capsys, *arguments, warning=None):
    capsys.readouterr()
    with warnings.catch_warnings(action="always"):
        assert main(["compare", *map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    out, err = capsys.readouterr()
    assert re.search(warning, err) if warning else "left out" not in err and "no longer" not in err
    return json.loads(out)


def steps(capsys, folder, warning=None):
    return [row["steps"] for row in compared(capsys, folder, warning=warning)["systems"]]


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


def test_a_resume_overwrites_nothing_and_finds_the_best_epochs_text(scorer, tmp_path, capsys):
    saver, kept = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), tmp_path / "scores"
    fit(Module(), BERTScoreCallback(save_dir=kept), saver)
    before, tables = contents(kept / "run-1"), []
    for save_dir in (kept, None):
        logger = L.pytorch.loggers.WandbLogger(save_dir=tmp_path / str(len(tables)), offline=True)
        os.mkdir(logger.save_dir)
        callback = BERTScoreCallback(worst=5, save_dir=save_dir)
        fit(Module(), callback, resume=tmp_path / "epoch=1.ckpt", logger=logger)
        logger.experiment.finish()
        tables.append(list(Path(logger.save_dir).glob("wandb/offline-*/**/*regressions*.json")))
    after = contents(kept / "run-1")
    assert after.pop("validation-step-000006-2.jsonl") and after == before
    lost, _ = compare(expected(scorer, 10, 2), expected(scorer, 10, 1)).regressions(5)
    (table,) = (json.loads(path.read_text()) for path in tables[0])
    assert [row[table["columns"].index("prediction")] for row in table["data"]] == lost.predictions
    assert tables[1] == []  # a checkpoint holds no text
    assert steps(capsys, kept, "1 validations") == [[2], [4], [6]]


def test_a_full_disk_leaves_no_part_of_a_file_and_does_not_end_training(
    tmp_path, monkeypatch, capsys
):
    module, write_bytes = Module(), Path.write_bytes

    def filling_up(path, data):
        write_bytes(path, data[:100] if module.current_epoch == 1 else data)
        if module.current_epoch == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling_up)
    with pytest.warns(BERTScoreWarning, match=r"could not save to .*No space left"):
        assert fit(module, BERTScoreCallback(save_dir=tmp_path)).global_step == 6
    assert len([path for path in (tmp_path / "run-1").iterdir() if path.is_file()]) == 3
    assert [row["steps"] for row in compared(capsys, tmp_path)["systems"]] == [[2], [6]]


@pytest.mark.parametrize("folder", ["taken", "taken/runs", "s3://bukcet/runs"])
def test_a_save_dir_that_cannot_be_written_is_refused_before_training(
    request, tmp_path, monkeypatch, folder
):
    monkeypatch.chdir(tmp_path)
    Path("taken").touch()
    s3 = request.getfixturevalue("s3") if "://" in folder else None
    module = Module()
    with pytest.raises(OSError, match=f"save_dir is '{folder}', which cannot be written"):
        fit(module, BERTScoreCallback(save_dir=folder))
    assert module.global_step == 0
    assert s3 is None or s3.buckets == {"bucket": {}}


ON_TWO_RANKS = """
import os
from tests.loops import Module, fit
from tests.support import end_rank
from torchbertscore.lightning import BERTScoreCallback
try:
    fit(Module(), BERTScoreCallback(save_dir=__file__), strategy="ddp", devices=2)
except OSError as error:
    os.write(1, f"refused on rank {os.environ['RANK']}: {error}\\n".encode())
    end_rank()
"""


@pytest.mark.slow
def test_every_rank_refuses_such_a_save_dir(tmp_path):
    (tmp_path / "train.py").write_text(ON_TWO_RANKS)
    out = run(*torchrun(2), tmp_path / "train.py", cwd=tmp_path)
    assert sorted(re.findall(r"refused on rank (\d): .* cannot be written", out)) == ["0", "1"]


def test_dataloaders_are_saved_apart_and_picked_by_key(tmp_path, capsys):
    trainer = L.Trainer(**QUIET, callbacks=[BERTScoreCallback(save_dir=tmp_path)])
    trainer.validate(Module(), [loader(10), loader(5, seed=1)], verbose=False)
    assert compared(capsys, tmp_path, "--key", "bertscore_f1/dataloader_idx_1")["examples"] == 5
    assert main(["compare", str(tmp_path), "--key", "f1"]) == 1
    assert "holds bertscore_f1/dataloader_idx_0, bertscore_f1/" in capsys.readouterr().err


@pytest.mark.parametrize("is_of_the_run", [False, True])
def test_each_validated_checkpoint_is_a_row_and_the_best_is_named(
    scorer, tmp_path, capsys, is_of_the_run
):
    class Restored(Module):
        def on_load_checkpoint(self, checkpoint):
            self.epoch = checkpoint["epoch"]

        current_epoch = property(lambda self: self.epoch)

    kept, saver = tmp_path / "scores", ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(Module(), saver, BERTScoreCallback(save_dir=kept if is_of_the_run else None))
    trainer = L.Trainer(**QUIET, callbacks=[BERTScoreCallback(save_dir=kept)])
    for epoch in (1, 2, 0):
        trainer.validate(Restored(), loader(10), tmp_path / f"epoch={epoch}.ckpt", verbose=False)
    found, index = compared(capsys, kept), json.loads((kept / "run-1" / "run.json").read_text())
    assert [row["steps"] for row in found["systems"]] == [[2], [4], [6]]
    assert_close(
        [row["mean"] for row in found["systems"]],
        [expected(scorer, 10, k).mean() for k in range(3)],
    )
    assert found["best"] == ("epoch 1, step 4" if is_of_the_run else "epoch=1.ckpt")
    assert index["best"] == {"bertscore_f1": "validation-step-000004.jsonl"}


def test_validations_at_one_step_do_not_replace_each_other(tmp_path, capsys):
    trainer = L.Trainer(**QUIET, callbacks=[BERTScoreCallback(save_dir=tmp_path)])
    for epoch in (1, 0):
        trainer.validate(type("Fixed", (Module,), {"current_epoch": epoch})(), loader(4))
    capsys.readouterr()
    found = compared(capsys, tmp_path)
    assert [row["name"] for row in found["systems"]] == ["step 0", "step 0 (2)"]
    assert found["best"] == "step 0"


SECOND_PROCESS = """
import sys
from tests.loops import Module, fit, loader
from torchbertscore.lightning import BERTScoreCallback
trainer = fit(module := Module(), BERTScoreCallback(save_dir=sys.argv[1]), resume=sys.argv[2])
trainer.test(module, loader(5), sys.argv[2])
"""


@pytest.mark.slow
def test_a_process_that_starts_from_a_live_runs_checkpoint_loses_no_entry(tmp_path, capsys):
    class Live(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                run("-c", SECOND_PROCESS, kept, tmp_path / "epoch=0.ckpt")

    kept, saver = tmp_path / "scores", ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(Live(), saver, BERTScoreCallback(save_dir=kept), epochs=4)
    listed = [e["file"] for e in json.loads((kept / "run-1" / "run.json").read_text())["scores"]]
    assert len(listed) == 4 + 3 and sorted(listed) == sorted(contents(kept / "run-1"))
    assert steps(capsys, kept, "2 validations .* another branch") == [[2], [4], [6], [8]]


def test_a_remote_folder_is_written_resumed_and_compared(scorer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    url, saver = f"memory://{uuid.uuid4().hex}/runs", ModelCheckpoint("saved")
    fit(Module(), BERTScoreCallback(save_dir=url), saver, epochs=2)
    fit(Module(), BERTScoreCallback(save_dir=url), resume=saver.best_model_path)
    means = [row["mean"] for row in compared(capsys, url)["systems"]]
    assert_close(means, [expected(scorer, 10, epoch).mean() for epoch in range(3)])
    fit(Module(), BERTScoreCallback(save_dir=url), epochs=1)
    names = [row["name"] for row in compared(capsys, url)["systems"]]
    assert names == [f"{url}/run-1", f"{url}/run-2"]
    files = [f"{url}/run-1/validation-step-00000{step}.jsonl" for step in (2, 4)]
    assert compared(capsys, *files)["best"] == files[1]
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert main(["compare", f"{url}/gone", files[0]]) == 1
    assert f"cannot read {url}/gone" in capsys.readouterr().err


@pytest.fixture
def s3():
    pytest.importorskip("s3fs")
    with mock_s3() as store:
        yield store


@pytest.mark.parametrize("has_conditional_writes", [True, False])
def test_runs_are_saved_on_s3(s3, capsys, has_conditional_writes):
    s3.has_conditional_writes = has_conditional_writes
    fit(Module(), BERTScoreCallback(save_dir="s3://bucket/runs"), epochs=2)
    assert steps(capsys, "s3://bucket/runs") == [[2], [4]]
    fit(Module(), BERTScoreCallback(save_dir="s3://bucket/runs"), epochs=1)
    assert steps(capsys, "s3://bucket/runs") == [[4], [2]]
    assert {key.split("/")[1] for key in s3.buckets["bucket"]} == {"run-1", "run-2"}


def test_a_rival_that_writes_first_keeps_its_folder_and_its_name(s3):
    bucket = s3.buckets["bucket"]
    rivals = ["runs/run-1/run.json", "runs/run-2/.entries/validation-step-000002.jsonl.json"]
    s3.before_put = lambda key: key in rivals and bucket.setdefault(key, b"the rival's")
    fit(Module(), BERTScoreCallback(save_dir="s3://bucket/runs"), epochs=1)
    assert [bucket[key] for key in rivals] == [b"the rival's"] * 2
    saved = [key for key in bucket if key.endswith(".jsonl")]
    assert saved == ["runs/run-2/validation-step-000002-2.jsonl"]


@pytest.mark.parametrize("request_", ["ls", "cat_file"])
@pytest.mark.parametrize("timeouts", [1, 3])
def test_timeouts_at_a_resume_do_not_split_the_run(
    tmp_path, monkeypatch, capsys, request_, timeouts
):
    url, saver = f"memory://{uuid.uuid4().hex}", ModelCheckpoint(tmp_path)
    fit(Module(), BERTScoreCallback(save_dir=url), saver, epochs=1)
    system = type(fsspec.filesystem("memory"))
    answer, failures = getattr(system, request_), [TimeoutError()] * timeouts

    def timing_out(self, path, *arguments, **options):
        if failures and not path.endswith(".tmp"):
            raise failures.pop()
        return answer(self, path, *arguments, **options)

    monkeypatch.setattr(system, request_, timing_out)
    with pytest.warns(BERTScoreWarning, match="Timeout") if timeouts == 3 else nullcontext():
        fit(Module(), BERTScoreCallback(save_dir=url), epochs=2, resume=saver.best_model_path)
    assert not failures and len(system().ls(url)) == 1
    assert steps(capsys, url) == [[2], [4]]


def test_a_run_that_cut_long_texts_keeps_its_curve_under_the_new_default(tmp_path, capsys):
    kept, saver = tmp_path / "runs", ModelCheckpoint(tmp_path)
    cutting = Module(BERTScore(SMALL, long_text="truncate"))
    fit(cutting, BERTScoreCallback(save_dir=kept), saver, epochs=2)
    fit(Module(), BERTScoreCallback(save_dir=kept), resume=saver.best_model_path)
    assert steps(capsys, kept) == [[2], [4], [6]]


def test_a_deleted_epoch_costs_only_itself(tmp_path, capsys):
    fit(Module(), BERTScoreCallback(save_dir=tmp_path))
    (tmp_path / "run-1" / "validation-step-000004.jsonl").unlink()  # the best
    warning = "no longer holds validation-step-000004.jsonl. .* its other 2 files"
    assert steps(capsys, tmp_path, warning) == [[2], [6]]


def test_stray_files_of_sync_tools_and_macos_are_ignored(tmp_path, capsys):
    kept, saver = tmp_path / "runs", ModelCheckpoint(tmp_path)
    fit(Module(), BERTScoreCallback(save_dir=kept), saver, epochs=1)
    shutil.copytree(kept / "run-1", kept / ".stversions" / "run-1")
    for path in [path for path in (kept / "run-1").rglob("*") if path.is_file()]:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X\xff")
        for mark in (" 2", " (conflicted copy)", ".sync-conflict-20240101"):
            shutil.copy(path, path.with_stem(path.stem + mark))
    for folder in (kept, kept / "run-1", kept / "run-1" / ".entries"):
        (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        (folder / "@eaDir.json").mkdir()
    fit(Module(), BERTScoreCallback(save_dir=kept), epochs=2, resume=saver.best_model_path)
    assert steps(capsys, kept) == [[2], [4]]
