"""A metric in a Trainer, with no callback of ours."""

import io
import pickle
from contextlib import suppress

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torchmetrics import MetricTracker

from tests.loops import QUIET, Module, expected, fit, loader, logged
from tests.released.module import LOADER, PREDS, Saved
from tests.support import SMALL, assert_close, run
from torchbertscore import BERTScore, BERTScoreWarning, Settings, calibrate
from torchbertscore.metric.state import Batch
from torchbertscore.scoring.embedder import Embedder

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")


def test_a_trainer_without_the_metric_loads_nothing_more_and_stores_nothing(tmp_path):
    code = (
        "import sys, torch, lightning as L;"
        "from lightning.pytorch.demos.boring_classes import BoringModel;"
        "t = L.Trainer(max_steps=1, logger=False, accelerator='cpu', enable_progress_bar=False);"
        "before = list(t.callbacks); t.fit(BoringModel()); t.save_checkpoint('c');"
        "assert t.callbacks == before and 'BERTScore' not in str(torch.load('c'));"
        "print([m for m in sys.modules if m.startswith('torchbertscore.') and m.count('.') > 1])"
    )
    assert run("-c", code, cwd=tmp_path).splitlines()[-1] == "['torchbertscore.lightning.hook']"


def test_dataloaders_stay_apart_in_the_step_and_pooling_them_is_not_silent(scorer):
    data = [loader(10), loader(5, seed=1)]
    metrics = fit(Module(log="dict"), epochs=1, validation=data).callback_metrics
    for index, count in enumerate((10, 5)):
        found = metrics[f"bertscore_f1/dataloader_idx_{index}"]
        assert_close(found, expected(scorer, count, seed=index).mean())
    L.Trainer(**QUIET).validate(module := Module(), data, verbose=False)
    with pytest.warns(BERTScoreWarning, match="examples of dataloader 0 and dataloader 1"):
        assert len(module.bertscore.scores()) == 15


def test_dataloaders_that_feed_one_step_count_as_one(scorer):
    class Both(Module):
        def validation_step(self, batches, batch_idx):
            for batch in batches:
                super().validation_step(batch, batch_idx)

    data = CombinedLoader([loader(8), loader(8)], "min_size")
    (result,) = L.Trainer(**QUIET).validate(Both(log="dict"), data, verbose=False)
    assert_close(result["bertscore_f1"], expected(scorer, 8).mean())


