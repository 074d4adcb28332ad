"""A metric in a Trainer, with no callback of ours."""

import io
import pickle
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torchmetrics import MetricCollection, MetricTracker, SumMetric

from tests.internals import metric as internals
from tests.loops import QUIET, Module, expected, fit, loader, logged
from tests.programs import random_runs
from tests.released.module import LOADER, PREDS, Saved
from tests.support import ROOT, SMALL, assert_close, run
from tests.tiny import save_tiny
from torchbertscore import BERTScore, BERTScoreWarning, Settings, calibrate
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")

# Resumed after a whole validation, that release validates again, with or without us.
VALIDATES_AGAIN = L.__version__.startswith("2.2")


def test_a_trainer_is_left_alone_before_the_import_and_joined_after_it(scorer, tmp_path):
    assert "passed" in run(ROOT / "tests" / "programs" / "late_import.py", cwd=tmp_path)


@pytest.fixture
def not_installed(monkeypatch):
    connector = "lightning.pytorch.trainer.connectors.callback_connector"
    monkeypatch.setattr(f"{connector}._load_external_callbacks", lambda group: [])
    assert not L.Trainer(**QUIET).callbacks


def test_without_the_entry_point_dataloaders_stay_apart(scorer, not_installed):
    data = [loader(10), loader(5, seed=1)]
    metrics = fit(Module(log="dict"), epochs=1, validation=data).callback_metrics
    assert_close(metrics["bertscore_f1/dataloader_idx_1"], expected(scorer, 5, seed=1).mean())


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_metric_that_no_attribute_leads_to_joins_at_its_first_update(
    scorer, request, is_installed
):
    if not is_installed:
        request.getfixturevalue("not_installed")
    metric = BERTScore(SMALL)
    fit(Module(Unregistered(metric)))
    assert_close(metric.scores(), expected(scorer, 10, 2))


class Unregistered:
    def __init__(self, metric):
        self.update = metric.update


@pytest.mark.parametrize(
    "name",
    [
        *("_results", "_forked_name", "has_reset", "meta", "_active_loop"),
        *("_combined_loader", "_mode", "_logged_outputs", "_batches_that_stepped", "val_loop"),
        "batch_progress",
    ],
)
def test_a_private_name_that_lightning_drops_costs_one_warning(scorer, tmp_path, monkeypatch, name):
    internals.drop_private_name_of_lightning(monkeypatch, name)
    data, logger = [loader(10), loader(5, seed=1)], CSVLogger(tmp_path)
    with pytest.warns(BERTScoreWarning, match=f"has changed .*{name}_gone") as caught:
        fit(Module(log="dict"), BERTScoreCallback(), epochs=2, validation=data, logger=logger)
    assert [warning.category for warning in caught].count(BERTScoreWarning) == 1
    alone = [expected(scorer, 5, epoch, seed=1) for epoch in range(2)]
    assert_close(logged(logger, "bertscore_f1/dataloader_idx_1")[0], alone[0].mean())
    assert_close(
        logged(logger, "bertscore_f1_low/dataloader_idx_1"), [s.interval()[0] for s in alone]
    )


@pytest.mark.parametrize(
    ("log", "options"),
    [
        ("dict", {"validation": [loader(4), loader(4)]}),
        ("dict", {"num_sanity_val_steps": 0}),
        (None, {}),
    ],
)
def test_damaged_weights_fail_before_the_first_training_step(tmp_path, log, options):
    model = save_tiny("bert", tmp_path)
    del model.encoder.layer[0].output
    model.save_pretrained(tmp_path)
    module = Module(BERTScore(tmp_path, num_layers=2), log)
    with pytest.raises(ValueError, match=r"layer\.0\.output"):
        fit(module, *[BERTScoreCallback()] * (log is None), **options)
    assert module.trainer.global_step == 0


def test_every_metric_holds_its_weights_only_to_validate(monkeypatch):
    held, events = internals.count_held_weights(monkeypatch), []

    class Watching(Module):
        def training_step(self, batch, batch_idx):
            assert not held
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            assert len(set(held)) == 2
            super().validation_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            if self.current_epoch == 1:
                raise ZeroDivisionError

        def on_validation_end(self):
            events.append(len(held))

    (module := Watching()).more = [BERTScore(SMALL)]
    with pytest.raises(ZeroDivisionError):
        fit(module, BERTScoreCallback(), num_sanity_val_steps=0)
    assert events == [0] and not held


def test_dataloaders_stay_apart_in_the_step_and_make_one_validation_after_it(scorer):
    data = [loader(10), loader(5, seed=1)]
    metrics = fit(Module(log="dict"), epochs=1, validation=data).callback_metrics
    for index, count in enumerate((10, 5)):
        found = metrics[f"bertscore_f1/dataloader_idx_{index}"]
        assert_close(found, expected(scorer, count, seed=index).mean())
    L.Trainer(**QUIET).validate(module := Module(), data, verbose=False)
    assert [len(module.bertscore.scores(k)) for k in (None, 0, 1)] == [15, 10, 5]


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
    decoded = internals.count_decoded_batches(monkeypatch)
    trainer = L.Trainer(**QUIET, max_epochs=1, val_check_interval=4, num_sanity_val_steps=0)
    trainer.fit(Shared(log="view"), loader(40, batch_size=1), loader(4))
    assert len(decoded) == 40 + 10  # each batch once