class Shared(Module):
    def training_step(self, batch, batch_idx):
        self.bertscore.update(batch["pred"], batch["refs"])
        self.log("train", self.bertscore.f1, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


def test_one_metric_serves_training_and_validation(scorer):
    metrics = fit(Shared(log="view"), val_check_interval=1).callback_metrics
    assert_close(metrics["train"], expected(scorer, 8).mean())
    assert_close(metrics["f"], expected(scorer, 10, 2).mean())


def test_a_validation_reads_no_batch_of_training(monkeypatch):
    decoded, decode = [], Batch.decode
    monkeypatch.setattr(Batch, "decode", lambda batch: decoded.append(1) or decode(batch))
    trainer = L.Trainer(**QUIET, max_epochs=1, val_check_interval=4, num_sanity_val_steps=0)
    trainer.fit(Shared(log="view"), loader(40, batch_size=1), loader(4))
    assert len(decoded) == 40 + 10  # each batch once


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_forgotten_reset_gives_one_warning_that_names_it(with_ids):
    class Forgetful(Module):
        def validation_step(self, batch, batch_idx):
            ids = batch["x"].long() if with_ids else None
            preds = [f"{pred} {self.current_epoch}" for pred in batch["pred"]]
            self.bertscore.update(preds, batch["refs"], ids=ids)

        def on_validation_epoch_end(self):
            self.log_dict(self.bertscore.compute())

    with pytest.warns(BERTScoreWarning, match=r"2 validation.*sanity.*reset\(\)") as caught:
        fit(Forgetful())
    assert [warning.category for warning in caught].count(BERTScoreWarning) == 1


def test_a_metric_tracker_gets_each_epoch(scorer):
    class Tracking(Module):
        def on_validation_epoch_start(self):
            self.bertscore.increment()

    module = Tracking(MetricTracker(BERTScore(SMALL, measure="f1"), maximize=True))
    fit(module, num_sanity_val_steps=0)
    assert_close(module.bertscore.compute_all(), [expected(scorer, 10, k).mean() for k in range(3)])


@pytest.mark.parametrize("where", ["in a step", "between steps", "in the scoring"])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_run_resumed_from_an_interrupted_validation_equals_an_unbroken_one(
    scorer, tmp_path, monkeypatch, where, persistent
):
    module, data = Module(log="dict"), loader(23)
    module.bertscore.persistent(persistent)

    def interrupting(function):
        def call(*args, **kwargs):
            is_late = module.trainer.validating and module.bertscore.update_count >= 2
            if module.current_epoch == 2 and is_late:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    def callbacks():
        best = ModelCheckpoint(tmp_path, "{epoch}", "bertscore_f1", mode="max", save_top_k=1)
        return best, OnExceptionCheckpoint(tmp_path, "broken")

    owner, name = {
        "in a step": (module, "validation_step"),
        "between steps": (data, "collate_fn"),
        "in the scoring": (Embedder, "run"),
    }[where]
    with monkeypatch.context() as patch, suppress(SystemExit):  # as newer versions raise
        patch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore SIGINT for good
        patch.setattr(owner, name, interrupting(getattr(owner, name)))
        fit(module, *callbacks(), epochs=4, validation=data)
    broken = (tmp_path / "broken.ckpt").rename(tmp_path / "kept.ckpt")
    for resumed in (Module(log="dict"), module):
        logger = CSVLogger(tmp_path)
        options = {"validation": loader(23), "resume": broken, "logger": logger}
        trainer = fit(resumed, *callbacks(), epochs=4, **options)
        unbroken = [expected(scorer, 23, epoch).mean() for epoch in (2, 3)]
        assert_close(logged(logger, "bertscore_f1"), unbroken)
        assert trainer.global_step == 8 and (tmp_path / "epoch=1.ckpt").is_file()


def test_a_run_resumed_from_a_finished_validation_does_not_pool_it(scorer, tmp_path):
    module, saver = Module(log="dict"), ModelCheckpoint(tmp_path, save_on_train_epoch_end=False)
    module.bertscore.persistent(True)
    fit(module, saver, epochs=2)
    logger = CSVLogger(tmp_path)
    fit(Module(log="dict"), resume=saver.best_model_path, logger=logger)
    found = logged(logger, "bertscore_f1")  # older versions of Lightning validate again first
    assert_close(found, [expected(scorer, 10, epoch).mean() for epoch in (1, 2)[-len(found) :]])


@pytest.mark.parametrize("tune", ["lr_find", "scale_batch_size"])
def test_the_tuner_may_run_before_and_after_a_fit(scorer, tmp_path, tune):
    class Tunable(Module):
        lr, batch_size = 1e-3, 2

        def train_dataloader(self):
            return loader(8, batch_size=self.batch_size)

        def val_dataloader(self):
            return loader(6)

    module, trainer = Tunable(log="dict"), L.Trainer(**QUIET, default_root_dir=tmp_path)
    options = {"num_training": 10} if tune == "lr_find" else {"max_trials": 2}
    getattr(Tuner(trainer), tune)(module, **options)
    trainer.fit_loop.max_epochs = 1
    trainer.fit(module)
    assert_close(trainer.callback_metrics["bertscore_f1"], expected(scorer, 6).mean())
    getattr(Tuner(trainer), tune)(module, **options)


def test_a_view_logged_after_the_steps_takes_the_examples_that_there_are(scorer):
    class Training(Module):
        def training_step(self, batch, batch_idx):
            self.bertscore.update(batch["pred"], batch["refs"])
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            pass

    def log(module):
        module.log("f", module.bertscore.f1)

    for hook, every in [("on_train_epoch_end", 2), ("on_validation_epoch_end", 1)]:
        module = type("Late", (Training,), {hook: log})()
        trainer = fit(module, check_val_every_n_epoch=every, num_sanity_val_steps=0)
        assert_close(trainer.callback_metrics["f"], expected(scorer, 8).mean())
        assert not module.bertscore.batches

    module, trainer = type("Late", (Module,), {"on_test_epoch_end": log})(), L.Trainer(**QUIET)
    trainer.test(module, loader(4), verbose=False)
    with pytest.warns(BERTScoreWarning, match="pools"):
        trainer.test(module, [loader(4), loader(4)], verbose=False)
    assert_close(trainer.callback_metrics["f"], expected(scorer, 4).mean())


def test_trainers_that_were_given_one_list_of_callbacks_count_each_step_once():
    callbacks, module = [L.Callback()], Module()
    *_, trainer = (L.Trainer(**QUIET, callbacks=callbacks) for _ in range(3))
    trainer.validate(module, loader(10), verbose=False)
    assert sum(bool(getattr(callback, "tracker", None)) for callback in trainer.callbacks) == 1


def test_last_scores_hold_the_test_run(scorer):
    L.Trainer(**QUIET).test(module := Module(log="dict"), loader(10), verbose=False)
    assert_close(module.bertscore.last_scores, expected(scorer, 10))
    with pytest.warns(BERTScoreWarning, match="last_scores"):
        module.bertscore.scores()


def test_logging_three_numbers_as_one_points_to_f1():
    class Wrong(Module):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("x", self.bertscore)

    with pytest.raises(ValueError, match=r"Log metric\.f1"):
        L.Trainer(**QUIET).validate(Wrong(), loader(4))


def test_a_compiled_module_logs_the_right_value(scorer):
    class Calling(Module):
        def validation_step(self, batch, batch_idx):
            self.bertscore(batch["pred"], batch["refs"])
            self.log_dict(self.bertscore)

    module = torch.compile(Calling(), backend="eager")
    (result,) = L.Trainer(**QUIET).validate(module, loader(10), verbose=False)
    assert_close(result["bertscore_f1"], expected(scorer, 10).mean())


def test_a_checkpoint_with_the_metric_among_its_hyperparameters_loads_plainly(tmp_path):
    table, saver = calibrate.idf(SMALL, PREDS), ModelCheckpoint(tmp_path)
    module = Saved(BERTScore(SMALL, idf=table, prefix="v/", token="hf_secret"))
    options = QUIET | {"enable_checkpointing": True, "logger": CSVLogger(tmp_path)}
    trainer = L.Trainer(**options, max_epochs=1, callbacks=[saver])
    trainer.fit(module, LOADER, LOADER)
    f1 = trainer.callback_metrics["v/f1"]
    assert_close(trainer.test(dataloaders=LOADER, ckpt_path="best")[0]["v/f1"], f1)
    loaded = Saved.load_from_checkpoint(saver.best_model_path)
    assert loaded.bertscore.settings == module.bertscore.settings
    assert_close(L.Trainer(**QUIET).test(loaded, LOADER)[0]["v/f1"], f1)
    assert not any(b"hf_secret" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_no_checkpoint_can_switch_on_remote_code_under_weights_only(monkeypatch):
    def load(metric):
        torch.save(metric, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    trusting = BERTScore(SMALL, trust_remote_code=True)
    assert pickle.loads(pickle.dumps(trusting)).settings.trust_remote_code
    with pytest.raises(pickle.UnpicklingError, match=Settings.__name__):
        load(trusting)
    forged = trusting.__getstate__()
    forged["values"]["own"]["definition"]["settings"]["trust_remote_code"] = True
    forged["values"]["own"]["definition"]["trust"] = True
    monkeypatch.setattr(BERTScore, "__getstate__", lambda self: forged)
    assert not load(trusting).settings.trust_remote_code