def test_a_metric_tracker_gets_each_epoch(scorer):
    class Tracking(Module):
        def on_validation_epoch_start(self):
            self.bertscore.increment()

    module = Tracking(MetricTracker(BERTScore(SMALL, measure="f1"), maximize=True))
    fit(module, num_sanity_val_steps=0)
    assert_close(module.bertscore.compute_all(), [expected(scorer, 10, k).mean() for k in range(3)])


class Counting(Module):
    def __init__(self, metric=None, log=None):
        super().__init__(metric, log)
        self.batches, self.sums = SumMetric(), {}
        self.batches.persistent(True)

    def validation_step(self, batch, batch_idx):
        self.batches.update(batch_idx + 1)
        if self.how:
            super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.sums[self.current_epoch] = int(self.batches.compute())
        self.batches.reset()


class Interrupted(Counting):
    is_first = True

    def validation_step(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (2, 3) and self.is_first:
            self.is_first = False
            raise ZeroDivisionError
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("other", ["restored", "not restored", "reset at the start"])
def test_a_resumed_validation_is_whole_and_no_metric_counts_a_batch_twice(
    scorer, tmp_path, persistent, other
):
    def made(kind):
        module = kind(log="dict")
        module.bertscore.persistent(persistent)
        module.batches.persistent(other != "not restored")
        if other != "restored":
            module.on_validation_epoch_start = module.batches.reset
        return module

    def savers():
        best = ModelCheckpoint(tmp_path / "best", monitor="bertscore_f1", mode="max")
        return best, BERTScoreCallback()

    options = {"validation": loader(20), "num_sanity_val_steps": 0}
    with pytest.raises(ZeroDivisionError):
        fit(
            module := made(Interrupted),
            *savers(),
            OnExceptionCheckpoint(tmp_path, "broken"),
            **options,
        )
    for resumed in (made(Counting), module):
        logger, callbacks = CSVLogger(tmp_path), savers()
        fit(resumed, *callbacks, resume=tmp_path / "broken.ckpt", logger=logger, **options)
        assert resumed.sums[2] == 1 + 2 + 3 + 4 + 5
        assert_close(logged(logger, "bertscore_f1"), [expected(scorer, 20, 2).mean()])
        assert callbacks[1].state_dict()["best"]["bertscore_f1"]["epoch"] == 1
        assert [path.name[:7] for path in (tmp_path / "best").iterdir()] == ["epoch=1"]


def test_a_checkpoint_saved_at_a_validations_end_resumes_as_it_does_without_us(tmp_path):
    class Saving(Counting):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            if self.current_epoch == 0:
                self.trainer.save_checkpoint(tmp_path / "by hand.ckpt")

    found = []
    for metric, log in ((None, "dict"), (torch.nn.Identity(), None)):
        fit(Saving(metric, log), epochs=1, num_sanity_val_steps=0)
        loops = torch.load(tmp_path / "by hand.ckpt", weights_only=True)["loops"]
        with warnings.catch_warnings(action="ignore"):
            fit(module := Counting(metric, log), epochs=2, resume=tmp_path / "by hand.ckpt")
        found.append((loops, module.sums))
    assert found[0][0] == found[1][0]
    if not VALIDATES_AGAIN:
        assert found[0][1] == found[1][1] == {1: 6}


def test_random_runs_in_one_process(scorer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_runs.check_all(lambda **options: L.Trainer(**QUIET | options), devices=1, runs=15)


def test_a_run_resumed_from_a_finished_validation_does_not_pool_it(scorer, tmp_path):
    module, saver = Module(log="dict"), ModelCheckpoint(tmp_path, save_on_train_epoch_end=False)
    module.bertscore.persistent(True)
    fit(module, saver, epochs=2)
    logger = CSVLogger(tmp_path)
    fit(Module(log="dict"), resume=saver.best_model_path, logger=logger)
    found = logged(logger, "bertscore_f1")[VALIDATES_AGAIN:]
    assert_close(found, [expected(scorer, 10, 2).mean()])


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
    trainer.test(module, [loader(4), loader(4)], verbose=False)
    assert_close(trainer.callback_metrics["f"], expected(scorer, 4).mean())


def test_trainers_that_were_given_one_list_of_callbacks_keep_one_of_ours():
    callbacks, module = [L.Callback()], Module()
    *_, trainer = (L.Trainer(**QUIET, callbacks=callbacks) for _ in range(3))
    trainer.validate(module, loader(10), verbose=False)
    assert len(trainer.callbacks) == 2 and len(module.bertscore.scores()) == 10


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


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_logged_collection_without_a_measure_fails_where_it_is_first_logged(hook):
    class Late(Module):
        def on_validation_epoch_end(self):
            self.log_dict(self.bertscore)

    collection = MetricCollection([BERTScore(SMALL)])
    module = Module(collection, "dict") if hook == "validation_step" else Late(collection)
    with pytest.raises(ValueError, match='measure="f1"'):
        fit(module, validation=[loader(4)] * (2 if module.how else 1))
    assert module.trainer.global_step == 0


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
